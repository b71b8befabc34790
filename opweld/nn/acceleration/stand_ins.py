"""Subclasses that replace one method, and otherwise pass for their base."""

from __future__ import annotations

import copy
from functools import cache, wraps
from typing import Any


@cache
def _metaclass(base: type) -> Any:
    """Its classes equal their base, since libraries keep tables and sets of classes."""

    def identity(cls: Any) -> Any:
        return vars(cls).get("_opweld_base", cls)

    def __eq__(cls: Any, other: Any) -> bool:
        return isinstance(other, type) and identity(cls) is identity(other)

    members = {"__eq__": __eq__, "__hash__": lambda cls: type.__hash__(identity(cls))}
    return type("StandIn", (base,), members)


@cache
def stand_in(base: Any, method: str, function: Any, parts: tuple[str, ...]) -> type:
    """It has the names of its base, and is pickled as that, so a saved model needs no opweld."""
    original = getattr(base, method)

    @wraps(original)
    def replaced(*args: Any, **kwargs: Any) -> Any:
        current = getattr(base, method)  # Someone may have patched the class since.
        return (function if current is original else current)(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        _, _, *state = base.__reduce_ex__(self, 2)
        return object.__new__, (base,), *state

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        new = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(base.__getstate__(self) or {}, memo)
        getattr(new, "__setstate__", vars(new).update)(state)
        return new

    vars(replaced)["stands_for"] = base
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {method: replaced, "_opweld_base": base, "_opweld_parts": parts}
    members |= {"__reduce_ex__": __reduce_ex__}
    defaults = {
        "__deepcopy__": __deepcopy__,
        "__prepare_scriptable__": lambda self: copy.copy(self),
    }
    members |= {name: value for name, value in defaults.items() if not hasattr(base, name)}
    return _metaclass(base.__class__)(base.__name__, (base,), members)
