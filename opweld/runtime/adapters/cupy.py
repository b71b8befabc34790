"""CuPy arrays run the kernels, on CuPy's current stream and memory pool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import cupy

from .. import dlpack
from ..meta import Meta
from ..plan import VECTOR_BYTES, Operand
from ..planner import Runner
from . import is_other
from .borrowing import BorrowingAdapter

if TYPE_CHECKING:
    from ..op import Op


class CupyAdapter(BorrowingAdapter):
    array_type = cupy.ndarray
    array_name = "a CuPy array"
    device_types = dlpack.CUDA_DEVICES
    place = "CUDA"

    def __init__(self) -> None:
        self.address = attrgetter("data.ptr")
        self.current_device = cupy.cuda.runtime.getDevice

    def from_dlpack(self, array: Any) -> Any:
        """CuPy has the owner make the current stream wait for the array's pending work."""
        return cupy.from_dlpack(array)

    def device(self, tensor: Any) -> int:
        tensor = self.view(tensor)
        if any(each % tensor.itemsize for each in (tensor.data.ptr, *tensor.strides)):
            raise TypeError("its address or strides are not whole elements")
        # An empty array's memory is on no device.
        index: int = tensor.data.device_id if tensor.data.device_id >= 0 else self.current_device()
        return index

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        addresses = []
        for each in tensors:
            if isinstance(each, cupy.ndarray):
                data = each.data
                addresses.append(data.ptr)
                key += (
                    each.shape,
                    each.strides,
                    each.dtype,
                    data.device_id,
                    data.ptr % VECTOR_BYTES,
                )
            else:
                addresses += self.describe_other(each, key)
        return addresses

    def runner(
        self,
        op: Op,
        tensors: Sequence[Any],
        attributes: Sequence[Any],
        draws: bool,
        wanted: tuple[bool, ...],
    ) -> Runner:
        launch = super().runner(op, tensors, attributes, draws, wanted)
        if not any(map(is_other, tensors)):
            return launch

        def launch_and_wait(
            tensors: Sequence[Any], _: list[int], attributes: Sequence[Any], state: Any
        ) -> list[Any]:
            views = self.views(op, op.inputs, tensors)
            outputs = launch(views, self.describe(views, []), attributes, state)
            self.release(tensors)
            return outputs

        return launch_and_wait

    def release(self, tensors: Sequence[Any]) -> None:
        """DLPack cannot make the owner's stream wait, so the host does."""
        if (other := next(filter(is_other, tensors), None)) is not None:
            with self.on_device(self.device(other)):
                cupy.cuda.get_current_stream().synchronize()

    def operand(self, tensor: Any) -> Operand:
        tensor = self.view(tensor)
        strides = tuple(stride // tensor.itemsize for stride in tensor.strides)
        return Operand(tensor.shape, tensor.dtype, strides, tensor.data.ptr % VECTOR_BYTES)

    def allocator(
        self, meta: Meta, device: int, zeroed: bool = False, strides: tuple[int, ...] | None = None
    ) -> Callable[[], Any]:
        allocate = partial(cupy.zeros if zeroed else cupy.ndarray, meta.shape, meta.dtype)
        if strides is None or 0 in meta.shape:
            return allocate
        steps = tuple(stride * meta.dtype.itemsize for stride in strides)
        return lambda: cupy.ndarray(meta.shape, meta.dtype, allocate().data, steps)

    def contiguous(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        return cupy.broadcast_to(tensor, shape).copy(order="C")

    def on_device(self, device: int) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = cupy.cuda.Device(device)
        return context

    def stream(self, device: int) -> None:
        """None: a launch then takes CuPy's current stream."""


ADAPTER = CupyAdapter()
