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

    def arange(self, like: Any, count: int) -> Any:
        return np.arange(count, dtype=np.int32)

    def take(self, table: Any, indices: Any) -> Any:
        return take_rows(np, np.asarray(table, as_dtype(table.dtype)), indices)

    def add_rows(self, rows: Any, indices: Any, count: int) -> Any:
        with np.errstate(all="ignore"):
            return add_rows(np, rows, indices, count)

    def ones(self, like: Any) -> Any:
        return np.ones(like.shape, like.dtype)

    def wide_product(self, a: Any, b: Any, total: Any) -> Any:
        with np.errstate(all="ignore"):
            product = _wide(a) @ _wide(b)
            return product if total is None else np.add(total, product, out=total)

    def wide_sum(self, x: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(_wide(x).sum(0, np.float64), acc(x.dtype))

    def scaled(self, x: Any, factor: Any, dtype: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(x if factor is None else x * _wide(factor), as_dtype(dtype))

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


def take_rows(xp: Any, table: Any, indices: Any) -> Any:
    """For NumPy or CuPy. It moves bits, since CuPy's `where` may not know the dtype."""
    inside = (indices >= 0) & (indices < len(table))
    bits = table.view(f"u{table.itemsize}")
    nan = ~bits.dtype.type(0)
    return xp.where(inside[..., None], bits[xp.where(inside, indices, 0)], nan).view(table.dtype)


def add_rows(xp: Any, rows: Any, indices: Any, count: int) -> Any:
    """An index outside the matrix adds to a row past its end."""
    inside = (indices >= 0) & (indices < count)
    total = xp.zeros((count + 1, rows.shape[-1]), acc(rows.dtype))
    xp.add.at(total, xp.where(inside, indices, count), rows.astype(total.dtype))
    return total[:count].astype(rows.dtype)


def _wide(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array, acc(array.dtype))
