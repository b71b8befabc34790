"""The state spaces. Each checks that an access is aligned and lies inside what was allocated.

An address is a slot in its upper bits and an offset in its lower ones. Every global allocation has
a slot to itself, so an access that strays by gigabytes still cannot land in another.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, MutableMapping
from typing import ClassVar

import numpy as np

from .faults import KernelError

POISON = 0xFF
"""Memory that nothing has written. It is a NaN in every floating-point type."""

SLOT_BITS = 36
WINDOWS = {"shared": 1 << SLOT_BITS, "local": 2 << SLOT_BITS, "param": 3 << SLOT_BITS}
"""Where these spaces lie among generic addresses."""
FIRST_GLOBAL_ADDRESS = 1 << 60
"""Above any address of a real GPU."""
FIRST_SHARED_ADDRESS = 1024
"""The system keeps a block's first kibibyte."""

_VECTOR_BYTES = 16


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def check_alignment(addresses: np.ndarray, alignment: int) -> None:
    if np.bitwise_or.reduce(addresses, axis=None) & (alignment - 1):
        address = addresses[addresses % alignment != 0][0]
        raise KernelError(f"misaligned address {address:#x}: it must be a multiple of {alignment}")


class Region:
    """`size` bytes that start at the address `base`."""

    def __init__(self, name: str, base: int, size: int, copies: int = 1) -> None:
        self.name = name
        self.base = base
        self.size = size
        self.readable = size
        self.read_only = False
        self.bytes = np.full(copies * round_up(size, 2 * _VECTOR_BYTES), POISON, np.uint8)

    def items(self, width: int) -> np.ndarray:
        """The bytes, as opaque items of one access each."""
        return self.bytes.view(f"V{width}")

    def locate(self, addresses: np.ndarray, width: int, writing: bool) -> np.ndarray:
        """Check accesses of `width` bytes, and give their offsets."""
        check_alignment(addresses, width)
        offsets = addresses - self.base
        self.check(int(offsets.min()), int(offsets.max()) + width, writing)
        return offsets

    def check(self, start: int, stop: int, writing: bool) -> None:
        if writing and self.read_only:
            raise KernelError(f"a store into {self.name}, which is an input")
        if start < 0 or stop > (self.size if writing else self.readable):
            where = f"starts at byte {start}" if start < 0 else f"ends at byte {stop}"
            kind = "store" if writing else "load"
            raise KernelError(f"out of bounds: a {kind} {where} of {self.name} ({self.size} bytes)")


class Allocation(Region):
    """Global memory, which lives as long as this object.

    A load may run on to the end of the last 16-byte vector, as every allocator allows.
    """

    _slots = itertools.count(FIRST_GLOBAL_ADDRESS >> SLOT_BITS)
    _live: ClassVar[MutableMapping[int, Allocation]] = weakref.WeakValueDictionary()

    def __init__(self, name: str, size: int) -> None:
        slot = next(self._slots)
        super().__init__(name, (2 * slot + 1) << (SLOT_BITS - 1), size)
        self.readable = round_up(size, _VECTOR_BYTES)
        self._live[slot] = self

    @classmethod
    def holding(cls, name: str, content: bytes) -> Allocation:
        allocation = cls(name, len(content))
        allocation.bytes[: len(content)] = np.frombuffer(content, np.uint8)
        return allocation

    @classmethod
    def at(cls, address: int) -> Allocation:
        if (found := cls._live.get(address >> SLOT_BITS)) is None:
            raise KernelError(f"global address {address % 2**64:#x} is in no live allocation")
        return found


def by_slot(addresses: np.ndarray) -> Iterator[tuple[int, slice | np.ndarray]]:
    """The first address of each slot that is touched, and an index of the accesses to it."""
    slots = addresses >> SLOT_BITS
    if not np.count_nonzero(slots != slots[0]):
        yield int(addresses[0]), slice(None)
    else:
        for slot in np.unique(slots):
            yield int(addresses[slots == slot][0]), slots == slot
