"""Arrays in emulated global memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...runtime.meta import Meta
from ...runtime.plan import VECTOR_BYTES
from .memory import Allocation


class Array:
    """A strided view of an allocation. It can be sliced and permuted, but has no arithmetic."""

    def __init__(self, device: int, allocation: Allocation, view: np.ndarray) -> None:
        self.device = device
        self.allocation = allocation
        self.view = view
        self.shape, self.dtype, self.ndim = view.shape, view.dtype, view.ndim
        self.strides = view.strides
        self.address = allocation.base + view.ctypes.data - allocation.bytes.ctypes.data

    @classmethod
    def empty(cls, device: int, meta: Meta, strides: tuple[int, ...] | None = None) -> Array:
        """Full of NaNs. Its `strides` count elements, and leave no gaps."""
        itemsize = meta.dtype.itemsize
        allocation = Allocation(
            f"a {meta.dtype}{list(meta.shape)}", math.prod(meta.shape) * itemsize
        )
        steps = [stride * itemsize for stride in strides] if strides and allocation.size else None
        view = np.ndarray(meta.shape, meta.dtype, allocation.bytes, strides=steps)
        return cls(device, allocation, view)

    @classmethod
    def of(cls, device: int, host: np.ndarray) -> Array:
        array = cls.empty(device, Meta(host.shape, host.dtype))
        array[...] = host
        return array

    @classmethod
    def mirroring(cls, device: int, host: np.ndarray, name: str = "") -> Array:
        """A copy with the same strides and alignment, and NaNs in every gap."""
        if not host.size:
            return cls.empty(device, Meta(host.shape, host.dtype))
        low, high = byte_bounds(host)
        start = low - low % VECTOR_BYTES
        kind = f"a {host.dtype}{list(host.shape)}"
        allocation = Allocation(f"`{name}`, {kind}" if name else kind, high - start)
        offset = host.ctypes.data - start
        view = np.ndarray(host.shape, host.dtype, allocation.bytes, offset, host.strides)
        view[...] = host
        return cls(device, allocation, view)

    def get(self) -> np.ndarray:
        """A copy on the host."""
        return self.view.copy(order="K")

    def copy(self, order: Any = "C") -> Array:
        return Array.mirroring(self.device, self.view.copy(order))

    def __repr__(self) -> str:
        return f"<emulated {self.view!r}>"

    def __setitem__(self, index: Any, value: Any) -> None:
        self.view[index] = value.view if isinstance(value, Array) else value

    def __getitem__(self, index: Any) -> Array:
        index = index if isinstance(index, tuple) else (index,)
        return self._derive(self.view[index if ... in index else (*index, ...)])

    def transpose(self, *axes: Any) -> Array:
        return self._derive(self.view.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> Array:
        return self._derive(self.view.swapaxes(first, second))

    def reshape(self, *shape: Any) -> Array:
        return self._derive(self.view.reshape(*shape))

    def broadcast_to(self, shape: tuple[int, ...]) -> Array:
        return self._derive(np.broadcast_to(self.view, shape))

    @property
    def T(self) -> Array:
        return self.transpose()

    def _derive(self, result: np.ndarray) -> Array:
        if np.may_share_memory(result, self.allocation.bytes):
            return Array(self.device, self.allocation, result)
        return Array.of(self.device, result)
