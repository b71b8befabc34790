"""Random state. It is data: a seed and an offset decide every draw, on every backend."""

from __future__ import annotations

import numbers
import os
import secrets
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeAlias

_WORD = 2**64
MULTIPLIER = 0x5851F42D4C957F2D
"""It is odd, so `word * MULTIPLIER + increment` maps distinct states to distinct states."""

GeneratorLike: TypeAlias = Any
"""A `Generator`, a `RandomState`, a `torch.Generator` for torch tensors, or a key for JAX."""


@dataclass(frozen=True, slots=True)
class RandomState:
    """The randomness of one call. Passed as `generator`, it gives the same mask every time."""

    seed: int
    offset: int = 0
    pointer: ClassVar[int] = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", _word("seed", self.seed))
        object.__setattr__(self, "offset", _word("offset", self.offset))


@dataclass(frozen=True, slots=True)
class DeviceState:
    """A seed and an offset that kernels read from device memory, as a CUDA graph needs."""

    pointer: int
    owner: Any
    """Keeps the memory alive."""
    seed: ClassVar[int] = 0
    offset: ClassVar[int] = 0


_set_seed, _set_offset = (vars(RandomState)[name].__set__ for name in ("seed", "offset"))


def trusted_state(seed: int, offset: int) -> RandomState:
    """A state from two unsigned words, with no checks: every call that draws makes one."""
    state = object.__new__(RandomState)
    _set_seed(state, seed)
    _set_offset(state, offset)
    return state


class Generator:
    """A seed, and an offset that advances with each call that draws. Safe to share by threads."""

    def __init__(self, seed: int | None = None) -> None:
        self._lock = threading.Lock()
        self.manual_seed(secrets.randbits(64) if seed is None else seed)

    def manual_seed(self, seed: int) -> Generator:
        self.state = RandomState(seed)
        return self

    @property
    def state(self) -> RandomState:
        """What the next call will use. Assign it to rewind."""
        return self._state

    @state.setter
    def state(self, state: RandomState) -> None:
        if not isinstance(state, RandomState):
            raise TypeError(f"`state` must be a RandomState, got {type(state).__name__}")
        with self._lock:
            self._state = state

    def advance(self) -> RandomState:
        """Take the state for one call."""
        with self._lock:
            state = self._state
            self._state = trusted_state(state.seed, (state.offset + 1) % _WORD)
        return state

    def __getstate__(self) -> RandomState:
        return self._state

    def __setstate__(self, state: RandomState) -> None:
        self._lock = threading.Lock()
        self._state = state

    def __repr__(self) -> str:
        return f"<opweld.Generator at {self._state}>"


def fold(state: RandomState, index: int, rank: int | None) -> RandomState:
    """A state that is independent of this one, and of those for every other index and rank."""
    step = increment(index, rank)
    return trusted_state(
        (state.seed * MULTIPLIER + step) % _WORD, (state.offset * MULTIPLIER + step) % _WORD
    )


def at_position(state: RandomState, position: int) -> RandomState:
    """The state of one position of a formula's lists. A kernel can add this to a seed it reads."""
    return trusted_state((state.seed + increment(position, None)) % _WORD, state.offset)


@cache
def increment(index: int, rank: int | None) -> int:
    """A signed 64-bit number that looks random, and is another for each index and rank."""
    word = ((0 if rank is None else rank + 1) << 32) + index + 1
    for _ in range(2):
        word = word * MULTIPLIER % _WORD
        word ^= word >> 32
    return word - _WORD // 2


def _word(name: str, value: Any) -> int:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral)
    ):
        raise TypeError(f"`{name}` must be an int, got {type(value).__name__}")
    if not -_WORD // 2 <= int(value) < _WORD:
        raise ValueError(f"`{name}` must fit in 64 bits")
    return int(value) % _WORD


default_generator = Generator()
_seeded = False


def manual_seed(seed: int) -> None:
    """Seed the generator that NumPy and CuPy calls use by default. PyTorch uses its own."""
    global _seeded
    default_generator.manual_seed(seed)
    _seeded = True


def _after_fork() -> None:
    """Workers that nobody seeded must not all draw their parent's masks."""
    state = default_generator.state if _seeded else RandomState(secrets.randbits(64))
    default_generator.__setstate__(state)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
