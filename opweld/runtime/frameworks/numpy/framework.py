"""What the runtime needs of NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import dlpack
from ...protocol import Memory, Tensors, foreign_layout
from ..borrowing import BorrowingFramework
from .primitives import NumpyPrimitives


class NumpyFramework(BorrowingFramework):
    array_type = np.ndarray
    array_name = "a NumPy array"
    primitives = NumpyPrimitives()
    device_types = dlpack.HOST_DEVICES
    memory_name = "host"

    def from_dlpack(self, array: Any) -> NDArray[Any]:
        return dlpack.to_numpy(array)

    def device(self, tensor: NDArray[Any]) -> None:
        if isinstance(tensor, np.ma.MaskedArray):
            raise TypeError("a masked array's mask would be ignored; pass `array.filled(...)`")

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        for tensor in tensors:
            is_array = isinstance(tensor, np.ndarray)
            key.append(
                (tensor.shape, (), tensor.dtype, 0, type(tensor))
                if is_array
                else foreign_layout(tensor)
            )
        return []

    def broadcast(self, tensor: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        return np.broadcast_to(tensor, shape)

    def memory(self, tensor: NDArray[Any]) -> Memory:
        return tensor.ctypes.data, tensor.shape, tensor.strides

    def forbids_writing(self, tensor: NDArray[Any]) -> str:
        return "" if tensor.flags.writeable else "it is read-only"

    def to_numpy(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(tensor)

    def from_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array


FRAMEWORK = NumpyFramework()
