"""The contract between generated code and the runtime. `include/opweld/abi.cuh` is its C++ side.

Every member of a parameter struct is a whole number of 8-byte words, so there is no padding.
"""

from __future__ import annotations

import hashlib
import json
import struct
from pathlib import Path
from typing import Literal, NamedTuple

ABI_VERSION = 4

MAX_ROW_AXES = 4
"""How many leading axes an input may have once the neighbours that can be merged are."""

TENSOR_MAP_BYTES = 128
MAX_PARAMETER_BYTES = 32764
LIST_ENTRY_BYTES = 16

INCLUDE = Path(__file__).with_name("include")

BACKEND, AUTO = "backend", "auto"
"""The attribute that chooses among an op's named kernels, and the value that leaves it open."""

Slot = Literal[
    "input", "output", "input_list", "output_list", "float", "int", "optional_float",
    "optional_int", "size", "rng", "frame",
]  # fmt: skip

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
    "frame": 48,
}
"""The size of a list depends on its capacity."""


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
    include: tuple[Path, ...]
    """The folders of the header, and of those that a kernel may include."""


def pack_size(value: int) -> bytes:
    """A size, with the multiplier and shift that divide any index below 2**63 by it."""
    if value < 2:
        return _SIZE.pack(value, 0, 0)
    bits = (value - 1).bit_length()
    return _SIZE.pack(value, -(-(1 << 63 + bits) // value), bits - 1)


def capacity_for(length: int) -> int:
    """The room that is compiled in for a list, so that many lengths share a variant."""
    return max(16, 1 << (length - 1).bit_length())


IMPORTED_DIGESTS: dict[Path, str] = {}
"""For each library's folder, the checksum of the YAML that its running code came from."""


def require_abi(version: int, file: str, digest: str = "") -> None:
    """Refuse generated code that this opweld cannot run, or whose declarations have changed."""
    library = Path(file).parent.parent
    if version != ABI_VERSION:
        why = f"came from an incompatible opweld (interface {version}; this one has {ABI_VERSION})"
    elif declarations_digest(library) not in (digest, None):
        why = "is out of date: its YAML has changed"
    else:
        IMPORTED_DIGESTS[library] = digest
        return
    raise ImportError(
        f'the code in {library / "generated"} {why}. Regenerate it: opweld gen "{library}"'
    )


def declarations_digest(library: Path) -> str | None:
    """A checksum of a library's YAML, whatever its encoding and line ends.

    It is None if the library was installed without its YAML, which then cannot be edited.
    """
    paths = [library / "ops.yaml", library / "backward.yaml"]
    if not paths[0].is_file():
        return None
    contents = (path.read_bytes() for path in paths if path.is_file())
    texts = (data.decode(json.detect_encoding(data), "replace") for data in contents)
    lines = [line for text in texts for line in text.rstrip("\0\x1a\r\n").splitlines()]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]
