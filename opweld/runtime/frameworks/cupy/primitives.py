"""CuPy's primitives. Products go to cuBLASLt, as `cupy.matmul` refuses bfloat16 and capture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from ...cuda import cublas
from ...meta import acc
from ...protocol import EagerPrimitives, section
from ..numpy.primitives import add_rows, take_rows
from .capture import graph_memory

# cuBLASLt does not say how accurate its tanh is, so only half precision takes it.
_EPILOGUES = frozenset([("relu", 2), ("relu", 4), ("gelu_tanh", 2)])


@contextmanager
def near(x: Any) -> Iterator[None]:
    """A context for work on `x`, in which its device is current. An empty array is on none."""
    index = x.data.device_id
    with cupy.cuda.Device(index if index >= 0 else None), graph_memory():
        yield


class CupyPrimitives(EagerPrimitives):
    product_name = "cuBLASLt"

    def epilogues(self, tensors: Sequence[Any]) -> frozenset[tuple[str, int]]:
        return _EPILOGUES

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        with near(x):
            rows = self.rows(x)
            out = cupy.empty((rows.shape[0], weight.shape[1]), x.dtype)
            if rows.shape[1] == 0 or not self._launch(out, rows, weight, bias, activation):
                if activation != "none":
                    raise _no_kernel(rows, weight)
                out[...] = cupy.zeros((), x.dtype) if bias is None else bias
                self.multiply_into(out, rows, weight, accumulate=True)
        return out.reshape((*x.shape[:-1], weight.shape[1]))

    def cast(self, x: Any, dtype: np.dtype[Any]) -> Any:
        with near(x):
            return x.astype(dtype)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        # `cupy.concatenate` may upload a table of addresses, which a graph cannot capture.
        shape = list(arrays[0].shape)
        shape[axis] = sum(array.shape[axis] for array in arrays)
        out, start = self.empty(tuple(shape), arrays[0]), 0
        with near(arrays[0]):
            for array in arrays:
                section(out, axis, start, start + array.shape[axis])[...] = array
                start += array.shape[axis]
        return out

    def arange(self, like: Any, count: int) -> Any:
        with near(like):
            return cupy.arange(count, dtype=np.int32)

    def take(self, table: Any, indices: Any) -> Any:
        with near(table):
            return take_rows(cupy, table, indices)

    def add_rows(self, rows: Any, indices: Any, count: int) -> Any:
        with near(rows):
            return add_rows(cupy, rows, indices, count)

    def ones(self, like: Any) -> Any:
        return self._ones(like.shape, like)

    def wide_product(self, a: Any, b: Any, total: Any) -> Any:
        with near(b):
            out = cupy.empty((a.shape[0], b.shape[1]), acc(a.dtype)) if total is None else total
        self.multiply_into(out, a, b, accumulate=total is not None)
        return out

    def wide_sum(self, x: Any) -> Any:
        if x.ndim == 2:
            return self.wide_product(self._ones((1, x.shape[0]), x), x, None)[0]
        with near(x):
            return x.astype(acc(x.dtype), copy=False).sum(0)

    def scaled(self, x: Any, factor: Any, dtype: Any) -> Any:
        with near(x):
            if factor is not None:
                wide = acc(x.dtype)
                x = x.astype(wide, copy=False) * factor.astype(wide, copy=False)
            return x.astype(dtype, copy=False)

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        with near(like):
            return cupy.empty(shape, like.dtype)

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        with near(like):
            return cupy.zeros(shape, like.dtype)

    def add(self, a: Any, b: Any) -> Any:
        with near(a):
            return a + b

    def multiply_into(self, out: Any, a: Any, b: Any, accumulate: bool = False) -> None:
        with near(out):
            if a.shape[1] == 0:
                if not accumulate:
                    out[...] = cupy.zeros((), out.dtype)
            elif not self._launch(out, a, b, accumulate=accumulate):
                raise _no_kernel(a, b)

    def sum_rows_into(self, out: Any, matrix: Any) -> None:
        # As a product with ones, which sums in float32 whatever the dtype.
        ones = self._ones((1, matrix.shape[0]), out)
        self.multiply_into(out.reshape((1, out.size)), ones, matrix)

    def _ones(self, shape: tuple[int, ...], like: Any) -> Any:
        one = np.ones((), like.dtype).view(f"u{like.itemsize}")
        with near(like):
            return cupy.full(shape, int(one), one.dtype).view(like.dtype)

    def _launch(
        self,
        out: Any,
        a: Any,
        b: Any,
        bias: Any = None,
        activation: str = "none",
        accumulate: bool = False,
    ) -> bool:
        """False if cuBLASLt has no kernel for it."""
        if out.size == 0:
            return True
        out_layout = _layout(out)
        assert out_layout is not None
        if not out_layout.by_rows:
            a, b, out_layout = b.T, a.T, out_layout.transposed()
        (a, a_layout), (b, b_layout) = _addressable(a), _addressable(b)
        if bias is not None and (
            not bias.flags.c_contiguous or bias.data.ptr % cublas.BIAS_ALIGNMENT
        ):
            bias = bias.copy()
        product = cublas.Product(
            out.data.device_id,
            a.dtype,
            a_layout,
            b_layout,
            out_layout,
            bias is not None,
            activation,
            accumulate,
            wide=out.dtype != a.dtype,
        )
        plan = cublas.plan(product)
        if not plan.exists:
            return False
        # It is freed on return, which is safe: the pool reuses it only later on this stream.
        workspace = cupy.cuda.alloc(plan.workspace_bytes)
        plan.launch(
            a.data.ptr,
            b.data.ptr,
            out.data.ptr,
            0 if bias is None else bias.data.ptr,
            workspace.ptr,
            cupy.cuda.get_current_stream().ptr,
        )
        return True


def _no_kernel(a: Any, b: Any) -> RuntimeError:
    return RuntimeError(f"cuBLASLt has no kernel for {a.dtype} {list(a.shape)} @ {list(b.shape)}")


def _layout(x: Any) -> cublas.Matrix | None:
    return cublas.matrix(x.shape, tuple(stride // x.itemsize for stride in x.strides), x.data.ptr)


def _addressable(x: Any) -> tuple[Any, cublas.Matrix]:
    layout = _layout(x)
    return (x, layout) if layout else _addressable(x.copy(order="C"))
