"""Floating-point arithmetic: worked out in a wider type, and rounded once."""

from __future__ import annotations

from collections.abc import Callable

import ml_dtypes
import numpy as np

from ..decoding import DTYPES, FLOATS, Function, Site, decodes
from ..scheduler import Step

ROUNDINGS = ("rn", "rz", "rm", "rp")


def round_to(value: np.ndarray, dtype: np.dtype, rounding: str | None) -> np.ndarray:
    nearest = value.astype(dtype)
    if rounding in (None, "rn"):
        return nearest
    back = nearest.astype(value.dtype)
    overshot, toward = {
        "rz": (np.abs(back) > np.abs(value), 0),
        "rm": (back > value, -np.inf),
        "rp": (back < value, np.inf),
    }[rounding]
    return np.where(overshot, np.nextafter(nearest, dtype.type(toward)), nearest)


def flush(value: np.ndarray) -> np.ndarray:
    """Subnormal numbers become zeros of their sign."""
    tiny = np.abs(value) < ml_dtypes.finfo(value.dtype).smallest_normal
    return np.where(tiny, np.copysign(value.dtype.type(0), value), value)


def clamps(site: Site) -> list[Callable[[np.ndarray], np.ndarray]]:
    """What `.sat` and `.relu` do to a result."""
    found = {
        "sat": lambda a: np.where(a > 0, np.minimum(a, a.dtype.type(1)), a.dtype.type(0)),
        "relu": lambda a: np.maximum(a, a.dtype.type(0)),
    }
    return [function for name, function in found.items() if site.take(name)]


def _split(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Veltkamp's halves of a float64, whose products are exact."""
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Products of narrower types are exact in float64; those of float64 need their error term."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    part = total - product
    error += (product - (total - part)) + (c - part)
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def _extreme(larger: bool, spreads_nan: bool) -> Function:
    """`min` or `max`, to which -0 is less than +0."""
    choose = [[np.fmin, np.fmax], [np.minimum, np.maximum]][spreads_nan][larger]
    return lambda a, b: np.where(a == b, np.where(np.signbit(a) == larger, b, a), choose(a, b))


_NATIVE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "abs": np.abs,
    "neg": np.negative,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}
"""NumPy rounds these correctly in any type."""

_WIDENED: dict[str, Function] = {
    "fma": lambda a, b, c: a * b + c,
    "mad": lambda a, b, c: a * b + c,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@decodes(*_NATIVE, *_WIDENED, "min", "max", types=FLOATS)
def _arithmetic(site: Site) -> Step:
    site.ignore("approx", "full")
    dtype, rounding = DTYPES[site.type], site.take(*ROUNDINGS) or "rn"
    double = dtype == np.float64
    if site.name in ("min", "max"):
        function = _extreme(site.name == "max", bool(site.take("NaN")))
    elif site.name in _NATIVE and rounding == "rn":
        function = _NATIVE[site.name]
    elif site.name in ("fma", "mad") and double and rounding == "rn":
        function = _fused_multiply_add
    else:
        exact, wide = (_NATIVE | _WIDENED)[site.name], np.longdouble if double else np.float64

        def function(*values: np.ndarray) -> np.ndarray:
            return round_to(exact(*[value.astype(wide) for value in values]), dtype, rounding)

    flushes, finishes = site.take("ftz"), clamps(site)

    def adjusted(*values: np.ndarray) -> np.ndarray:
        result = flush(function(*map(flush, values))) if flushes else function(*values)
        for finish in finishes:
            result = finish(result)
        return result

    types = [site.type] * len(site.operands)
    return site.compute(adjusted if flushes or finishes else function, *types)
