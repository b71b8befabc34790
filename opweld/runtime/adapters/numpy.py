"""NumPy arrays run the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import Adapter, foreign_key


class NumpyAdapter(Adapter):
    array_type = np.ndarray
    array_name = "a NumPy array"

    def device(self, tensor: Any) -> None:
        if isinstance(tensor, np.ma.MaskedArray):
            raise TypeError("a masked array's mask would be ignored; pass `array.filled(...)`")

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        key += [
            (type(each), each.shape, each.dtype) if self.owns(each) else foreign_key(each)
            for each in tensors
        ]
        return []

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        return np.asarray(tensor)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return array


ADAPTER = NumpyAdapter()
