"""Attention as a flat list of heads: one matrix of scores for each index of the leading axes.

Grouped heads are a broadcast like any other, once the head axis is split into (groups, members).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...runtime.rules import broadcast

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Heads:
    shape: Shape
    """The output's leading axes."""
    groups: int
    """How many key heads the last of those shares, or 0 if it is not grouped."""

    @classmethod
    def of(cls, query: Shape, key: Shape, value: Shape, enable_gqa: bool) -> Heads:
        q, k, v = query[:-2], key[:-2], value[:-2]
        if enable_gqa and q and k and v and 1 != k[-1] != q[-1]:
            return cls(broadcast(q, (*k[:-1], 1), (*v[:-1], 1)), k[-1])
        return cls(broadcast(q, k, v), 0)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> Shape:
        """The axes that `strides` steps along."""
        if not self.groups:
            return self.shape
        return (*self.shape[:-1], self.groups, self.shape[-1] // self.groups)

    def strides(self, shape: Sequence[int], strides: Sequence[int]) -> Shape:
        """How far a tensor with these leading axes moves along each of `sizes`. 0 broadcasts."""
        steps = [0] * (len(self.shape) - len(shape))
        steps += [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        if not self.groups:
            return tuple(steps)
        if shape and shape[-1] == self.groups:
            return (*steps, 0)
        return (*steps[:-1], steps[-1] * self.sizes[-1], steps[-1])
