"""Dropout for the references. It draws the mask that `opweld/dropout.cuh` draws."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ..runtime.random import RandomState
from . import philox
from .arrays import Floats

_LEVELS = 1 << 16
_ELEMENTS_PER_DRAW = 8
_STREAM_SHIFT = 48
_DRAWS_AT_ONCE = 1 << 14  # Keeps Philox's temporaries in the cache.


def keep_mask(
    rng: RandomState, rate: float, shape: tuple[int, ...], first_draw: int = 0
) -> NDArray[np.bool_]:
    """Element e, counted in C order, is kept if its 16 bits of draw e // 8 are below a bound."""
    bound = min(round((1 - rate) * _LEVELS), _LEVELS - 1)
    size = math.prod(shape)
    keep = np.empty((-(-size // _ELEMENTS_PER_DRAW), _ELEMENTS_PER_DRAW), np.bool_)
    for start in range(0, len(keep), _DRAWS_AT_ONCE):
        block = keep[start : start + _DRAWS_AT_ONCE]
        words = philox.draws(rng, first_draw + start + np.arange(len(block)))
        block[:] = words.astype("<u4", copy=False).view("<u2") < bound
    return keep.reshape(-1)[:size].reshape(shape)


def dropout(
    values: Floats,
    rng: RandomState | None,
    rate: float,
    mode: str = "upscale_in_train",
    stream: int = 0,
) -> Floats:
    """`rng` is None when nothing is dropped. Dropout is linear, so this is its gradient too.

    Each dropout within one op takes its own `stream`.
    """
    upscale = mode == "upscale_in_train"
    if rng is None or rate == 0:
        return values if upscale else values * (1 - rate)
    scale = 1 / (1 - rate) if upscale and rate < 1 else 1
    return np.where(keep_mask(rng, rate, values.shape, stream << _STREAM_SHIFT), values * scale, 0)
