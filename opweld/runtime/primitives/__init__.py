"""The array primitives of each framework, in a module that is named as its adapter's is.

To add a framework, write `<name>.py` here with a `PRIMITIVES`: see `base.Primitives`.
"""

from __future__ import annotations

from importlib import import_module

from .. import adapters
from .base import Primitives
from .stand_ins import StandIn

__all__ = ["Primitives", "find"]

_BY_TYPE: dict[type, Primitives] = {}


def find(op: str, name: str, tensor: object) -> Primitives:
    """The primitives for `tensor`, which is the argument `name` of `op`."""
    if found := _BY_TYPE.get(type(tensor)):
        return found
    if isinstance(tensor, StandIn):
        return tensor.primitives
    adapter = adapters.find(op, name, tensor)
    module = f"{__name__}.{type(adapter).__module__.rpartition('.')[2]}"
    try:
        found = import_module(module).PRIMITIVES
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise TypeError(
            f"{op}: `{name}` is a {type(tensor).__name__}, which a composite op cannot take: "
            "opweld has no matrix product for its framework"
        ) from None
    if not adapters.is_other(tensor):  # Such a type's arrays may lie on either side.
        _BY_TYPE[type(tensor)] = found
    return found
