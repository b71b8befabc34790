"""The framework whose arrays lie in an emulated card's memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...runtime import registry
from ...runtime.frameworks.numpy.primitives import NumpyPrimitives
from ...runtime.meta import Meta
from ...runtime.plan import VECTOR_BYTES
from ...runtime.protocol import EagerPrimitives, Framework, Memory, Tensors, foreign_layout
from .arrays import Array
from .gpu import GPUS, EmulatedGpu

_HOST = NumpyPrimitives()


class EmulatedPrimitives(EagerPrimitives):
    """A composite's products and sums are NumPy's. Only its inner ops run as kernels."""

    product_name = _HOST.product_name

    def linear(self, x: Array, weight: Array, bias: Array | None, activation: str) -> Array:
        shift = None if bias is None else bias.view
        return Array.of(x.device, _HOST.linear(x.view, weight.view, shift, activation))

    def cast(self, x: Array, dtype: np.dtype[Any]) -> Array:
        return Array.of(x.device, _HOST.cast(x.view, dtype))

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return Array.of(arrays[0].device, np.concatenate([part.view for part in arrays], axis))

    def arange(self, like: Array, count: int) -> Array:
        return Array.of(like.device, _HOST.arange(None, count))

    def take(self, table: Array, indices: Array) -> Array:
        return Array.of(table.device, _HOST.take(table.view, indices.view))

    def add_rows(self, rows: Array, indices: Array, count: int) -> Array:
        return Array.of(rows.device, _HOST.add_rows(rows.view, indices.view, count))

    def ones(self, like: Array) -> Array:
        return Array.of(like.device, _HOST.ones(like))

    def wide_product(self, a: Array, b: Array, total: Array | None) -> Array:
        product = Array.of(a.device, _HOST.wide_product(a.view, b.view, None))
        return product if total is None else self.add(total, product)

    def wide_sum(self, x: Array) -> Array:
        return Array.of(x.device, _HOST.wide_sum(x.view))

    def scaled(self, x: Array, factor: Array | None, dtype: Any) -> Array:
        by = None if factor is None else factor.view
        return Array.of(x.device, _HOST.scaled(x.view, by, dtype))

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return Array.empty(like.device, Meta(shape, like.dtype))

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        return Array.of(like.device, np.zeros(shape, like.dtype))

    def add(self, a: Array, b: Array) -> Array:
        return Array.of(a.device, _HOST.add(a.view, b.view))

    def is_contiguous(self, x: Array) -> bool:
        return x.view.flags.c_contiguous

    def multiply_into(self, out: Array, a: Array, b: Array, accumulate: bool = False) -> None:
        _HOST.multiply_into(out.view, a.view, b.view, accumulate)

    def sum_rows_into(self, out: Array, matrix: Array) -> None:
        _HOST.sum_rows_into(out.view, matrix.view)


def _opened(output: Array) -> int:
    """A runner asks for the address of each output, which may be an input that was sealed."""
    output.allocation.read_only = False
    return output.address


class _Current(threading.local):
    index = -1


class EmulatedFramework(Framework):
    array_type = Array
    array_name = "an emulated array"
    primitives = EmulatedPrimitives()

    def __init__(self) -> None:
        self._current = current = _Current()
        self.address = _opened
        self.current_device = lambda: current.index
        self.empty = lambda shape, strides, dtype: Array.empty(
            current.index, Meta(shape, dtype), strides
        )
        self.stream = lambda index: 0

    def device(self, tensor: Array) -> int:
        return tensor.device

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        """It also seals the arrays: no kernel may write to what has been an op's input."""
        addresses = []
        for tensor in tensors:
            if isinstance(tensor, Array):
                tensor.allocation.read_only = True
                addresses.append(address := tensor.address)
                strides = tuple(stride // tensor.dtype.itemsize for stride in tensor.strides)
                key.append(
                    (tensor.shape, strides, tensor.dtype, address % VECTOR_BYTES, tensor.device)
                )
            else:
                key.append(foreign_layout(tensor))
        return addresses

    def memory(self, tensor: Array) -> Memory:
        return tensor.address, tensor.shape, tensor.strides

    def broadcast(self, tensor: Array, shape: Sequence[int]) -> Array:
        return tensor.broadcast_to(tuple(shape))

    def gpu(self, index: int) -> EmulatedGpu:
        return GPUS[index]

    @contextmanager
    def on_device(self, index: int) -> Iterator[None]:
        previous, self._current.index = self._current.index, index
        try:
            yield
        finally:
            self._current.index = previous


FRAMEWORK = registry.BY_TYPE[Array] = EmulatedFramework()
