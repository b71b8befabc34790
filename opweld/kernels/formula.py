"""What the generated code of a `compute` op calls. `opweld/formula.cuh` is its twin."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.dtype_names import FLOAT_NAMES
from ..runtime.plan import Call, NeedsCopy, Plan
from ..runtime.random import RandomState
from . import rows
from .activations import ACTIVATIONS
from .activations import sigmoid as sigmoid
from .arrays import Floats, column_sum
from .dropout import dropout

abs, exp, log, sqrt, tanh, pow = np.abs, np.exp, np.log, np.sqrt, np.tanh, np.power
minimum, maximum, where = np.minimum, np.maximum, np.where
logical_and, logical_or, logical_not = np.logical_and, np.logical_or, np.logical_not
relu, relu_gradient = ACTIVATIONS["relu"]
gelu, gelu_gradient = ACTIVATIONS["gelu"]
silu, silu_gradient = ACTIVATIONS["silu"]


def rsqrt(x: Floats) -> Floats:
    return 1 / np.sqrt(x)


def erf(x: Floats) -> Floats:
    from scipy import special  # Slow to import, and no GPU call needs it.

    return special.erf(x)


class Rows:
    """The shape that a formula works on. A per-row value keeps a last axis of 1."""

    def __init__(self, like: Any, *others: Any) -> None:
        self.shape: tuple[int, ...] = like.shape
        wide = any(array is not None and array.dtype == np.float64 for array in (like, *others))
        self._number = np.float64 if wide else np.float32
        self._axes = self.shape or (1,)
        self.width = self.number(self._axes[-1])

    def number(self, value: float) -> Any:
        """A scalar that divides by 0 as arrays do, and leaves them in their own dtype."""
        return self._number(value)

    def sum(self, values: Floats) -> Floats:
        return np.broadcast_to(values, self._axes).sum(axis=-1, keepdims=True)

    def max(self, values: Floats) -> Floats:
        return np.broadcast_to(values, self._axes).max(axis=-1, keepdims=True, initial=-np.inf)

    def dropout(
        self, rng: RandomState | None, rate: float, stream: int
    ) -> Callable[[Floats], Floats]:
        return lambda values: dropout(np.broadcast_to(values, self._axes), rng, rate, stream=stream)

    def full(self, values: Floats) -> Floats:
        if np.shape(values) == self.shape:
            return values
        return np.broadcast_to(values, self._axes).reshape(self.shape)

    def per_row(self, values: Floats) -> Floats:
        return np.broadcast_to(values, (*self.shape[:-1], 1))[..., 0]

    def column_sum(self, values: Floats) -> Floats:
        return column_sum(self.full(values))


def plan(
    call: Call,
    source: Path,
    *,
    weights: Collection[str] = (),
    per_row: Collection[str] = (),
    sums: Collection[str] = (),
    repeatable: bool = False,
    **layout: Any,
) -> Plan | NeedsCopy:
    """`rows.plan`, on a tile as precise as the widest tensor needs.

    A `repeatable` kernel computes an expression to the same bits wherever it stands, as one that
    looks for a row's maximum again must.
    """
    tensors = {**call.inputs, **call.outputs}
    floats = {
        name: tensor.dtype for name, tensor in tensors.items() if tensor.dtype.name in FLOAT_NAMES
    }
    along_rows = [
        dtype
        for name, dtype in floats.items()
        if dtype == np.float64 or name not in (*weights, *per_row, *sums)
    ]
    widest = max(
        along_rows, key=lambda dtype: (dtype.itemsize, dtype.name), default=np.dtype(np.float32)
    )
    found = rows.plan(
        call, source, dtype=widest, weights=weights, per_row=per_row, sums=sums, **layout
    )
    return (
        replace(found, options=("--fmad=false",))
        if repeatable and isinstance(found, Plan)
        else found
    )
