"""The two views of an op with lists: at one position, and in what all its positions share."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import replace

from .ops import Expr, Op, Tensor


def by_position(op: Op) -> set[str]:
    """The lists, and the symbols that are bound anew at each of their positions."""
    names: set[str] = set()
    while fresh := {*_depending_on(op, names)} - names:
        names |= fresh
    return names


def _depending_on(op: Op, names: Collection[str]) -> Iterator[str]:
    varying = [tensor for tensor in op.inputs if not _is_shared(tensor, names)]
    bound = {str(t.dtype) for t in op.inputs if not (t in varying or t.optional)}
    yield from (tensor.name for tensor in varying if tensor.is_list)
    yield from (dim.size.text for tensor in varying for dim in tensor.dims if dim.binds)
    for symbol, choices in op.dtypes:
        is_listed = symbol not in bound and any(str(tensor.dtype) == symbol for tensor in varying)
        if is_listed or any(choice.name in names for choice in choices):
            yield symbol
    yield from (name for name, value in op.lets if reads_positions(value, names))


def _is_shared(tensor: Tensor, varying: Collection[str]) -> bool:
    """Whether it can be checked with no position of the lists."""
    return not (tensor.is_list or any(reads_positions(dim.size, varying) for dim in tensor.dims))


def reads_positions(expression: Expr, varying: Collection[str]) -> str:
    """The first of those names whose value it reads. A whole list is present or absent."""
    tested = set()
    for node in ast.walk(expression.tree):
        match node:
            case ast.Call(ast.Name("present"), [name]):
                tested.add(name)
            case ast.Compare(name, _, [ast.Name("null") | ast.Constant(None)]):
                tested.add(name)
    names = (n.id for n in ast.walk(expression.tree) if isinstance(n, ast.Name) and n not in tested)
    return next((name for name in names if name in varying and name in expression.names), "")


def at_position(op: Op) -> Op:
    """The op on one tensor of each list."""
    args = (replace(arg, is_list=False) if isinstance(arg, Tensor) else arg for arg in op.args)
    outputs = (replace(output, is_list=False) for output in op.outputs)
    return replace(op, args=tuple(args), outputs=tuple(outputs))


def shared_part(op: Op) -> Op:
    """The inputs and the rules that hold however long the lists are."""
    varying = by_position(op)
    return replace(
        op,
        dtypes=tuple((symbol, choices) for symbol, choices in op.dtypes if symbol not in varying),
        args=tuple(
            arg for arg in op.args if not isinstance(arg, Tensor) or _is_shared(arg, varying)
        ),
        lets=tuple((name, value) for name, value in op.lets if name not in varying),
        requirements=tuple(r for r in op.requirements if not reads_positions(r.rule, varying)),
    )
