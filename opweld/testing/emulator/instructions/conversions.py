"""Moves between registers, and conversions between types and between state spaces."""

from __future__ import annotations

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from ..decoding import DTYPES, FLOATS, Function, Site, decodes
from ..memory import WINDOWS
from ..scheduler import Mask, Step
from .floats import ROUNDINGS, clamps, flush, round_to

_TO_INTEGER: dict[str, Function] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


@decodes("mov")
def _move(site: Site) -> Step:
    target, source = site.operands
    parts = next(
        (operand for operand in site.operands if isinstance(operand, list) and operand[1:]), None
    )
    if parts is None:
        into, value = site.write(target, site.type), site.read(source, site.type)
        return lambda mask: np.copyto(into, value, "unsafe", mask)
    kind = f"b{8 * DTYPES[site.type].itemsize // len(parts)}"

    def pieces(whole: np.ndarray) -> np.ndarray:
        return whole.view(DTYPES[kind]).reshape(-1, len(parts)).T

    targets: Iterable[np.ndarray]
    values: Iterable[np.ndarray]
    if parts is source:
        targets, values = pieces(site.write(target, site.type)), [site.read(p, kind) for p in parts]
    else:
        targets, values = [site.write(p, kind) for p in parts], pieces(site.read(source, site.type))
    pairs = list(zip(targets, values, strict=True))

    def run(mask: Mask) -> None:
        for into, value in pairs:
            np.copyto(into, value, where=mask)

    return run


@decodes("cvta")
def _convert_address(site: Site) -> Step:
    to_space = site.take("to")
    window = np.uint64(WINDOWS.get(site.space(), 0))
    return site.compute(lambda a: a - window if to_space else a + window, site.type, site.type)


@decodes("cvt")
def _convert(site: Site) -> Step:
    result, source = site.types
    dtype = DTYPES[result]
    if result in FLOATS:
        stages = _to_float(site, dtype)
    elif source in FLOATS:
        whole = site.choose(_TO_INTEGER)
        site.ignore("sat")
        stages = [lambda a: _saturate(whole(np.nan_to_num(a.astype(np.float64))), dtype)]
    elif site.take("sat"):
        stages = [lambda a: _saturate(a, dtype)]
    else:
        return site.compute(lambda a: a.astype(dtype), result, source)
    if site.take("ftz"):
        before: list[Function] = [flush] if source == "f32" else []
        after: list[Function] = [flush] if result == "f32" else []
        stages = [*before, *stages, *after]

    def convert(value: np.ndarray) -> np.ndarray:
        for stage in stages:
            value = stage(value)
        return value

    if len(site.operands) == 3:
        return site.compute(lambda high, low: convert(np.array([low, high])), result, *[source] * 2)
    return site.compute(convert, result, source)


def _to_float(site: Site, dtype: np.dtype) -> list[Function]:
    rounding, stages = site.take(*ROUNDINGS), []
    if rounding not in (None, "rn"):
        stages.append(lambda a: a.astype(np.longdouble if a.dtype.kind in "iu" else np.float64))
    if whole := site.take(*_TO_INTEGER):
        stages.append(_TO_INTEGER[whole])
    if site.take("satfinite"):
        largest = float(ml_dtypes.finfo(dtype).max)
        stages.append(lambda a: np.clip(a, -largest, largest))
    return [*stages, lambda a: round_to(a, dtype, rounding), *clamps(site)]


def _saturate(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = np.where(value <= low, dtype.type(low), value.astype(dtype))
    return np.where(value >= high, dtype.type(high), inside)
