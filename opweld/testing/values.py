"""The ranges of numbers that an input's `values` allow in one call."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..codegen.frontend.values import limits
from ..codegen.ir.ops import Tensor
from .shapes import Shapes

Range = tuple[float, float]
"""The least and the greatest value."""

_REACH = 3
"""How far values go past the last limit."""
_MARGIN = 0.02
"""The share of a range that is left out at each end, so that rounding stays inside it."""


def allowed_ranges(tensor: Tensor, dtype: np.dtype[Any], shapes: Shapes) -> list[Range]:
    """Each limit that is allowed, and each stretch between limits that is."""
    assert tensor.values is not None
    found = (shapes.value(limit) for limit in limits(tensor.values, tensor.name))
    points = sorted({point for point in found if point is not None and math.isfinite(point)})
    pieces = _whole(points, np.iinfo(dtype)) if dtype.kind in "iu" else _real(points)
    rule = tensor.values.tree
    allowed = [piece for piece in pieces if shapes.value_with(rule, tensor.name, piece[0])]
    if dtype.kind in "iu":
        return allowed
    # A function is apt to have a kink at a limit, so floats lie there only if they must.
    return [(low, high) for low, high in allowed if low < high] or allowed


def _stretches(points: list[float]) -> Iterator[Range]:
    yield from pairwise([min(points, default=0) - _REACH, *points, max(points, default=0) + _REACH])


def _whole(points: list[float], dtype: np.iinfo[Any]) -> Iterator[Range]:
    pieces = [(int(point), int(point)) for point in points if point == int(point)]
    for low, high in _stretches(points):
        # The last value inside a range is where a kernel is most apt to go wrong.
        first, last = math.floor(low) + 1, math.ceil(high) - 1
        pieces += [(first, last - 1), (max(first, last), last)]
    for low, high in sorted(pieces):
        if max(low, dtype.min) <= min(high, dtype.max):
            yield int(max(low, dtype.min)), int(min(high, dtype.max))


def _real(points: list[float]) -> Iterator[Range]:
    yield from ((float(point), float(point)) for point in points)
    for low, high in _stretches(points):
        yield low + _MARGIN * (high - low), high - _MARGIN * (high - low)
