"""Calls that differ only in their sizes share the code that binds those sizes.

The first level of an op's cache is keyed on a call's structure: its dtypes, ranks, flags and
alignment. It finds a `Family`. When a family meets new sizes, it takes those that have changed as
symbols, and traces the planning with them. That code is the second level.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

from .bounded import BoundedCache
from .meta import Meta
from .protocol import Layout
from .symbolic import generalize

_Result = TypeVar("_Result")

MAX_PLANNED = 1024
"""How many signatures, and how many families, an op keeps. A compiled variant stays loaded."""
MAX_REBOUND = 32
"""How many signatures an op keeps of those that a family has bound, which is quick to repeat."""
_MAX_BINDERS = 32
_PATIENCE = 16
"""After this many traces that serve no later call, the planning is taken to pin every size."""

Build = Callable[[Sequence[Layout | None], Sequence[int]], _Result]
"""A pure function of the tensors' layouts and of the integer attributes."""


class Family(Generic[_Result]):
    def __init__(self, sizes: Sequence[int]) -> None:
        self._first = sizes
        self._varying: frozenset[int] = frozenset()
        self._binders: tuple[Callable[[Sequence[int]], _Result | None], ...] = ()
        self._patience = _PATIENCE

    def bind(self, sizes: Sequence[int]) -> _Result | None:
        binders = self._binders
        for binder in binders:
            try:
                result = binder(sizes)
            except (ArithmeticError, struct.error):  # Planning in full then reports it.
                continue
            if result is not None:
                if binder is not binders[0]:
                    self._binders = (binder, *(other for other in binders if other is not binder))
                self._patience = _PATIENCE
                return result
        return None

    def build(
        self, build: Build[_Result], layouts: Sequence[Layout | None], integers: Sequence[int]
    ) -> _Result:
        """Build the result for sizes that `bind` did not serve, and learn to serve others."""
        result, sizes = build(layouts, integers), _split(layouts, integers)[1]
        self._varying |= {i for i, size in enumerate(sizes) if size != self._first[i]}
        if self._varying and self._patience > 0:
            self._patience -= 1
            binder = generalize(
                lambda traced: build(*_join(layouts, traced)), sizes, self._varying, result
            )
            if binder:
                self._binders = (binder, *self._binders)[:_MAX_BINDERS]
        return result


class Families(BoundedCache[Hashable, Family[_Result]]):
    def __init__(self) -> None:
        super().__init__(MAX_PLANNED)

    def find(
        self, flags: Hashable, layouts: Sequence[Layout | None], integers: Sequence[int]
    ) -> tuple[Family[_Result], list[int]]:
        """A call's family, and its sizes. `flags` is all else that the result depends on."""
        structure, sizes = _split(layouts, integers)
        key = flags, *structure
        return self.get(key) or self.keep(key, Family(sizes)), sizes


def metas_of(layouts: Sequence[Layout | None]) -> list[Meta | None]:
    return [None if layout is None else Meta(layout[0], layout[2]) for layout in layouts]


def _split(layouts: Sequence[Any], integers: Sequence[int]) -> tuple[list[Any], list[int]]:
    structure: list[Any] = []
    sizes = [*integers]
    for layout in layouts:
        if layout is None:
            structure.append(None)
        else:
            sizes += layout[0]
            sizes += layout[1]
            structure.append((len(layout[0]), layout[2:]))
    return structure, sizes


def _join(layouts: Sequence[Any], sizes: Sequence[int]) -> tuple[list[Any], Sequence[int]]:
    """The inverse of `_split`, with other sizes."""
    count = len(sizes) - sum(len(layout[0]) + len(layout[1]) for layout in layouts if layout)
    rest = iter(sizes[count:])
    return [
        layout and (*(tuple(islice(rest, len(part))) for part in layout[:2]), *layout[2:])
        for layout in layouts
    ], sizes[:count]
