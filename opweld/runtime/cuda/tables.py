"""Launch a formula's kernel once for many positions of its lists. `opweld/table.cuh` is its twin.

Positions that run the same code form a batch. Its kernel takes the parameters of the first, and a
table of the 8-byte words in which the others differ from those. So nothing is uploaded, and a CUDA
graph records all of it.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..abi import MAX_PARAMETER_BYTES, capacity_for
from ..plan import Table
from ..planner import SCRATCH_ALIGNMENT, Planned
from ..random import increment
from ..rules import cdiv
from .parameters import Packing, packing_of
from .variant import unit_of

_WORD = struct.Struct("<Q")
_MAX_BLOCKS = 2**31 - 1

Word = tuple[str, int]
"""The name of a value that each call gives, or none, and a constant that is added to it."""
SEED, OFFSET, POINTER, SCRATCH = "<seed>", "<offset>", "<pointer>", "<scratch>"


class Batch(NamedTuple):
    planned: Planned
    """That of its first position, with the table and the blocks of them all."""
    words: list[Word]
    """All its kernel's parameters."""
    sizes: tuple[int, ...]
    """How their bytes are divided."""


class _Position(NamedTuple):
    planned: Planned
    words: list[Word]
    sizes: tuple[int, ...]


def launched(planned: Planned) -> list[Planned]:
    """The plans whose variants a call launches."""
    return [batch.planned for batch in batches(planned)] if planned.positions else [planned]


def batches(planned: Planned) -> Iterator[Batch]:
    groups: dict[Hashable, list[_Position]] = {}
    shared: dict[int, tuple[Hashable, Packing]] = {}
    scratch = 0
    for i, one in enumerate(planned.positions):
        if not one.plan.launches:
            continue
        if id(one) not in shared:  # Positions with the same layouts have one plan.
            launches = tuple(launch._replace(blocks=0) for launch in one.plan.launches)
            shared[id(one)] = (unit_of(one), launches), packing_of(one)
        code, packing = shared[id(one)]
        words = _words(packing.fixed, [*_changing(planned, one, i, scratch)])
        groups.setdefault(code, []).append(_Position(one, words, packing.sizes))
        scratch += cdiv(one.plan.scratch_bytes, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    for group in groups.values():
        yield from _split(group)


def _changing(whole: Planned, one: Planned, position: int, scratch: int) -> Iterator[Word]:
    """The words that a call fills in, in the order of a `Packing`."""
    lists, call = whole.op.unrolled, one.call
    assert lists is not None
    inputs = {output: name for name, output in one.aliases.items()}
    for name in (*call.inputs, *call.outputs):
        yield lists.at(inputs.get(name, name), position), 0
    yield from ((name, 0) for name in whole.op.attributes if name not in call.attributes)
    if call.random:
        yield from ((SEED, increment(position, None) % 2**64), (OFFSET, 0), (POINTER, 0))
    if one.plan.scratch_bytes:
        yield SCRATCH, scratch


def _words(fixed: Sequence[bytes], changing: Sequence[Word]) -> list[Word]:
    words: list[Word] = []
    for i, run in enumerate(fixed):
        words += [("", value) for (value,) in _WORD.iter_unpack(run)]
        words += changing[i : i + 1]
    return words


def _split(group: list[_Position]) -> Iterator[Batch]:
    """As few batches as the limits on parameters and on blocks allow."""
    by_values: dict[tuple[Word, ...], list[int]] = {}
    for i, values in enumerate(zip(*(position.words for position in group), strict=True)):
        if len({*values}) > 1 or "[" in values[0][0]:
            by_values.setdefault(values, []).append(i)
    columns, first = tuple(map(tuple, by_values.values())), group[0]
    row_bytes = 8 * len(columns) + 4 * len(first.planned.plan.launches)
    most = (MAX_PARAMETER_BYTES - sum(first.sizes)) // row_bytes // 2 * 2
    table, start, blocks = Table(min(capacity_for(len(group)), most), columns), 0, 0
    for i, position in enumerate(group):
        own = max(launch.blocks for launch in position.planned.plan.launches)
        if i - start == table.capacity or blocks + own > _MAX_BLOCKS:
            yield _batch(group[start:i], table)
            start, blocks = i, 0
        blocks += own
    yield _batch(group[start:], table)


def _batch(positions: list[_Position], table: Table) -> Batch:
    (first, shared, sizes), unused = positions[0], table.capacity - len(positions)
    words, launches = [*shared], []
    for i, launch in enumerate(first.plan.launches):
        ends = [*accumulate(position.planned.plan.launches[i].blocks for position in positions)]
        packed = struct.pack(f"<{table.capacity}I", *ends, *[2**32 - 1] * unused)
        words += _words([packed], [])
        launches.append(launch._replace(blocks=ends[-1]))
    words += [position.words[column[0]] for position in positions for column in table.columns]
    words += [("", 0)] * (unused * len(table.columns))
    plan = replace(first.plan, launches=tuple(launches), table=table)
    return Batch(first._replace(plan=plan), words, (*sizes, 8 * (len(words) - len(shared))))


class Packer:
    """Gives a batch's parameters, from the values of a call in the order of `names`."""

    def __init__(self, words: Sequence[Word], names: Sequence[str]) -> None:
        places = {name: i for i, name in enumerate(names)}
        self._constants = np.array([constant for _, constant in words], np.uint64)
        self._open = np.array([i for i, (name, _) in enumerate(words) if name], np.intp)
        self._sources = np.array([places[name] for name, _ in words if name], np.intp)

    def __call__(self, values: NDArray[np.uint64]) -> bytes:
        words = self._constants.copy()
        words[self._open] += values[self._sources]
        return words.tobytes()
