"""The one kind of cache that the runtime keeps in memory."""

from __future__ import annotations

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """A dict that starts again when it is full. That needs no lock, and no work on a lookup."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    def keep(self, key: _Key, value: _Value) -> _Value:
        if len(self) >= self.capacity:
            self.clear()
        self[key] = value
        return value
