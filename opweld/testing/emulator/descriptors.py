"""Tensor maps, in an encoding of the emulator's own, and the swizzle that `wgmma` shares."""

from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from ...runtime.abi import TENSOR_MAP_BYTES
from ...runtime.plan import TensorMap
from .faults import KernelError

CHUNK_BYTES = 16
"""What a swizzle moves as one."""

_MAX_RANK = 5
_MAGIC = b"tensor"
_LAYOUT = struct.Struct(f"<6s8sBBQ{_MAX_RANK}Q{_MAX_RANK}Q{_MAX_RANK}H14x")
assert _LAYOUT.size == TENSOR_MAP_BYTES


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """Shared addresses under a swizzle of 32, 64 or 128 bytes, or of 0 for none.

    Bits 7 and up of the address itself, not of an offset in the tile, flip bits 4 and up.
    """
    return addresses ^ (addresses >> 3 & span - CHUNK_BYTES) if span else addresses


class Descriptor(NamedTuple):
    """Axes go innermost first."""

    dtype: np.dtype[Any]
    swizzle: int
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of every axis."""
    box: tuple[int, ...]

    @classmethod
    def of(cls, description: TensorMap, dtype: np.dtype[Any], address: int) -> Descriptor:
        """It refuses what `cuTensorMapEncodeTiled` is documented to."""
        _, sizes, strides, box, swizzle = description
        strides = tuple(stride * dtype.itemsize for stride in strides)
        row = box[0] * dtype.itemsize
        rules = {
            "1 to 5 axes": 1 <= len(sizes) == len(box) == len(strides) + 1 <= _MAX_RANK,
            "an address that is a multiple of 16": address % 16 == 0,
            "sizes from 1 to 2**32": all(0 < size <= 2**32 for size in sizes),
            "strides that are multiples of 16 bytes, from 0 to under 2**40": all(
                stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides
            ),
            "a box with sizes from 1 to 256": all(0 < size <= 256 for size in box),
            "a box whose rows are a multiple of 16 bytes": row % 16 == 0,
            "a box whose rows fit in the swizzle's span": row <= (swizzle or row),
        }
        for rule, holds in rules.items():
            if not holds:
                raise KernelError(f"a tensor map needs {rule}, got {description} at {address:#x}")
        return cls(dtype, swizzle, address, tuple(sizes), (dtype.itemsize, *strides), tuple(box))

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.dtype.itemsize

    def encode(self) -> bytes:
        rank = len(self.sizes)
        padding = (0,) * (_MAX_RANK - rank)
        axes = (*self.sizes, *padding, *self.strides, *padding, *self.box, *padding)
        return _LAYOUT.pack(
            _MAGIC, self.dtype.name.encode(), rank, self.swizzle, self.address, *axes
        )

    @classmethod
    def decode(cls, content: bytes) -> Descriptor:
        magic, name, rank, swizzle, address, *axes = _LAYOUT.unpack(content)
        if magic != _MAGIC:
            raise KernelError("the address is not that of a tensor map")
        parts = (tuple(axes[i * _MAX_RANK :][:rank]) for i in range(3))
        return cls(np.dtype(name.rstrip(b"\0").decode()), swizzle, address, *parts)
