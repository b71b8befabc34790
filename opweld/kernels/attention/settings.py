"""What an op asks of attention, beyond its tensors. The plans and the reference both read it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

MAX_LENGTH = 2**29
"""Kernels count queries and keys, and add them to a diagonal, in 32 bits."""


class Band(NamedTuple):
    """Query i may see the keys from i - left to i + right. None is no bound."""

    left: int | None = None
    right: int | None = None
    bottom_right: bool = False
    """The last query lies over the last key, and not the first over the first."""

    def diagonals(self, queries: int, keys: int) -> tuple[int, int]:
        """The least and the greatest j - i."""
        corner = keys - queries if self.bottom_right else 0
        lower = -queries if self.left is None else corner - min(self.left, MAX_LENGTH)
        return lower, keys if self.right is None else corner + min(self.right, MAX_LENGTH)


class Formulas(NamedTuple):
    """What `opweld gen` found in an `attention` entry. `scoring.cuh` says what the flags mean."""

    header: Path
    scoring: str
    """The class in that header."""
    out: str
    """The output's name."""
    members: tuple[str, str]
    """What it and its gradient are called in C++."""
    dropout_rate: str = "0"
    """In C++, from the parameters `p`."""
    indexed: Mapping[str, tuple[bool, ...]] = {}
    """Each further input, and which of its axes may broadcast."""
    scores: bool = False
    has_slope: bool = False
    mask_reads: str | None = None
    """Which of `b` and `h` the mask reads, or None if there is no mask."""
    surveys: bool = False
    """The mask reads tensors that vary within a tile, so its bounds may say too little."""


class Settings(NamedTuple):
    scale: float | None = None
    grouped: bool = True
    band: Band = Band()
    softcap: float | None = None
    deterministic: bool = False

    def scale_for(self, width: int) -> float:
        return 1 / math.sqrt(max(width, 1)) if self.scale is None else float(self.scale)
