"""Plan the gradients of inputs that broadcast. `opweld/broadcast_sums.cuh` explains the terms."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..runtime.abi import MAX_ROW_AXES
from ..runtime.arguments import Arguments, Axes, Divisor
from ..runtime.plan import VECTOR_BYTES, Call, Launch, contiguous_strides
from ..runtime.rules import cdiv
from ..runtime.symbolic import lift
from .parts import Write, width_of
from .views import merge_axes

_FINISH_THREADS = 256  # As in `BroadcastSums`.
_FINISH_BLOCKS = 8  # For each multiprocessor.
_FEWEST_ROWS = 8
"""In a part. It keeps the partial sums far smaller than the rows."""
_ROWS_FOR_A_PARTIAL_SUM = 3
"""Writing and reading one takes about as long as this many rows."""
_MOST_WAVES = 4


class _Round(NamedTuple):
    kept: Axes
    summed: Axes

    @property
    def segments(self) -> int:
        return math.prod(size for size, _ in self.kept.axes)

    @property
    def members(self) -> int:
        return math.prod(size for size, _ in self.summed.axes)


class _Sum(NamedTuple):
    round: int = -1
    has_columns: bool = False
    width: int = 0


class Schedule(NamedTuple):
    arguments: Arguments
    scratch: int
    """Where its scratch ends, in elements."""
    launches: tuple[Launch, ...] = ()


class BroadcastSums:
    def __init__(
        self, call: Call, writes: Sequence[Write], leading: Sequence[int], per_row: Collection[str]
    ) -> None:
        self._call = call
        self._sums: list[_Sum] = []
        patterns: list[tuple[bool, ...]] = []
        for name, _, width in writes:
            output, has_columns = call.outputs.get(name), name not in per_row
            own = output.shape[: -1 if has_columns else None] if output else leading
            own = (*[1] * (len(leading) - len(own)), *own)
            if output and any(shared := tuple(a != b for a, b in zip(own, leading, strict=True))):
                patterns += [] if shared in patterns else [shared]
                width = 1 if not has_columns else width_of(output) if width is None else width
                self._sums.append(_Sum(patterns.index(shared), has_columns, width))
            else:
                self._sums.append(_Sum())
        self.rounds = [_round(call.op, leading, shared) for shared in patterns]

    @property
    def most_at_once(self) -> int:
        """How many sums with columns one round has."""
        return max(self._places(), default=-1) + 1

    def declaration(self, column_sums: int) -> str:
        places = (place + column_sums if place >= 0 else -1 for place in self._places())
        table = ", ".join(f"{{{s.round}, {p}}}" for s, p in zip(self._sums, places, strict=True))
        return (
            f"struct Rounds {{ static constexpr int kCount = {len(self.rounds)}; "
            "static constexpr opweld::Summed of(int output) { "
            f"constexpr opweld::Summed kAll[] = {{{table}}}; return kAll[output]; }} }};"
        )

    def schedule(self, groups: int, slots: int, scratch: int) -> Schedule:
        """`slots` is the scratch that each sum needs if it is not in shared memory."""
        if not self.rounds:
            return Schedule({"rounds": 0}, scratch)
        parts = [lift(_parts, shared.segments, shared.members, groups) for shared in self.rounds]
        threads = self._call.device.multiprocessors * _FINISH_BLOCKS * _FINISH_THREADS
        sums: list[Arguments] = []
        blocks = 0
        for round, has_columns, width in self._sums:
            own = _aligned(scratch)
            partials = scratch = _aligned(own + slots * has_columns)
            ways = 1
            if round >= 0 and parts[round] > 1:
                elements = self.rounds[round].segments * width
                ways = lift(_ways, elements, parts[round], threads)
                blocks = max(blocks, cdiv(min(elements * ways, threads), _FINISH_THREADS))
                scratch += elements * parts[round]
            sums.append({"slots": own, "partials": partials, "ways": ways})
        rounds: list[Arguments] = [
            {
                "segments": shared.segments,
                "members": shared.members,
                "parts": Divisor(count),
                "kept": shared.kept,
                "summed": shared.summed,
            }
            for shared, count in zip(self.rounds, parts, strict=True)
        ]
        launches = (Launch("finish_broadcast", blocks, _FINISH_THREADS),) if blocks else ()
        return Schedule({"rounds": rounds, "sums": sums}, scratch, launches)

    def _places(self) -> list[int]:
        """Rounds come one after another, so they share their slots."""
        return [
            sum(other[:2] == shared[:2] for other in self._sums[:i]) if shared.has_columns else -1
            for i, shared in enumerate(self._sums)
        ]


def _round(op: str, leading: Sequence[int], shared: Sequence[bool]) -> _Round:
    strides = contiguous_strides(tuple(leading))
    kept, summed = (
        merge_axes([n if s == side else 1 for n, s in zip(leading, shared, strict=True)], strides)
        for side in (False, True)
    )
    if max(len(kept), len(summed)) > MAX_ROW_AXES:
        raise ValueError(
            f"{op}: the axes that an input broadcasts along alternate with its own, past the "
            f"limit of {MAX_ROW_AXES} runs of each; broadcast it along some of them first"
        )
    return _Round(Axes(kept), Axes(summed))


def _parts(segments: int, members: int, groups: int) -> int:
    """How many parts a segment is dealt into, so that the last group ends soonest."""

    def duration(parts: int) -> int:
        rows = cdiv(members, parts) + _ROWS_FOR_A_PARTIAL_SUM * (parts > 1)
        return cdiv(segments * parts, groups) * rows

    most = members // _FEWEST_ROWS
    filling = (waves * groups // segments for waves in range(_MOST_WAVES + 1))
    return min((max(1, min(parts, most)) for parts in filling), key=duration)


def _ways(elements: int, parts: int, threads: int) -> int:
    most = min(_FINISH_THREADS, parts // 4, threads // max(1, elements))
    return 1 << max(0, most.bit_length() - 1)


def _aligned(elements: int) -> int:
    return cdiv(elements, VECTOR_BYTES) * VECTOR_BYTES
