"""Attention's dropout mask. `dropout.cuh` beside this draws the same one, and says why it is so."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.random import RandomState
from ...runtime.rules import cdiv
from .. import philox

BLOCK = 16
ROUNDS = 7

_LANES = 32
_LEVELS = 1 << 16
_MINUS_INFINITY = 0xFC00
_NEGATIVES = 0x7C00
"""How many float16 bit patterns are below zero."""
_DRAWS_AT_ONCE = 1 << 14  # Keeps Philox's temporaries in the cache.


def threshold(rate: float) -> tuple[np.float16, bool]:
    """A bound on random float16 bit patterns, and whether those below it are the ones dropped."""
    kept = min(round((1 - rate) * _LEVELS), _LEVELS - 1)
    below = min(kept, _LEVELS - kept)
    bits = _MINUS_INFINITY - below if below <= _NEGATIVES else below - _NEGATIVES - 1
    return np.uint16(bits).view(np.float16), below != kept


def keep_mask(
    rng: RandomState, rate: float, heads: range, rows: range, queries: int, keys: int
) -> NDArray[np.bool_]:
    """What is kept of some rows of some heads, each of `queries` rows, in the first `keys` keys."""
    first, stop = rows.start // BLOCK, cdiv(rows.stop, BLOCK)
    bands = np.add.outer(np.array(heads) * cdiv(queries, BLOCK), np.arange(first, stop)).ravel()
    across = np.arange(cdiv(keys, BLOCK) * _LANES)
    bound, drops = threshold(rate)
    keep = np.empty((len(bands), len(across), 8), np.bool_)
    step = max(1, _DRAWS_AT_ONCE // max(len(across), 1))
    for start in range(0, len(bands), step):
        draws = (bands[start : start + step, None] << 32) + across
        words: Any = philox.draws(rng, draws, ROUNDS).astype("<u4", copy=False)
        with np.errstate(invalid="ignore"):
            keep[start : start + step] = (words.view("<f2") < bound) != drops
    # From (band, block, row, pair, right half, lower half, in pair) to rows and columns.
    blocks = keep.reshape(len(bands), len(across) // _LANES, 8, 4, 2, 2, 2)
    matrices = blocks.transpose(0, 5, 2, 1, 4, 3, 6).reshape(
        len(heads), (stop - first) * BLOCK, cdiv(keys, BLOCK) * BLOCK
    )
    return matrices[:, rows.start - first * BLOCK :][:, : len(rows), :keys]
