"""Seeded test data, in the memory layouts that trip kernels up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ..runtime.dtype_names import FLOAT8_NAMES, FLOAT_NAMES
from ..runtime.meta import DTypeLike, as_dtype
from ..runtime.plan import VECTOR_BYTES

Layout = Literal["contiguous", "misaligned", "padded", "strided", "transposed"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

POISON = 0xFF
"""A float that is made of this byte is a NaN, in every dtype."""


def is_float(value: Any) -> bool:
    """Whether `value` is a floating-point array or `Meta`."""
    return value is not None and value.dtype.name in FLOAT_NAMES


def is_coarse(value: Any) -> bool:
    """Whether `value` holds integers or FP8, where one step is far more than any rounding error."""
    return value.dtype.kind in "iu" or value.dtype.name in FLOAT8_NAMES


def tensor(
    shape: Sequence[int],
    dtype: DTypeLike,
    *,
    seed: int = 0,
    layout: Layout = "contiguous",
    positive: bool = False,
    below: int = 2,
    within: Sequence[tuple[float, float]] = (),
    is_sorted: bool = False,
    is_distinct: bool = False,
) -> NDArray[Any]:
    """A random NumPy array. Its values do not depend on its layout.

    Floats are standard normal, or between 0.1 and 0.9 if `positive`. Integers are from 0 to
    `below` - 1. Bools are mostly true. With `within`, each element comes from one of those
    ranges, which include their ends. With `is_sorted`, they never fall along the last axis. With
    `is_distinct`, no two integers are equal.
    """
    rng, shape, dtype = np.random.default_rng(seed), tuple(shape), as_dtype(dtype)
    is_whole = dtype.name not in (*FLOAT_NAMES, *FLOAT8_NAMES)
    values: Any
    if is_distinct:
        values = rng.choice(whole_numbers(within or [(0, below - 1)], shape), shape, replace=False)
    elif within:
        low, high = np.moveaxis(np.array(within)[rng.integers(len(within), size=shape)], -1, 0)
        values = rng.integers(low, high, endpoint=True) if is_whole else rng.uniform(low, high)
    elif not is_whole:
        values = rng.uniform(0.1, 0.9, shape) if positive else rng.standard_normal(shape)
    elif dtype.kind == "b":
        values = rng.random(shape) < 0.7
    else:
        values = rng.integers(0, min(below, np.iinfo(dtype).max), shape)
    array = _room(shape, dtype, layout)
    array[...] = np.sort(values) if is_sorted and shape else values
    return array


def whole_numbers(ranges: Sequence[tuple[float, float]], shape: Sequence[int]) -> list[int]:
    """Enough of those in the ranges to draw a tensor of this shape from, if they have as many."""
    most = 16 * math.prod(shape) + 1
    return sorted({n for low, high in ranges for n in range(int(low), int(high) + 1)[:most]})


def layout_of(array: NDArray[Any]) -> Layout:
    """The layout that is most like this array's."""
    if array.flags.c_contiguous:
        return "misaligned" if array.ctypes.data % VECTOR_BYTES else "contiguous"
    if array.flags.f_contiguous:
        return "transposed"
    return "padded" if array.strides[-1] == array.itemsize else "strided"


def _room(shape: tuple[int, ...], dtype: np.dtype[Any], layout: Layout) -> NDArray[Any]:
    if layout not in LAYOUTS:
        raise ValueError(f"`layout` must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    if layout == "misaligned":
        return np.zeros(math.prod(shape) + 1, dtype)[1:].reshape(shape)
    if layout == "contiguous" or not shape:
        return np.zeros(shape, dtype)
    if layout == "transposed":
        return np.zeros(shape, dtype, order="F")
    *leading, width = shape
    if layout == "padded":
        return np.zeros((*leading, width + 3), dtype)[..., :width]
    return np.zeros((*leading, 2 * width), dtype)[..., ::2]
