"""Small array helpers that the references share."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
"""float32 or float64: the runtime widens half-precision inputs, and rounds the results."""


def plus(values: Floats, other: Floats | None) -> Floats:
    return values if other is None else values + other


def times(values: Floats, other: Floats | None) -> Floats:
    return values if other is None else values * other


def as_rows(values: Floats, axis: int = -1) -> Floats:
    """A matrix whose rows are the axes from `axis` on."""
    return values.reshape(math.prod(values.shape[:axis]), math.prod(values.shape[axis:]))


def row_mean(values: Floats) -> Floats:
    mean: Floats = values.sum(axis=-1, keepdims=True) / values.shape[-1]
    return mean


def column_sum(values: Floats) -> Floats:
    """In float64: NumPy adds rows one after another, so the error grows with their count."""
    total: Floats = as_rows(values).sum(axis=0, dtype=np.float64)
    return total
