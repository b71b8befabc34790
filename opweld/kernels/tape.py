"""Let finite differences see a formula as its gradient does.

The gradient takes `stop_gradient(v)`, and the error of a `cast`, for constants. So a test records
those values at one point, and has them repeated at the points nearby.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np


class Tape:
    def __init__(self) -> None:
        self._values: list[tuple[Any, Any]] = []
        self._position = 0

    @contextmanager
    def playing(self) -> Iterator[None]:
        """The first run records, and each later one repeats it."""
        self._position, token = 0, _TAPE.set(self)
        try:
            yield
        finally:
            _TAPE.reset(token)

    def next(self, value: Any, following: Any) -> Any:
        if self._position == len(self._values):
            self._values.append((value, following))
        recorded, followed = self._values[self._position]
        self._position += 1
        if following is None:
            return recorded
        return np.where(following == followed, recorded, recorded + (following - followed))


_TAPE: ContextVar[Tape | None] = ContextVar("tape", default=None)


def held_constant(value: Any, following: Any = None) -> Any:
    """`value`. On a tape it is what it was when recorded, plus any change in `following`."""
    tape = _TAPE.get()
    return value if tape is None else tape.next(value, following)
