"""Match Python against a pattern that is written in Python.

| In a pattern | Matches |
|---|---|
| A name that starts at `torch`, `F` or `math` | Any spelling of that very object |
| A word in capitals, perhaps with a digit | An expression that has that word among its kinds |
| One capital letter | Any expression that reads no variable which the pattern has assigned |
| Any other name | A variable, which no other name of the pattern matches |
| The statement `...` | Any statements, to the end of the block |

A name matches the same thing each time.
"""

from __future__ import annotations

import ast
import copy
import math
import textwrap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .source import Source

Bindings = dict[str, ast.expr]
KindOf = Callable[[ast.expr], str | None]

_LIBRARIES = {"torch": torch, "F": torch.nn.functional, "math": math}


@cache
def parse(text: str) -> list[ast.stmt]:
    return ast.parse(textwrap.dedent(text)).body


def statements_of(function: ast.FunctionDef) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function) is not None :]


class Match:
    """One attempt. If it succeeds, `bindings` has what each name of the pattern matched."""

    def __init__(self, source: Source, kind_of: KindOf, /, **bindings: ast.expr) -> None:
        self.bindings: Bindings = bindings
        self._source, self._kind_of = source, kind_of
        self._assigned: set[str] = set()

    def block(self, patterns: Sequence[ast.stmt], statements: Sequence[ast.stmt]) -> bool:
        for pattern, statement in zip(patterns, statements, strict=False):
            if ast.unparse(pattern) == "...":
                return True
            if not self.node(pattern, statement):
                return False
            stored = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", 0), ast.Store))
            self._assigned |= {node.id for node in stored if isinstance(node, ast.Name)}
        return len(patterns) == len(statements)

    def node(self, pattern: Any, node: Any) -> bool:
        if isinstance(pattern, list):
            if pattern and isinstance(pattern[0], ast.stmt):
                return self.block(pattern, node)
            return len(pattern) == len(node) and all(map(self.node, pattern, node))
        if not isinstance(pattern, ast.AST):
            return type(pattern) is type(node) and pattern == node
        if isinstance(pattern, ast.Name | ast.Attribute) and not isinstance(node, ast.expr):
            return False
        if (wanted := _object(pattern)) is not None:
            return self._source.resolve(node) is wanted
        if isinstance(pattern, ast.Name):
            return self._name(pattern.id, node)
        return type(pattern) is type(node) and all(
            self.node(value, getattr(node, name)) for name, value in ast.iter_fields(pattern)
        )

    def _name(self, name: str, node: ast.expr) -> bool:
        if name in self.bindings:
            return ast.unparse(self.bindings[name]) == ast.unparse(node)
        if not name.isupper():
            others = (ast.unparse(value) for key, value in self.bindings.items() if key.islower())
            fits = isinstance(node, ast.Name) and node.id not in others
        elif len(name) > 1:
            fits = name.rstrip("123") in (self._kind_of(node) or "").split()
        else:
            parts = [*ast.walk(node)]
            fits = not any(isinstance(part, ast.NamedExpr | ast.Starred) for part in parts)
            fits &= self._assigned.isdisjoint(getattr(part, "id", None) for part in parts)
        self.bindings[name] = node
        return fits


def is_function(source: Source, text: str, kind_of: KindOf = lambda node: None) -> bool:
    """Whether an undecorated function is `def _(parameters): body`, defaults included."""
    pattern: Any = parse(text)[0]
    ours, theirs = pattern.args, source.tree.args
    if len(source.layers) > 1 or len(ours.args) != len(source.parameters):
        return False
    if (source.function.__defaults__ or ()) != tuple(map(ast.literal_eval, ours.defaults)):
        return False
    names = {a.arg: ast.Name(b.arg) for a, b in zip(ours.args, theirs.args, strict=False)}
    return Match(source, kind_of, **names).block(pattern.body, statements_of(source.tree))


def filled(text: str, bindings: Bindings, place: ast.AST) -> list[ast.stmt]:
    """The statements of `text`, with each name that is bound replaced, on the line of `place`."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            bound = bindings.get(node.id, node)
            if isinstance(bound, ast.Name):
                return ast.copy_location(ast.Name(bound.id, node.ctx), place)
            return copy.deepcopy(bound)

    statements = copy.deepcopy(parse(text))
    for node in (node for statement in statements for node in ast.walk(statement)):
        ast.copy_location(node, place)
    return [*map(Filler().visit, statements)]


def _object(pattern: ast.AST) -> Any:
    if isinstance(pattern, ast.Attribute) and (parent := _object(pattern.value)) is not None:
        return getattr(parent, pattern.attr)
    return _LIBRARIES.get(pattern.id) if isinstance(pattern, ast.Name) else None
