"""A traced body. It is all tuples, so that a family's code can build it for other sizes."""

from __future__ import annotations

from functools import cache
from typing import Literal, NamedTuple

from ..spec import Mask, OpSpec

Kind = Literal[
    "op",
    "constant",
    "fan_out",
    "cast",
    "copy",
    "reshape",
    "permute",
    "split",
    "concatenate",
    "arange",
    "take",
    "linear_loss",
    "all_reduce",
    "all_reduce_gradient",
    "refuse_gradient",
    "fold",
]

ABSENT = 0
"""The slot that always holds None."""


class Step(NamedTuple):
    """An inner op or a primitive. Its values are named by their slots."""

    kind: Kind
    inputs: tuple[int, ...]
    """An op's tensors and then its generator, or a primitive's arrays, groups and random state."""
    outputs: tuple[int, ...]
    op: OpSpec | None = None
    dead: tuple[int, ...] = ()
    """The slots that no later step reads."""


class Topology(NamedTuple):
    """All of a graph but its steps' parameters, which hold its sizes and attributes."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    """The slot of each declared output."""
    arguments: range
    """The slots of the inputs, the groups, and the call's random state."""
    sources: tuple[int, ...]
    """For each slot, a bit for each input that its gradient reaches."""
    exposed: frozenset[int]
    """The slots that share memory with an input or a result."""

    def needed(self, needs: int) -> list[bool]:
        """Whether each slot needs a gradient, given a bit for each input that does."""
        return [source & needs != 0 for source in self.sources]


@cache
def as_bits(mask: Mask) -> int:
    return sum(1 << i for i, flag in enumerate(mask) if flag)
