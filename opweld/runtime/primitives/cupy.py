"""CuPy's primitives. Products go to cuBLASLt, as `cupy.matmul` refuses bfloat16 and capture."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from ..adapters.cupy import ADAPTER
from ..cuda import cublas
from .base import section
from .eager import EagerPrimitives


class CupyPrimitives(EagerPrimitives):
    adapter = ADAPTER
    product_name = "cuBLASLt"

    def signature(self, tensor: Any) -> Hashable:
        data = tensor.data
        return tensor.shape, tensor.strides, tensor.dtype, data.device_id, data.ptr % 8

    def epilogues(self, tensors: Sequence[Any]) -> Collection[str]:
        # cuBLASLt does not say how accurate its tanh is, so only half precision takes it.
        x = next(each for each in tensors if each is not None)
        return {2: ("relu", "gelu_tanh"), 4: ("relu",)}.get(x.itemsize, ())

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        with self._near(x):
            rows = self.rows(x)
            out = cupy.empty((rows.shape[0], weight.shape[1]), x.dtype)
            if not self._launch(out, rows, weight, bias, activation):
                out[...] = cupy.zeros((), x.dtype) if bias is None else bias
                self.multiply_into(out, rows, weight, accumulate=True)
                out = _activated(out, activation)
        return out.reshape((*x.shape[:-1], weight.shape[1]))

    def cast(self, x: Any, dtype: np.dtype[Any]) -> Any:
        with self._near(x):
            return x.astype(dtype)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        # `cupy.concatenate` may upload a table of addresses, which a graph cannot capture.
        shape = list(arrays[0].shape)
        shape[axis] = sum(each.shape[axis] for each in arrays)
        out, start = self.empty(tuple(shape), arrays[0]), 0
        with self._near(arrays[0]):
            for each in arrays:
                section(out, axis, start, start + each.shape[axis])[...] = each
                start += each.shape[axis]
        return out

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        with self._near(like):
            return cupy.empty(shape, like.dtype)

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        with self._near(like):
            return cupy.zeros(shape, like.dtype)

    def add(self, a: Any, b: Any) -> Any:
        with self._near(a):
            return a + b

    def multiply_into(self, out: Any, a: Any, b: Any, accumulate: bool = False) -> None:
        with self._near(out):
            if a.shape[1] == 0:
                if not accumulate:
                    out[...] = cupy.zeros((), out.dtype)
            elif not self._launch(out, a, b, accumulate=accumulate):
                raise RuntimeError(
                    f"cuBLASLt has no kernel for {out.dtype} {list(a.shape)} @ {list(b.shape)}"
                )

    def sum_rows_into(self, out: Any, matrix: Any) -> None:
        # As a product with ones, which sums in float32 whatever the dtype.
        one = np.ones((), out.dtype).view(f"u{out.itemsize}")
        with self._near(out):
            ones = cupy.full((1, matrix.shape[0]), int(one), one.dtype).view(out.dtype)
        self.multiply_into(out.reshape((1, out.size)), ones, matrix)

    def _near(self, x: Any) -> Any:
        """A context in which the device of `x` is current. An empty array is on none."""
        index = x.data.device_id
        return cupy.cuda.Device(index if index >= 0 else None)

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
        if out.size == 0 or a.size == 0:
            return out.size == 0
        out_layout = _layout(out)
        assert out_layout is not None
        if not out_layout.by_rows:
            a, b, out_layout = b.T, a.T, out_layout.transposed()
        (a, a_layout), (b, b_layout) = _addressable(a), _addressable(b)
        if bias is not None and (
            not bias.flags.c_contiguous or bias.data.ptr % cublas.BIAS_ALIGNMENT
        ):
            bias = bias.copy()
        layouts = a_layout, b_layout, out_layout
        plan = cublas.plan(
            cublas.Product(
                out.data.device_id, out.dtype, *layouts, bias is not None, activation, accumulate
            )
        )
        if plan.exists:
            # Freed on return, which is safe: the pool reuses it only later on this stream.
            workspace = cupy.cuda.alloc(plan.workspace_bytes)
            plan.launch(
                a.data.ptr,
                b.data.ptr,
                out.data.ptr,
                0 if bias is None else bias.data.ptr,
                workspace.ptr,
                cupy.cuda.get_current_stream().ptr,
            )
        return plan.exists


def _layout(x: Any) -> cublas.Matrix | None:
    return cublas.matrix(x.shape, tuple(each // x.itemsize for each in x.strides), x.data.ptr)


def _addressable(x: Any) -> tuple[Any, cublas.Matrix]:
    layout = _layout(x)
    return (x, layout) if layout else _addressable(x.copy(order="C"))


def _activated(y: Any, activation: str) -> Any:
    """What the epilogue would have done, for the rare product that cannot have one."""
    if activation == "none":
        return y
    z = y.astype(np.float32)
    if activation == "relu":
        return cupy.maximum(z, 0).astype(y.dtype)
    gate = cupy.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z))
    return (0.5 * z * (1 + gate)).astype(y.dtype)


PRIMITIVES = CupyPrimitives()
