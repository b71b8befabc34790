"""A JAX key as random state: four 32-bit words, which are the seed and the offset in memory."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ..random import RandomState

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
    """They are a raw key too, whose words they are."""
    if isinstance(generator, RandomState):
        return np.array([generator.seed, generator.offset], "<u8").view("<u4")
    return _words(generator)


def state_of(words: NDArray[Any]) -> RandomState:
    return RandomState(*np.ascontiguousarray(words, "<u4").view("<u8").tolist())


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
