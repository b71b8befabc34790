"""Philox4x32 (Salmon, Moraes, Dror and Shaw, SC 2011). `opweld/philox.cuh` is its twin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..runtime.random import RandomState

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def philox4x32(
    counter: Sequence[ArrayLike], key: Sequence[int], rounds: int = _ROUNDS
) -> NDArray[np.uint32]:
    """Four words, along a new last axis, for each counter of four words."""
    words: list[Any] = [np.asarray(word, np.uint64) for word in counter]
    c0, c1, c2, c3 = words
    for i in range(rounds):
        k0, k1 = ((word + i * step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True))
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (
            (second >> 32) ^ c1 ^ k0,
            second & _WORD,
            (first >> 32) ^ c3 ^ k1,
            first & _WORD,
        )
    return np.stack([c0, c1, c2, c3], axis=-1).astype(np.uint32)


def draws(state: RandomState, indices: ArrayLike, rounds: int = _ROUNDS) -> NDArray[np.uint32]:
    """The seed is the key. The offset is the counter's low half, and the draw's index its high."""
    index = np.asarray(indices, np.uint64)
    counter = (state.offset & _WORD, state.offset >> 32, index & _WORD, index >> 32)
    return philox4x32(counter, (state.seed & _WORD, state.seed >> 32), rounds)
