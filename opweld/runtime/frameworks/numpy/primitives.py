"""NumPy's primitives. Half precision is widened to float32, and rounded once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...meta import acc, as_dtype
from ...protocol import EagerPrimitives


class NumpyPrimitives(EagerPrimitives):
    product_name = "numpy.matmul"

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        with np.errstate(all="ignore"):
            y = self.rows(_wide(x)) @ _wide(weight)
            if bias is not None:
                y += _wide(bias)
            return y.astype(as_dtype(x.dtype), copy=False).reshape(*x.shape[:-1], y.shape[1])

    def cast(self, x: Any, dtype: np.dtype[Any]) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(x).astype(dtype)

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        return np.asarray(x).reshape(shape)  # An `np.matrix` would stay two-dimensional.

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return np.ascontiguousarray(np.concatenate(arrays, axis))

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        return np.empty(shape, as_dtype(like.dtype))

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return np.zeros(shape, as_dtype(like.dtype))

    def add(self, a: Any, b: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(a + b)

    def multiply_into(self, out: Any, a: Any, b: Any, accumulate: bool = False) -> None:
        with np.errstate(all="ignore"):
            product = _wide(a) @ _wide(b)
            if accumulate:
                product += _wide(out)
            out[...] = product

    def sum_rows_into(self, out: Any, matrix: Any) -> None:
        with np.errstate(all="ignore"):  # NumPy adds rows in turn, so float32 would drift.
            out[...] = _wide(matrix).sum(0, np.float64)


def _wide(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array, acc(array.dtype))
