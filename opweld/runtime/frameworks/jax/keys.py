"""A JAX key as random state: four 32-bit words, which are the seed and the offset in memory."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ...random import RandomState

_STATE_WORDS = 4
_RAW_SHAPES = ((2,), (_STATE_WORDS,))


def check(op: str, generator: object) -> None:
    if isinstance(generator, RandomState):
        return
    if generator is None:
        raise TypeError(
            f"{op}: this call draws random numbers, so `generator` must be a JAX key, "
            "such as `jax.random.key(0)`"
        )
    if not isinstance(generator, jax.Array):
        kind = type(generator)
        raise TypeError(
            f"{op}: with JAX arrays, `generator` must be a JAX key or an opweld.RandomState, "
            f"got {kind.__module__}.{kind.__name__}"
        )
    typed = _is_typed(generator)
    if not typed and generator.dtype != np.uint32:
        raise TypeError(f"{op}: `generator` must be a JAX key, got an array of {generator.dtype}")
    if generator.shape not in (((),) if typed else _RAW_SHAPES):
        raise ValueError(
            f"{op}: `generator` must be a single key, got {jax.typeof(generator)}. "
            "To give each example its own, use `jax.vmap`"
        )


def words_of(generator: Any) -> Any:
    """The four words of a key. They are a raw key themselves, whose words are the same again."""
    if isinstance(generator, RandomState):
        return np.array([generator.seed, generator.offset], "<u8").view("<u4")
    return _words(generator)


def state_of(words: NDArray[Any]) -> RandomState:
    return RandomState(*np.ascontiguousarray(words, "<u4").view("<u8").tolist())


@partial(jax.jit, static_argnums=1)
def multiply_add(state: Any, multiplier: int, step: Any) -> Any:
    """Each of the seed and the offset times `multiplier`, plus `step`, modulo 2**64.

    `step` is its low and its high half. JAX has no 64-bit integers unless the user enables them.
    """
    low, high = state[0::2], state[1::2]
    by_high, by_low = map(np.uint32, divmod(multiplier, 2**32))
    new_low = low * by_low + step[0]
    carry = (new_low < step[0]).astype(np.uint32)
    new_high = _high_half(low, by_low) + low * by_high + high * by_low + step[1] + carry
    return jnp.stack([new_low, new_high], 1).ravel()


def _high_half(a: Any, b: Any) -> Any:
    """Of the product of two 32-bit numbers."""
    (a_high, a_low), (b_high, b_low) = ((factor >> 16, factor & 0xFFFF) for factor in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


@jax.jit
def _words(key: Any) -> Any:
    data = jax.random.key_data(key) if _is_typed(key) else key
    if data.shape == (2,):  # The high word comes first, so `key(seed)` is `RandomState(seed)`.
        return jnp.pad(data[::-1], (0, _STATE_WORDS - 2))
    if data.shape == (_STATE_WORDS,):
        return data
    return jax.random.bits(key, (_STATE_WORDS,), np.uint32)


def _is_typed(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
