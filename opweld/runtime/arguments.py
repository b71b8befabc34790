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


Arguments: TypeAlias = Mapping[str, "int | float | Divisor | Axes | Arguments | list[Arguments]"]
"""An int is an `opweld::Index`, a float a `double`, a mapping a nested struct, and a list an array
of like structs.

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
        if isinstance(value, Mapping | list):
            members, count = (
                (value[0], f"[{len(value)}]") if isinstance(value, list) else (value, "")
            )
            yield "  struct {"
            yield from (f"  {line}" for line in declare(members))
            yield f"  }} {name}{count};"
        elif value.__class__ in _CPP_TYPES:
            yield f"  {_CPP_TYPES[value.__class__]} {name};"
        else:
            raise TypeError(f"a plan cannot pass `{name}` = {value!r} to a kernel")
