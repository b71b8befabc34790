"""Expressions in a form that does not depend on what their symbols are called.

A term is a number: equal numbers are equal expressions. That keeps a chain of `let`s small, where
writing each one out would double it.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NewType

from ..ir.ops import Expr

Term = NewType("Term", int)
Axes = tuple[tuple[Term, bool], ...]
"""A shape: each size, and whether it stands for any number of axes."""

_CONSTANTS = {"true": True, "false": False, "null": None, "inf": math.inf}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv,
    "FloorDiv": operator.floordiv, "Mod": operator.mod, "USub": operator.neg,
    "UAdd": operator.pos, "Not": operator.not_, "Lt": operator.lt, "LtE": operator.le,
    "Eq": operator.eq, "min": min, "max": max, "cdiv": lambda a, b: -(-a // b),
}  # fmt: skip
_MIRRORED = {"Gt": "Lt", "GtE": "LtE"}
_COMMUTATIVE = ("Add", "Mult", "Eq", "min", "max")
_IDENTITIES = {"Add": 0, "Mult": 1}


class Terms:
    """The table that numbers the terms of one comparison."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Hashable, ...], Term] = {}
        self._parts: list[tuple[Any, ...]] = []

    def parts(self, term: Term) -> tuple[Any, ...]:
        """Its operator, then its operands."""
        return self._parts[term]

    def atom(self, *parts: Hashable) -> Term:
        if parts not in self._numbers:
            self._numbers[parts] = Term(len(self._parts))
            self._parts.append(parts)
        return self._numbers[parts]

    def constant(self, value: Any) -> Term:
        if isinstance(value, tuple):
            return self.shape((self.constant(item), False) for item in value)
        return self.atom("constant", value)

    def enum(self, attribute: str, values: Iterable[tuple[str, str]]) -> Term:
        """An attribute that holds one of the old values, each given with what it is called here."""
        return self.atom("enum", attribute, tuple(values))

    def number(self, term: Term) -> float | None:
        kind, *operands = self.parts(term)
        return operands[0] if kind == "constant" and isinstance(operands[0], int | float) else None

    def shape(self, axes: Iterable[tuple[Term, bool]]) -> Term:
        flat = tuple(axes)
        return flat[0][0] if len(flat) == 1 and flat[0][1] else self.atom("shape", flat)

    def axes(self, term: Term, variadic: bool = True) -> Axes:
        """What a dimension contributes to a shape."""
        kind, *operands = self.parts(term)
        short = variadic and kind == "shape" and len(operands[0]) <= 64
        return operands[0] if short else ((term, variadic),)

    def apply(self, name: str, *operands: Term) -> Term:
        if name in _MIRRORED:
            name, operands = _MIRRORED[name], operands[::-1]
        if name == "NotEq":
            return self.apply("Not", self.apply("Eq", *operands))
        parts = [self.parts(operand) for operand in operands]
        if name == "Not" and parts[0][0] == "Not":
            return parts[0][1]
        if name == "Eq" and {kind for kind, *_ in parts} == {"constant", "enum"}:
            (_, word), (_, attribute, values) = sorted(parts, key=lambda part: part[0])
            meant = (self.atom("Is", attribute, was) for was, now in values if now == word)
            return self.join("Or", meant)
        if name in _OPERATIONS and all(kind == "constant" for kind, *_ in parts):
            try:
                value = _OPERATIONS[name](*(part[1] for part in parts))
                if abs(value) < 2**64 or math.isinf(value):
                    return self.constant(value)
            except (ArithmeticError, TypeError):
                pass
        if name in _IDENTITIES and self.constant(_IDENTITIES[name]) in operands:
            return operands[operands[0] == self.constant(_IDENTITIES[name])]
        if name == "FloorDiv" and operands[1] == self.constant(1):
            return operands[0]
        if name == "len" and parts[0][0] == "shape" and not any(v for _, v in parts[0][1]):
            return self.constant(len(parts[0][1]))
        return self.atom(name, *(sorted(operands) if name in _COMMUTATIVE else operands))

    def join(self, name: str, operands: Iterable[Term]) -> Term:
        """`And` or `Or` of conditions."""
        neutral, decisive = self.constant(name == "And"), self.constant(name != "And")
        kept = sorted(
            {part for operand in operands for part in self.split(name, operand)} - {neutral}
        )
        if decisive in kept or not kept:
            return decisive if kept else neutral
        return kept[0] if len(kept) == 1 else self.atom(name, *kept)

    def split(self, name: str, term: Term) -> tuple[Term, ...]:
        kind, *operands = self.parts(term)
        return tuple(operands) if kind == name else (term,)


@dataclass
class Meanings:
    """What each name in one version of an op stands for."""

    terms: Terms
    names: dict[str, Term] = field(default_factory=dict)
    presence: dict[str, Term] = field(default_factory=dict)
    """Each argument, to the condition that it is given."""

    def of(self, expr: Expr) -> Term:
        return self.term(expr.tree, expr.words)

    def term(self, node: ast.expr, words: frozenset[str]) -> Term:
        terms = self.terms

        def terms_of(*nodes: ast.expr) -> Iterator[Term]:
            return (self.term(child, words) for child in nodes)

        match node:
            case ast.Constant(value):
                return terms.constant(value)
            case ast.Name(name) if name in words or name in _CONSTANTS:
                return terms.constant(name if name in words else _CONSTANTS[name])
            case ast.Name(name):
                return self.names.get(name, terms.atom("unknown", name))
            case ast.UnaryOp(op, operand):
                return terms.apply(type(op).__name__, *terms_of(operand))
            case ast.BinOp(left, op, right):
                return terms.apply(type(op).__name__, *terms_of(left, right))
            case ast.BoolOp(op, values):
                return terms.join(type(op).__name__, terms_of(*values))
            case ast.Compare(left, ops, others):
                links = zip([left, *others], ops, others, strict=False)
                return terms.join("And", (self._comparison(*link, words) for link in links))
            case ast.IfExp(test, body, orelse):
                condition, first, second = terms_of(test, body, orelse)
                if (known := terms.number(condition)) is not None:
                    return first if known else second
                return first if first == second else terms.atom("If", condition, first, second)
            case ast.Attribute(value, attribute):
                return terms.atom(f".{attribute}", *terms_of(value))
            case ast.Subscript(value, ast.Slice(lower, upper)):
                bounds = (bound or ast.Constant(None) for bound in (lower, upper))
                return terms.atom("Slice", *terms_of(value, *bounds))
            case ast.Subscript(value, index):
                return terms.atom("Index", *terms_of(value, index))
            case ast.Tuple(items) | ast.List(items):
                axes: list[tuple[Term, bool]] = []
                for item in items:
                    size = item.value if isinstance(item, ast.Starred) else item
                    axes += terms.axes(self.term(size, words), variadic=size is not item)
                return terms.shape(axes)
            case ast.Call(ast.Name("present"), [ast.Name(name)]):
                return self.presence[name]
            case ast.Call(ast.Name(name), args):
                return terms.apply(name, *terms_of(*args))
        raise AssertionError(f"not a checked expression: {ast.dump(node)}")

    def _comparison(self, a: ast.expr, op: ast.cmpop, b: ast.expr, words: frozenset[str]) -> Term:
        terms = self.terms
        if isinstance(op, ast.In | ast.NotIn):
            assert isinstance(b, ast.Tuple | ast.List)
            name, link = ("Or", ast.Eq()) if isinstance(op, ast.In) else ("And", ast.NotEq())
            return terms.join(name, (self._comparison(a, link, item, words) for item in b.elts))
        if isinstance(a, ast.Name) and ast.unparse(b) in ("null", "None"):
            given = self.presence[a.id]
            return terms.apply("Not", given) if isinstance(op, ast.Eq | ast.Is) else given
        return terms.apply(type(op).__name__, self.term(a, words), self.term(b, words))
