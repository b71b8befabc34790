"""The one kind of cache that the runtime keeps in memory."""

from __future__ import annotations

import threading
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """A dict whose oldest entry makes room for a new one. A lookup is a plain dict's."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()

    def keep(self, key: _Key, value: _Value) -> _Value:
        with self._lock:
            if len(self) >= self.capacity:
                del self[next(iter(self))]
            self[key] = value
        return value
