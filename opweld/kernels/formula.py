"""What the generated code of a `compute` op calls. `opweld/formula.cuh` is its twin.

In a reference, a value with one number for each row keeps a last axis of 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.checking import Checked
from ..runtime.dtype_names import CUDA_TYPES, FLOAT8_NAMES, FLOAT_NAMES
from ..runtime.meta import DTypeLike, Meta, as_dtype, saturate
from ..runtime.plan import Call, NeedsCopy, Operand, Plan, is_contiguous, is_dense
from ..runtime.random import RandomState
from . import rows
from .activations import ACTIVATIONS
from .activations import sigmoid as sigmoid
from .arrays import Floats
from .dropout import dropout
from .parts import Parts as Parts
from .parts import Read as Read
from .parts import Write as Write
from .tape import held_constant

relu = ACTIVATIONS["relu"].value
gelu, gelu_gradient = ACTIVATIONS["gelu"]
gelu_tanh, gelu_tanh_gradient = ACTIVATIONS["gelu_tanh"]
silu, silu_gradient = ACTIVATIONS["silu"]
stop_gradient = held_constant


def rsqrt(x: Floats) -> Floats:
    return 1 / np.sqrt(x)


def erf(x: Floats) -> Floats:
    from scipy import special  # Slow to import, and no GPU call needs it.

    return special.erf(x)


def softplus(x: Floats) -> Floats:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def abs_gradient(x: Floats, dy: Floats) -> Floats:
    return np.where(x > 0, dy, np.where(x < 0, -dy, 0))


def floor(x: Any) -> Any:
    return np.floor(x) if np.asarray(x).dtype.kind == "f" else x


def is_float(dtype: DTypeLike) -> bool:
    return as_dtype(dtype).name in (*FLOAT_NAMES, *FLOAT8_NAMES)


def cast(x: Any, dtype: DTypeLike) -> Any:
    rounded = saturate(x, as_dtype(dtype))
    if not is_float(dtype):
        return rounded
    return held_constant(rounded.astype(np.float64), following=x)


def row_sum(values: Any) -> Any:
    return values.sum(axis=-1, keepdims=True)


def row_max(values: Any) -> Any:
    least = -np.inf if values.dtype.kind == "f" else np.iinfo(np.int64).min
    return values.max(axis=-1, keepdims=True, initial=least)


def row_min(values: Any) -> Any:
    greatest = np.inf if values.dtype.kind == "f" else np.iinfo(np.int64).max
    return values.min(axis=-1, keepdims=True, initial=greatest)


def row_argmax(values: Any) -> Any:
    if not values.shape[-1]:
        return np.zeros((*values.shape[:-1], 1), np.int64)
    return values.argmax(axis=-1, keepdims=True)


def row_exp_shift(values: Floats) -> Floats:
    largest = np.finfo(values.dtype).max
    return np.minimum(np.fmax.reduce(values, axis=-1, keepdims=True, initial=-largest), largest)


def row_exp_sum(values: Floats) -> Floats:
    return row_sum(np.exp(values - row_exp_shift(values)))


def columns(width: int) -> Any:
    return np.arange(width, dtype=np.int64)


def part(values: Any, start: int, step: int, width: int) -> Any:
    return values[..., start : start + step * width : step]


def pad(values: Any, start: int, step: int, width: int) -> Any:
    padded = np.zeros((*values.shape[:-1], width), values.dtype)
    part(padded, start, step, values.shape[-1])[...] = values
    return padded


def concat(*parts: Any) -> Any:
    return np.concatenate(parts, axis=-1)


def interleave(even: Any, odd: Any) -> Any:
    return np.stack([even, odd], axis=-1).reshape(*even.shape[:-1], 2 * even.shape[-1])


class Scalars:
    """The types of a reference's arithmetic."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._float = as_dtype(dtype)

    def number(self, value: Any) -> Any:
        """In the dtype of the arithmetic. Unlike Python's, it divides by 0 as arrays do."""
        return np.asarray(value, self._float)

    def integer(self, value: Any) -> Any:
        return np.asarray(value, np.int64)

    def where(self, condition: Any, yes: Any, no: Any) -> Any:
        """Between two Python floats, NumPy would choose in float64."""
        chosen = np.where(condition, yes, no)
        return self.number(chosen) if chosen.dtype.kind == "f" else chosen


class Rows(Scalars):
    """The rows that one call of a reference works on."""

    def __init__(self, checked: Checked, like: str) -> None:
        metas = (*checked.inputs.values(), *checked.outputs.values())
        super().__init__(np.float64 if any(m.dtype == np.float64 for m in metas) else np.float32)
        self._outputs = checked.outputs
        self._leading: tuple[int, ...] = checked.inputs[like].shape[:-1]

    def spread(self, values: Any, width: int) -> Any:
        values = self.number(values) if np.asarray(values).dtype.kind == "f" else values
        return np.broadcast_to(values, (*self._leading, width))

    def gather(self, values: Any, column: Any) -> Any:
        """Outside the row it is any value."""
        if not (width := values.shape[-1]):
            return np.zeros((*self._leading, 1), values.dtype)
        return np.take_along_axis(values, self.spread(np.clip(column, 0, width - 1), 1), axis=-1)

    def dropout(
        self, rng: RandomState | None, rate: float, stream: int
    ) -> Callable[[Floats], Floats]:
        return lambda values: dropout(values, rng, rate, stream=stream)

    def outputs(self, values: Mapping[str, Any], per_row: Collection[str] = ()) -> dict[str, Any]:
        """Those that are wanted, each summed over the rows that share one of its own."""
        found = {}
        for name in values.keys() & self._outputs.keys():
            meta = self._outputs[name]
            shape = (*meta.shape, 1) if name in per_row or not meta.shape else meta.shape
            value = self.spread(values[name], shape[-1])
            shape = (1,) * (value.ndim - len(shape)) + shape
            if axes := tuple(axis for axis, size in enumerate(shape) if size != value.shape[axis]):
                # NumPy adds rows one after another, so in float32 the error grows with their count.
                value = value.sum(axis=axes, dtype=np.float64)
            found[name] = saturate(value.reshape(meta.shape), meta.dtype)
        return found


def plan(
    call: Call,
    source: Path,
    *,
    weights: Collection[str] = (),
    per_row: Collection[str] = (),
    broadcast: Collection[str] = (),
    sums: Collection[str] = (),
    broadcast_sums: Sequence[Write] = (),
    repeatable: bool = False,
    arguments: Mapping[str, int] | None = None,
    casts: Sequence[DTypeLike] = (),
    nullable: Mapping[str, str] | None = None,
    elementwise: bool = False,
    apart: Collection[str] = (),
    **layout: Any,
) -> Plan | NeedsCopy:
    """`rows.plan`, on a tile as precise as the widest tensor needs.

    Args:
        repeatable: The kernel must compute an expression to the same bits wherever it stands, as
            one that looks for a row's maximum again must.
        arguments: The sizes that the kernel reads.
        casts: The dtypes that it rounds to.
        nullable: The attributes whose presence it tests, by their names in C++.
        elementwise: Each element of a result depends only on that of each input, and on scalars.
        apart: The inputs in place whose elements it reads in other threads than write them.
    """
    if elementwise and call.is_one_of_many and all(map(is_contiguous, call.inputs.values())):
        call, layout = _as_one_row(call, broadcast), layout | {"any_width": True}
    shared = {*weights, *per_row, *broadcast, *sums, *(write.name for write in broadcast_sums)}
    dtypes = [
        tensor.dtype
        for name, tensor in (*call.inputs.items(), *call.outputs.items())
        if tensor.dtype == np.float64 or (tensor.dtype.name in FLOAT_NAMES and name not in shared)
    ]
    found = rows.plan(
        call,
        source,
        dtype=max(dtypes, key=lambda d: (d.itemsize, d.name), default=np.dtype(np.float32)),
        weights=weights,
        per_row=per_row,
        broadcast=broadcast,
        sums=sums,
        broadcast_sums=broadcast_sums,
        **layout,
    )
    if not isinstance(found, Plan):
        return found
    lines = [f"using _cast{i} = {CUDA_TYPES[as_dtype(t).name]};" for i, t in enumerate(casts)]
    if nullable:
        present = (f"{a} = {int(call.attributes[b] is not None)}" for a, b in nullable.items())
        lines.append(f"struct _present {{ static constexpr bool {', '.join(present)}; }};")
    return replace(
        found,
        declarations=(*found.declarations, *lines),
        arguments={**(arguments or {}), **found.arguments},
        options=("--fmad=false",) if repeatable else (),
        writes={
            name: "apart"
            for name in call.inplace
            if name in apart or not is_dense(call.inputs[name])
        },
    )


def _as_one_row(call: Call, scalars: Collection[str]) -> Call:
    """Then tensors of any shapes run the same code, and so share a launch."""

    def flat(tensors: Mapping[str, Operand]) -> dict[str, Operand]:
        return {
            name: x if name in scalars else x._replace(shape=(math.prod(x.shape),), strides=(1,))
            for name, x in tensors.items()
        }

    metas = {name: Meta((math.prod(x.shape),), x.dtype) for name, x in call.metas.items()}
    return replace(call, inputs=flat(call.inputs), outputs=flat(call.outputs), metas=metas)
