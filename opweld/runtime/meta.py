"""A tensor's shape and dtype, without its data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

Array = TypeVar("Array")
"""The caller's kind of array: a NumPy or CuPy `ndarray`, a torch `Tensor`, or a `jax.Array`."""

DTypeLike: TypeAlias = Any
"""A dtype's name, or any framework's object for it."""

Size: TypeAlias = Any
"""An int, or a framework's symbolic size."""


def as_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The NumPy dtype that stands for `dtype` everywhere in opweld."""
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        if name is None:
            raise TypeError
        found: np.dtype[Any] = np.dtype(name)
    except (TypeError, ValueError):
        raise TypeError(f"{dtype!r} is not a dtype that opweld knows") from None
    return found if found.isnative else found.newbyteorder("=")


def acc(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype that arithmetic on `dtype` is done in."""
    return np.dtype(np.float64 if as_dtype(dtype) == np.float64 else np.float32)


def saturate(values: Any, dtype: np.dtype[Any]) -> Any:
    """Round to nearest even. An integer or an FP8 dtype stops at its ends, where others overflow.

    As an integer, a NaN is 0.
    """
    values = np.asarray(values)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if values.dtype.kind in "biu":
            return np.clip(values.astype(np.int64), limits.min, limits.max).astype(dtype)
        whole = np.rint(np.nan_to_num(values.astype(np.float64)))
        below = np.where(whole < limits.max, np.maximum(whole, limits.min), 0).astype(dtype)
        return np.where(whole < limits.max, below, dtype.type(limits.max))
    if dtype.kind != "b" and dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values.astype(np.float32), -largest, largest)
    return values.astype(dtype, copy=False)


@dataclass(frozen=True, init=False, repr=False, slots=True)
class Meta:
    """A shape, whose sizes may be symbolic, and a dtype, given by name or as any framework's."""

    shape: tuple[Size, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[Size], dtype: DTypeLike) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise TypeError(f"Meta: `shape` must be a sequence of sizes, got {shape!r}")
        sizes = tuple(int(size) if isinstance(size, np.integer) else size for size in shape)
        if any(size is None or isinstance(size, float | bool) for size in sizes):
            raise TypeError(f"Meta: sizes must be integers or symbols, got {list(sizes)}")
        if any(isinstance(size, int) and size < 0 for size in sizes):
            raise ValueError(f"Meta: sizes cannot be negative, got {list(sizes)}")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Meta({self.shape}, {self.dtype.name!r})"
