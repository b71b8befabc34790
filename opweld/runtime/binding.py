"""Tie a generated function to its op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from .op import Op
from .protocol import Tensors
from .spec import Attributes

_Function = TypeVar("_Function", bound=Callable[..., Any])


class FunctionCall(NamedTuple):
    op: Op
    tensors: Tensors
    attributes: Attributes
    generator: Any
    needs: Any


def binds(op: Op, raw: bool = False) -> Callable[[_Function], _Function]:
    """Mark the function, so that `vjp` and `explain` can find its op. It is not wrapped."""

    def mark(function: _Function) -> _Function:
        vars(function).update(op=op, is_raw=raw)
        return function

    return mark


def renames(**aliases: str) -> Callable[[_Function], _Function]:
    """Accept keyword arguments under their other names."""

    def wrap(function: _Function) -> _Function:
        @functools.wraps(function)
        def renamed(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **_rename(function, kwargs, aliases))

        vars(renamed)["aliases"] = aliases
        return cast(_Function, renamed)

    return wrap


def bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FunctionCall:
    """Sort the arguments of a call to a generated function, without making the call.

    The op is the one that takes the tensors of any lists one by one.
    """
    if not (inspect.isfunction(function) and (op := vars(function).get("op"))):
        raise TypeError(f"expected an op's generated function, got {function!r}")
    try:
        bound = _signature(function).bind(
            *args, **_rename(function, kwargs, vars(function).get("aliases", {}))
        )
    except TypeError as error:
        raise TypeError(f"{op.name}: {error}") from None
    bound.apply_defaults()
    values = bound.arguments
    tensors = tuple(values.pop(name) for name in op.inputs)
    attributes = tuple(values.pop(name) for name in op.attributes)
    op, flat = op.flatten(tensors, attributes)
    return FunctionCall(op, flat, attributes, values.get("generator"), values.get("needs"))


_signature = functools.cache(inspect.signature)


def _rename(function: Any, kwargs: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    for alias in aliases.keys() & kwargs.keys():
        if aliases[alias] in kwargs:
            raise TypeError(
                f"{function.__name__}() got both `{aliases[alias]}` and its alias `{alias}`"
            )
        kwargs[aliases[alias]] = kwargs.pop(alias)
    return kwargs
