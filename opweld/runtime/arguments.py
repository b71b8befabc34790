"""Values that a plan works out for its kernels, and the C++ struct that holds them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Divisor:
    """An `opweld::Size`, which divides by a multiplication."""

    value: int


@dataclass(frozen=True)
class Axes:
    """An `opweld::RowLayout`, whose `row_offset` maps a flat index through strided axes."""

    axes: tuple[tuple[int, int], ...]
    """(size, stride) of up to `MAX_ROW_AXES` axes, outermost first."""


Arguments: TypeAlias = Mapping[str, "int | float | Divisor | Axes | Arguments"]
"""An int is an `opweld::Index`, a float a `double`, and a mapping a nested struct.

The names and kinds are compiled in. The values are not.
"""

_CPP_TYPES = {
    int: "opweld::Index",
    float: "double",
    Divisor: "opweld::Size",
    Axes: "opweld::RowLayout",
}


def declare(arguments: Arguments) -> Iterator[str]:
    """The lines of the struct's body."""
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            yield "  struct {"
            yield from (f"  {line}" for line in declare(value))
            yield f"  }} {name};"
        elif value.__class__ in _CPP_TYPES:
            yield f"  {_CPP_TYPES[value.__class__]} {name};"
        else:
            raise TypeError(f"a plan cannot pass `{name}` = {value!r} to a kernel")
