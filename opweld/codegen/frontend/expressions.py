"""Type-check the expressions in dimensions, `let`, `require`, `when` and `random`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ...runtime.dtype_names import DTYPE_NAMES
from ..ir.ops import Expr
from ..source.diagnostics import Report, brief
from ..source.nodes import Scalar
from ..source.syntax import Parsed, RejectedError, parse

Kind = Literal[
    "int", "float", "bool", "str", "dtype", "group", "shape", "list", "tensor", "null", "unknown"
]
"""`unknown` marks a name whose own declaration has a fault, which is not reported again."""

CONSTANTS: dict[str, Kind] = {"true": "bool", "false": "bool", "null": "null", "inf": "float"}
FUNCTIONS = ("broadcast", "cdiv", "len", "max", "min", "present", "prod")

_NUMBER: tuple[Kind, ...] = ("int", "float")
_LITERALS: dict[type, Kind] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    type(None): "null",
}
_DESCRIPTIONS: dict[Kind, str] = {
    "int": "an integer",
    "float": "a float",
    "bool": "a condition",
    "str": "a string",
    "dtype": "a dtype",
    "group": "a group",
    "shape": "a list of sizes",
    "list": "a list",
    "tensor": "a tensor",
    "null": "null",
}


@dataclass(frozen=True)
class Symbol:
    """What a name means in an expression."""

    kind: Kind
    needs: tuple[str, ...] = ()
    """It has a value only if one of these optional arguments is present."""
    choices: tuple[str, ...] = ()


def read(
    text: Scalar,
    scope: Mapping[str, Symbol],
    kinds: tuple[Kind, ...],
    report: Report,
    present: frozenset[str] | None = frozenset(),
) -> tuple[Expr, Kind] | None:
    """Parse a whole value as an expression, and `check` it."""
    parsed = parse(text, "an expression", report)
    return check(parsed, parsed.tree, scope, kinds, report, present) if parsed else None


def check(
    parsed: Parsed[ast.expr],
    node: ast.expr,
    scope: Mapping[str, Symbol],
    kinds: tuple[Kind, ...],
    report: Report,
    present: frozenset[str] | None = frozenset(),
) -> tuple[Expr, Kind] | None:
    """Check that `node` gives one of `kinds`.

    `present` names the optional arguments known to be there. Using any other is an error, unless
    `present` is None: then it is recorded in `Expr.needs`.
    """
    checker = _Checker(parsed, scope, report, lenient=present is None)
    try:
        kind = checker.expect(node, kinds, present or frozenset())
    except RejectedError:
        return None
    text = node.id if isinstance(node, ast.Name) else ast.unparse(node)
    names, words = frozenset(checker.names), frozenset(checker.words)
    return Expr(text, node, names, words, tuple(checker.needs)), kind


def implied(node: ast.expr, truth: bool = True) -> frozenset[str]:
    """The optional arguments that must be present for the condition to equal `truth`."""
    match node:
        case ast.Call(func=ast.Name("present"), args=[ast.Name(name)]) if truth:
            return frozenset([name])
        case ast.Compare(ast.Name(name), [op], [other]) if _is_null(other):
            return frozenset([name] if isinstance(op, ast.NotEq | ast.IsNot) == truth else [])
        case ast.UnaryOp(ast.Not(), operand):
            return implied(operand, not truth)
        case ast.BoolOp(op, values) if isinstance(op, ast.And) == truth:
            return frozenset().union(*(implied(value, truth) for value in values))
    return frozenset()


def _is_null(node: ast.expr) -> bool:
    return (isinstance(node, ast.Name) and node.id == "null") or (
        isinstance(node, ast.Constant) and node.value is None
    )


class _Checker:
    def __init__(
        self, parsed: Parsed[ast.expr], scope: Mapping[str, Symbol], report: Report, lenient: bool
    ) -> None:
        self._parsed = parsed
        self._scope = scope
        self._report = report
        self._lenient = lenient
        self.names: set[str] = set()
        self.words: set[str] = set()
        self.needs: dict[tuple[str, ...], None] = {}

    def expect(self, node: ast.expr, kinds: tuple[Kind, ...], present: frozenset[str]) -> Kind:
        kind = self._kind(node, present)
        if kind not in kinds:
            expected = " or ".join(_DESCRIPTIONS[allowed] for allowed in kinds)
            message = (
                f"expected {expected}, but `{self._parsed.text(node)}` is {_DESCRIPTIONS[kind]}"
            )
            hint = "put `*` before it" if kind == "shape" and kinds == ("int",) else ""
            self._parsed.reject(node, "wrong-type", message, hint)
        return kind

    def _kind(self, node: ast.expr, present: frozenset[str]) -> Kind:
        match node:
            case ast.Constant(value) if type(value) in _LITERALS:
                return _LITERALS[type(value)]
            case ast.Name(name):
                return CONSTANTS.get(name) or self._use(node, present).kind
            case ast.UnaryOp(ast.Not(), operand):
                return self.expect(operand, ("bool",), present)
            case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
                return self.expect(operand, _NUMBER, present)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
                kind = self._number([left, right], present)
                return "float" if isinstance(op, ast.Div) else kind
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod(), right):
                self.expect(left, ("int",), present)
                return self.expect(right, ("int",), present)
            case ast.BoolOp(op, values):
                for value in values:
                    self.expect(value, ("bool",), present)
                    present |= implied(value, isinstance(op, ast.And))
                return "bool"
            case ast.Compare(left, ops, others):
                for a, relation, b in zip([left, *others], ops, others, strict=False):
                    self._compare(a, relation, b, present)
                return "bool"
            case ast.IfExp(test, body, orelse):
                self.expect(test, ("bool",), present)
                first = self._kind(body, present | implied(test))
                alike = _NUMBER if first in _NUMBER else (first,)
                second = self.expect(orelse, alike, present | implied(test, False))
                return first if first == second else "float"
            case ast.Attribute(value, "shape" | "ndim" | "dtype" as attribute):
                self.expect(value, ("tensor",), present)
                return "int" if attribute == "ndim" else attribute
            case ast.Subscript(value, ast.Slice(lower, upper, None)):
                for bound in filter(None, (lower, upper)):
                    self.expect(bound, ("int",), present)
                return self.expect(value, ("shape",), present)
            case ast.Subscript(value, index):
                self.expect(value, ("shape",), present)
                return self.expect(index, ("int",), present)
            case ast.Tuple(items) | ast.List(items):
                for item in items:
                    if isinstance(item, ast.Starred):
                        self.expect(item.value, ("shape",), present)
                    else:
                        self.expect(item, ("int",), present)
                return "shape"
            case ast.Call(ast.Name() as function, args, []):
                return self._call(function, args, present)
        message = f"`{self._parsed.text(node)}` is not part of the expression language"
        is_open = isinstance(node, ast.Constant) and node.value is Ellipsis
        hint = "`T[...]` is for the outputs of an op with `infer_meta`" if is_open else ""
        self._parsed.reject(node, "unsupported-expression", message, hint)

    def _number(self, nodes: list[ast.expr], present: frozenset[str]) -> Kind:
        kinds = [self.expect(node, _NUMBER, present) for node in nodes]
        return "float" if "float" in kinds else "int"

    def _compare(self, a: ast.expr, op: ast.cmpop, b: ast.expr, present: frozenset[str]) -> None:
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(b, ast.Tuple | ast.List):
                self._parsed.reject(b, "wrong-type", "expected a list in brackets after `in`")
            for item in b.elts:
                self._equal(a, item, present)
        elif _is_null(b) and isinstance(op, ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
            self._optional_argument(a)
        elif isinstance(op, ast.Eq | ast.NotEq):
            self._equal(a, b, present)
        elif isinstance(op, ast.Is | ast.IsNot):
            self._parsed.reject(
                b, "unsupported-expression", "`is` compares only with null", "use `==`"
            )
        else:
            self._number([a, b], present)

    def _equal(self, a: ast.expr, b: ast.expr, present: frozenset[str]) -> None:
        kind = self.expect(a, ("int", "float", "bool", "str", "dtype", "shape"), present)
        symbol = self._scope.get(a.id) if isinstance(a, ast.Name) else None
        choices = DTYPE_NAMES if kind == "dtype" else symbol.choices if symbol else ()
        match b:
            case ast.Name(word) if choices and word not in self._scope and word not in CONSTANTS:
                self.words.add(word)
            case ast.Constant(str(word)) if choices:
                pass
            case _:
                self.expect(b, _NUMBER if kind in _NUMBER else (kind,), present)
                return
        if word not in choices:
            message = f"`{brief(word)}` is not a value of `{self._parsed.text(a)}`"
            self._parsed.reject(b, "unknown-name", message, self._report.suggest(word, choices))

    def _call(self, function: ast.Name, args: list[ast.expr], present: frozenset[str]) -> Kind:
        match function.id, args:
            case "present", [argument]:
                self._optional_argument(argument)
                return "bool"
            case "prod" | "len" as name, [argument]:
                self.expect(argument, ("shape", "list") if name == "len" else ("shape",), present)
                return "int"
            case "cdiv", [a, b]:
                self.expect(a, ("int",), present)
                return self.expect(b, ("int",), present)
            case "min" | "max", [_, _, *_]:
                return self._number(args, present)
            case "broadcast", [_, _, *_]:
                for shape in args:
                    self.expect(shape, ("shape",), present)
                return "shape"
        if function.id in FUNCTIONS:
            counts = {"cdiv": "two"} | dict.fromkeys(("broadcast", "min", "max"), "two or more")
            count = counts.get(function.id)
            expected = f"{count} arguments" if count else "one argument"
            self._parsed.reject(function, "wrong-type", f"`{function.id}` takes {expected}")
        hint = self._report.suggest(function.id, FUNCTIONS)
        self._parsed.reject(
            function, "unknown-name", f"there is no function `{brief(function.id)}`", hint
        )

    def _optional_argument(self, node: ast.expr) -> None:
        if not isinstance(node, ast.Name) or self._lookup(node).needs != (node.id,):
            message = f"expected an optional argument, but `{self._parsed.text(node)}` is not one"
            self._parsed.reject(node, "wrong-type", message)

    def _lookup(self, node: ast.Name) -> Symbol:
        if node.id not in self._scope:
            message = (
                f"`{brief(node.id)}` is unbound; expected an argument, "
                "a bare dimension of an input, or an earlier `let`"
            )
            self._parsed.reject(
                node, "unbound-name", message, self._report.suggest(node.id, self._scope)
            )
        if self._scope[node.id].kind == "unknown":
            raise RejectedError
        self.names.add(node.id)
        return self._scope[node.id]

    def _use(self, node: ast.Name, present: frozenset[str]) -> Symbol:
        symbol = self._lookup(node)
        if symbol.needs and present.isdisjoint(symbol.needs):
            if not self._lenient:
                message = f"`{node.id}` has no value when `{symbol.needs[0]}` is absent"
                self._parsed.reject(
                    node, "maybe-absent", message, f"test `present({symbol.needs[0]})`"
                )
            self.needs[symbol.needs] = None
        return symbol
