"""What the runtime needs of CuPy. Work goes to its current stream and memory pool."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, Literal

import cupy
import numpy as np

from ... import dlpack
from ...cuda import driver
from ...dtype_names import FLOAT8_NAMES
from ...meta import as_dtype
from ...plan import VECTOR_BYTES, Operand
from ...protocol import Gpu, Handler, Layout, State, Tensor, Tensors, foreign_layout
from ...registry import is_other
from ...spec import OpSpec
from ..borrowing import BorrowingFramework
from . import capture
from .primitives import CupyPrimitives, near

_PART_ELEMENTS = "its address or strides are not whole elements"
_FLOAT8 = frozenset(map(as_dtype, FLOAT8_NAMES))


class CupyFramework(BorrowingFramework):
    array_type = cupy.ndarray
    array_name = "a CuPy array"
    primitives = CupyPrimitives()
    device_types = dlpack.CUDA_DEVICES
    memory_name = "CUDA"

    def __init__(self) -> None:
        self.address = attrgetter("data.ptr")
        self.current_device = cupy.cuda.runtime.getDevice
        self.empty = _empty
        self.stream = lambda index: cupy.cuda.get_current_stream(index).ptr

    def from_dlpack(self, array: Any) -> Tensor:
        """CuPy has the owner make the current stream wait for the array's pending work."""
        return cupy.from_dlpack(array)

    def device(self, tensor: Tensor) -> int:
        if any(offset % tensor.itemsize for offset in (tensor.data.ptr, *tensor.strides)):
            raise TypeError(_PART_ELEMENTS)
        # An empty array's memory is on no device.
        index: int = tensor.data.device_id if tensor.data.device_id >= 0 else self.current_device()
        return index

    def handler(self, tensors: Tensors) -> Handler | None:
        if capture.held:
            capture.release_one()
        return self.run_in_scope if capture.is_capturing() else super().handler(tensors)

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        addresses = []
        for tensor in tensors:
            if isinstance(tensor, cupy.ndarray):
                data = tensor.data
                addresses.append(address := data.ptr)
                key.append(
                    (
                        tensor.shape,
                        tensor.strides,
                        tensor.dtype,
                        address % VECTOR_BYTES,
                        data.device_id,
                    )
                )
            else:
                key.append(foreign_layout(tensor))
        return addresses

    @contextmanager
    def scope(self, op: OpSpec, names: Iterable[str], tensors: Tensors) -> Iterator[Tensors]:
        with super().scope(op, names, tensors) as views, capture.graph_memory():
            yield views
        # DLPack cannot make the owner's stream wait for this work, so the host waits.
        for view in (view for view, tensor in zip(views, tensors, strict=True) if is_other(tensor)):
            cupy.cuda.get_current_stream(self.device(view)).synchronize()

    def copy(self, tensor: Tensor, order: Literal["C", "K"] = "K") -> Tensor:
        with near(tensor):
            return tensor.copy(order=order)

    def broadcast(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return cupy.broadcast_to(tensor, shape)

    def advance(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        if capture.is_capturing():
            raise RuntimeError(
                f"{op.name}: a CUDA graph cannot advance a generator, so each replay would repeat "
                "one mask. If that is wanted, pass an opweld.RandomState as `generator`"
            )
        return super().advance(op, generator, tensors)

    def gpu(self, index: int) -> Gpu:
        return driver.gpu(index)

    def on_device(self, index: int) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(index)

    def operand(self, layout: Layout) -> Operand:
        shape, steps, dtype, misalignment, _ = layout
        if any(step % dtype.itemsize for step in steps):  # This keeps such strides out of a family.
            raise TypeError(_PART_ELEMENTS)
        return Operand(shape, dtype, tuple(step // dtype.itemsize for step in steps), misalignment)

    def zeros(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        array = _empty(shape, strides, dtype)
        if array.size:
            array.data.memset_async(0, array.nbytes)
        return array


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    if dtype in _FLOAT8:  # CuPy does not allocate these, but it views bytes as anything.
        return _empty(shape, strides, np.dtype(np.uint8)).view(dtype)
    array = cupy.ndarray(shape, dtype)
    steps = tuple([stride * dtype.itemsize for stride in strides])
    return (
        array
        if steps == array.strides or 0 in shape
        else cupy.ndarray(shape, dtype, array.data, steps)
    )


FRAMEWORK = CupyFramework()
