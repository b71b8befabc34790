"""Work out the inputs' shapes and dtypes, once every symbol has been given a value."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..codegen.ir.ops import DType, Op, Tensor
from ..runtime.meta import Meta, acc
from ..runtime.rules import broadcast, cdiv

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "broadcast": broadcast,
    "cdiv": cdiv,
    "len": len,
    "max": max,
    "min": min,
    "present": lambda value: value is not None,
    "prod": math.prod,
}
_CONSTANTS = {"true": True, "false": False, "null": None, "inf": math.inf}


def free_lets(op: Op) -> dict[str, set[str]]:
    """The `let`s that are read off an input whose own shape has them, each to those inputs."""
    reads = {name: value.names for name, value in op.lets}
    for tensor in op.inputs:
        reads[tensor.name] = frozenset().union(*(dim.size.names for dim in tensor.dims))

    def reaches(start: str, goal: str) -> bool:
        seen: set[str] = set()
        pending = [start]
        while pending and goal not in seen:
            fresh = reads.get(pending.pop(), frozenset()) - seen
            seen |= fresh
            pending += fresh
        return goal in seen

    inputs = {tensor.name for tensor in op.inputs}
    circular = {
        name: {other for other in value.names & inputs if reaches(other, name)}
        for name, value in op.lets
    }
    return {name: tensors for name, tensors in circular.items() if tensors}


class _CircularError(Exception):
    """A `let` reads an input that is waiting for it."""


class Shapes:
    """`values` holds the attributes, the sizes, and each dtype symbol's choice.

    `free` is the op's `free_lets`.
    """

    def __init__(
        self,
        op: Op,
        free: Mapping[str, set[str]],
        values: Mapping[str, Any],
        absent: Collection[str],
    ) -> None:
        self._op = op
        self._lets = dict(op.lets)
        self._free = free
        self._chosen = values
        self._waiting: Collection[str] = ()
        given = {name: value for name, value in values.items() if name not in self._lets}
        self._known = {**_CONSTANTS, **given, **dict.fromkeys(absent)}
        self._inputs = {tensor.name: tensor for tensor in op.inputs}

    def metas(self) -> dict[str, Meta]:
        """The inputs that are present. An axis that may broadcast has its full size."""
        try:
            return {name: meta for name in self._inputs if (meta := self._name(name))}
        except (ArithmeticError, IndexError) as error:
            raise ValueError(f"{self._op.name}: a shape rule has no value: {error}") from None

    def axes(self, tensor: Tensor) -> list[tuple[int, bool]]:
        """Each axis's size, and whether it may broadcast."""
        found = []
        for dim in tensor.dims:
            value = self.value(dim.size.tree)
            found += [(size, dim.broadcast) for size in (value if dim.variadic else [value])]
        return found

    def _dtype(self, dtype: DType) -> Any:
        value = dtype.name if dtype.literal else self._name(dtype.name)
        return acc(value) if dtype.accumulator else value

    def _name(self, name: str) -> Any:
        if name in self._waiting and self._known.get(name, name) is not None:
            raise _CircularError
        if name in self._known:
            value = self._known[name]
            return self._dtype(value) if isinstance(value, DType) else value
        if name in self._lets:
            return self._let(name)
        if tensor := self._inputs.get(name):
            shape = [size for size, _ in self.axes(tensor)]
            self._known[name] = Meta(shape, self._dtype(tensor.dtype))
        return self._known.get(name, name)  # Any other name is an enum value or a dtype.

    def _let(self, name: str) -> Any:
        outer, self._waiting = self._waiting, self._free.get(name, ())
        try:
            return self.value(self._lets[name].tree)
        except _CircularError:
            return self._chosen[name]
        finally:
            self._waiting = outer

    def value_with(self, node: ast.expr, name: str, element: float) -> Any:
        """The value of an expression in which an input's name stands for one element."""
        known, self._known = self._known, {**self._known, name: element}
        try:
            return self.value(node)
        finally:
            self._known = known

    def value(self, node: ast.expr | None) -> Any:
        value = self.value
        match node:
            case None:
                return None
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._name(node.id)
            case ast.Attribute():
                return getattr(value(node.value), node.attr)
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.Slice():
                return slice(value(node.lower), value(node.upper), value(node.step))
            case ast.List() | ast.Tuple():
                parts = (
                    value(element.value) if isinstance(element, ast.Starred) else [value(element)]
                    for element in node.elts
                )
                return tuple(item for part in parts for item in part)
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
            case ast.Compare():
                steps = zip(
                    node.ops, [node.left, *node.comparators], node.comparators, strict=False
                )
                return all(_OPERATORS[type(test)](value(a), value(b)) for test, a, b in steps)
            case ast.IfExp():
                return value(node.body if value(node.test) else node.orelse)
            case ast.Call(func=ast.Name(id=name)):
                return _FUNCTIONS[name](*map(value, node.args))
        raise NotImplementedError(f"{self._op.name}: cannot work out `{ast.unparse(node)}`")
