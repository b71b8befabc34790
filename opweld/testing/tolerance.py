"""Judge a kernel's results against its reference in float64, on the very same inputs.

A gradient kernel is judged on the saved tensors that it was given, so their rounding is not held
against it. An element may be off by the sum of:

- one unit in its dtype's last place;
- 16 units of the arithmetic (float32, or float64), at the size of the tensor's largest value;
- 8 times the error of the reference itself in float32, on inputs that are off by a rounding.
  That measures cancellation and kinks where they happen, and nowhere else;
- if its plan says `rounds_operands`, 4 units of the coarsest input, at that same size.

An integer or an FP8 element must be what some value that near the unrounded one rounds to. There,
the first term is a sixteenth of a unit of the coarsest input.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..runtime.meta import saturate
from ..runtime.op import Op
from .cases import Case, Tensors
from .faults import Fault
from .tensors import POISON, is_coarse, is_float

_ARITHMETIC_UNITS = 16
_PLAIN_ERRORS = 8
_PROBES = 6
_ROUNDED_UNITS = 4
_SHORT_ROW = 8
_COARSE_UNITS = 1 / 16
_SINGLE, _DOUBLE = (float(np.finfo(dtype).eps) for dtype in (np.float32, np.float64))


class Oracle:
    def __init__(self, case: Case, op: Op, known: Tensors, rounds_operands: bool = False) -> None:
        self._op = op
        self._rounded = self._exact = case.reference(op, known, np.float64)
        if any(map(is_coarse, self._rounded.values())):
            self._exact = case.reference(op, known, np.float64, unrounded=True)
        read = [operand for operand in case.operands(op, known) if isinstance(operand, np.ndarray)]
        floats = [array for array in read if is_float(array)]
        self._double = all(tensor.dtype == np.float64 for tensor in floats)
        # In a short row the terms can cancel to exactly nothing, unless a kernel fuses a
        # multiplication and an addition. The results then do not show how large the terms were.
        short = all(tensor.shape[-1:] <= (_SHORT_ROW,) for tensor in floats[-1:])
        self._terms = _largest(floats) if short else 0
        coarsest = max((float(ml_dtypes.finfo(tensor.dtype).eps) for tensor in floats), default=0)
        self._coarsest = coarsest
        self._rounding = _ROUNDED_UNITS * coarsest * rounds_operands
        self._plain_error = {name: np.zeros(array.shape) for name, array in self._exact.items()}
        rng = np.random.default_rng(0)
        for _ in range(_PROBES):
            nudged = {
                name: np.asarray(array * (1 + 2 * _SINGLE * rng.uniform(-1, 1, array.shape)))
                if is_float(array)
                else array
                for name, array in known.items()
            }
            for name, plain in case.reference(op, nudged, np.float32, unrounded=True).items():
                error = np.abs(plain.astype(np.float64) - self._exact[name])
                error = np.where(np.isfinite(error), error, 0)
                self._plain_error[name] = np.maximum(self._plain_error[name], error)

    def hold(self, results: Tensors, wanted: Iterable[str]) -> None:
        """Raise a `Fault` unless the `wanted` outputs are right."""
        for name in wanted:
            if (name in results) != (name in self._exact):
                only = "kernel" if name in results else "reference"
                raise Fault("kernel", f"only the {only} of `{self._op.name}` gives `{name}`")
            if name in results:
                self._hold_one(name, results[name])

    def _hold_one(self, name: str, result: NDArray[Any]) -> None:
        exact, allowed = self._exact[name], self._allowed(name, result)
        got = result.astype(np.float64)
        right = result == self._rounded[name].astype(result.dtype)
        right |= np.isnan(got) & np.isnan(exact)
        if is_coarse(result):
            least, most = (saturate(exact + side * allowed, result.dtype) for side in (-1, 1))
            right |= (allowed > 0) & (least <= result) & (result <= most)
        else:
            right |= np.isfinite(exact) & (np.abs(got - exact) < allowed)
        if right.all():
            return
        at = tuple(int(i) for i in np.argwhere(~right)[0])
        unwritten = set(result[at].tobytes()) == {POISON}
        found = "was never written" if unwritten else f"is {got[at]:.8g}"
        raise Fault(
            "kernel",
            f"in `{self._op.name}`, `{name}` at {list(at)} {found}, but the reference gives "
            f"{exact[at]:.8g} ± {allowed[at]:.2g}; "
            f"{(~right).sum()} of {right.size} elements differ",
        )

    def _allowed(self, name: str, result: NDArray[Any]) -> NDArray[Any]:
        exact, plain_error = self._exact[name], self._plain_error[name]
        if is_coarse(result) and not np.array_equal(exact, self._rounded[name], equal_nan=True):
            near = _COARSE_UNITS * self._coarsest * np.abs(exact) + _PLAIN_ERRORS * plain_error
            return near + (_ARITHMETIC_UNITS * _SINGLE + self._rounding) * _largest([exact])
        if not is_float(result):
            plain_error = plain_error * (np.abs(exact) < 2**24)  # float32 holds no larger integer.
            return np.where(plain_error > 0, np.inf, 0)
        limits = ml_dtypes.finfo(result.dtype)
        unit = _DOUBLE if self._double and result.dtype == np.float64 else _SINGLE
        return np.asarray(
            float(limits.eps) * np.abs(exact)
            + float(limits.smallest_subnormal)
            + (_ARITHMETIC_UNITS * unit + self._rounding) * max(_largest([exact]), self._terms)
            + _PLAIN_ERRORS * plain_error * (unit / _SINGLE)
        )


def _largest(arrays: Iterable[NDArray[Any]]) -> float:
    sizes = [np.abs(array.astype(np.float64)) for array in arrays]
    return max(
        (float(np.max(size, initial=0, where=np.isfinite(size))) for size in sizes), default=0
    )
