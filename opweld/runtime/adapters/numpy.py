"""NumPy arrays, and other libraries' arrays in host memory, run the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import dlpack
from .borrowing import BorrowingAdapter


class NumpyAdapter(BorrowingAdapter):
    array_type = np.ndarray
    array_name = "a NumPy array"
    device_types = dlpack.HOST_DEVICES
    place = "host"

    def from_dlpack(self, array: Any) -> Any:
        return dlpack.to_numpy(array)

    def device(self, tensor: Any) -> None:
        if isinstance(tensor, np.ma.MaskedArray):
            raise TypeError("a masked array's mask would be ignored; pass `array.filled(...)`")

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        for each in tensors:
            if isinstance(each, np.ndarray):
                key.append((type(each), each.shape, each.dtype))
            else:
                self.describe_other(each, key)
        return []

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        return np.asarray(self.view(tensor))

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array


ADAPTER = NumpyAdapter()
