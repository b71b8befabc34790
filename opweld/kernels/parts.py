"""Plan for rows of several widths. `opweld/parts.cuh` reads and stores them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..runtime.plan import VECTOR_BYTES, Call, Operand, View
from ..runtime.rules import cdiv
from . import views

_LONGEST_RUN_BYTES = 64
_MOST_LOADED = 24
"""Past this, a few spilled registers cost less than a streamed row would."""


class Read(NamedTuple):
    """An input, and the `Window` that the kernel loads it through."""

    name: str
    offset: int = 0
    step: int = 1
    shift: int = 0
    repeat: int = 1

    def run(self, vector: int) -> int:
        """How many neighbouring elements one chunk's columns lie among."""
        return self.step * max(1, vector // self.repeat)

    def fits(self, width: int, vector: int) -> bool:
        """Whether each chunk reads one whole run, inside the row or outside it."""
        run = self.run(vector)
        return self.shift % vector == 0 and self.offset % run < self.step and width % run == 0


class Write(NamedTuple):
    """An output, or the `part` of it that the kernel stores."""

    name: str
    offset: int = 0
    width: int | None = None


class Parts(NamedTuple):
    reads: Sequence[Read] = ()
    writes: Sequence[Write] = ()
    reduced: Sequence[int] = ()
    """The widths that the kernel reduces over."""
    cuts: Sequence[int] = ()
    """Other columns that must lie between two chunks."""

    def width(self, call: Call) -> int:
        """The columns that a row's threads cover: those of the widest part or reduction."""
        widths = [
            width_of(call.outputs[name]) if width is None else width
            for name, _, width in self.writes
            if name in call.outputs
        ]
        return max([0, *self.reduced, *widths])

    def vector(self, call: Call, longest: int) -> int:
        """The most columns that a chunk can have."""
        vector = dividing(longest, self.width(call), *self.cuts, *self._ends(call))
        while vector > 1 and not all(
            read.fits(width, vector) for read, width in self._reads(call) if width != 1
        ):
            vector //= 2
        return vector

    def loaded(self, call: Call, vector: int) -> int:
        """How many vectors a thread loads for each chunk. The compiler merges equal loads."""
        runs: list[tuple[str, int, int]] = []
        for read, width in self._reads(call):
            start = (read.offset // read.step + read.shift // read.repeat) * read.step
            if start < width and (run := (read.name, read.run(vector), start)) not in runs:
                runs.append(run)
        sizes = (max(4, length * call.inputs[name].dtype.itemsize) for name, length, _ in runs)
        return min(cdiv(sum(sizes), VECTOR_BYTES), _MOST_LOADED)

    def view(
        self, name: str, operand: Operand, leading: Sequence[int], vector: int, broadcast: bool
    ) -> View | None:
        width = width_of(operand)
        reads = [read for read in self.reads if read.name == name]
        run = max((read.run(vector) for read in reads), default=1)
        if not (view := views.row_view(operand, (*leading, width), -1, run, False, broadcast)):
            return None
        if width == 1:  # It may stand for every column.
            return view._replace(access="strided", column_stride=0)
        is_whole = view.access == "aligned" and all(read.fits(width, vector) for read in reads)
        is_short = run * operand.dtype.itemsize <= _LONGEST_RUN_BYTES
        return view if is_whole and is_short else view._replace(access="strided")

    def _reads(self, call: Call) -> Iterator[tuple[Read, int]]:
        for read in self.reads:
            if operand := call.inputs.get(read.name):
                yield read, width_of(operand)

    def _ends(self, call: Call) -> Iterator[int]:
        for name, offset, width in self.writes:
            if output := call.outputs.get(name):
                yield from (width_of(output), offset, width or 0)


def width_of(operand: Operand) -> int:
    return operand.shape[-1] if operand.shape else 1


def dividing(longest: int, *sizes: int) -> int:
    """The greatest power of two, up to `longest`, that divides all the sizes."""
    while any(size % longest for size in sizes):
        longest //= 2
    return longest
