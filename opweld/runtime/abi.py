"""The contract between generated code and the runtime. `include/opweld/abi.cuh` is its C++ side.

Every member of a parameter struct is a whole number of 8-byte words, so there is no padding.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

ABI_VERSION = 1

MAX_ROW_AXES = 4
"""How many leading axes an input may have once the neighbours that can be merged are."""

BACKEND, AUTO = "backend", "auto"
"""The attribute that chooses among an op's named kernels, and the value that leaves it open."""

Slot = Literal[
    "input", "output", "float", "int", "optional_float", "optional_int", "size", "rng", "frame"
]

_SIZE = struct.Struct("<qQq")
SLOT_BYTES: dict[Slot, int] = {
    "input": 40 + (MAX_ROW_AXES - 1) * (_SIZE.size + 8),
    "output": 8,
    "float": 8,
    "int": 8,
    "optional_float": 16,
    "optional_int": 16,
    "size": _SIZE.size,
    "rng": 24,
    "frame": 40,
}


class Member(NamedTuple):
    name: str
    cpp_name: str
    slot: Slot


class Constant(NamedTuple):
    """A flag or enum that is compiled in, as its position among `choices`, or -1 for null."""

    name: str
    cpp_name: str
    choices: tuple[object, ...]


class Struct(NamedTuple):
    name: str
    header: str
    members: tuple[Member, ...]
    constants: tuple[Constant, ...]


def pack_size(value: int) -> bytes:
    """A size, with the multiplier and shift that divide any index below 2**63 by it."""
    if value < 2:
        return _SIZE.pack(value, 0, 0)
    bits = (value - 1).bit_length()
    return _SIZE.pack(value, -(-(1 << 63 + bits) // value), bits - 1)


def pack_row_layout(
    axes: Sequence[tuple[int, int]], reach: int = 0, column_stride: int = 0
) -> bytes:
    """An `opweld::RowLayout`, from the (size, stride) of each axis, outermost first."""
    (_, outer_stride), *inner = axes or [(1, 0)]
    packed = [pack_size(size) + struct.pack("<q", stride) for size, stride in reversed(inner)]
    assert len(packed) < MAX_ROW_AXES
    head = struct.pack("<4q", reach, column_stride, outer_stride, len(packed))
    return (head + b"".join(packed)).ljust(SLOT_BYTES["input"] - 8, b"\0")


def require_abi(version: int, file: str) -> None:
    if version != ABI_VERSION:
        library = Path(file).parent.parent
        raise ImportError(
            f"the code in {library / 'generated'} came from an incompatible opweld (interface "
            f'{version}; this one has {ABI_VERSION}). Regenerate it: opweld gen "{library}"'
        )
