"""A traced body. It is all tuples, so that a family's code can build it for other sizes."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

Kind = Literal[
    "op",
    "fan_out",
    "cast",
    "copy",
    "reshape",
    "permute",
    "split",
    "concatenate",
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
    parameters: tuple[Any, ...]
    """An op and its attributes, or a primitive's other arguments."""
    dead: tuple[int, ...] = ()
    """The slots that no later step reads."""


class Graph(NamedTuple):
    """After `ABSENT`, its first slots are the inputs, the groups, and the call's random state."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    """The slot of each declared output."""
    initial: tuple[Any, ...]
    """What the other slots start as: None, or a constant that the body gave."""
    sources: tuple[int, ...]
    """For each slot, a bit for each input that its gradient reaches."""
    exposed: frozenset[int]
    """The slots that share memory with an input or a result."""
    has_ops: bool


def as_bits(mask: tuple[bool, ...]) -> int:
    return sum(1 << i for i, each in enumerate(mask) if each)
