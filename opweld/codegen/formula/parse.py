"""Read the text of `compute` into a graph. Nothing in it is evaluated as Python."""

from __future__ import annotations

import ast
import math
import operator
import warnings
from collections.abc import Mapping
from functools import reduce
from typing import NoReturn

from ..ir.graph import Graph, Node, Varies
from ..ir.ops import Attribute, Op
from ..source.diagnostics import FaultCode, Report, Span, brief, quoted
from ..source.names import check_name
from ..source.nodes import Scalar
from ..source.syntax import MAX_EXPRESSION_DEPTH

MAX_FORMULA_LENGTH = 10_000

ELEMENTWISE = (
    "abs",
    "erf",
    "exp",
    "gelu",
    "log",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sqrt",
    "tanh",
)
ARITY = {
    **dict.fromkeys((*ELEMENTWISE, "sum", "mean", "max", "present"), 1),
    **dict.fromkeys(("minimum", "maximum", "dropout"), 2),
    "where": 3,
}

_ARITHMETIC = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.Pow: ("**", math.pow),
}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_HINTS: dict[type, str] = {
    ast.Subscript: "a formula works on a whole row, and has no indexing",
    ast.Attribute: "call a function by its bare name, as in `exp(x)`",
    ast.MatMult: "a formula has no matrix product",
    ast.BitAnd: "use `and`",
    ast.BitOr: "use `or`",
    ast.Invert: "use `not`",
    ast.BitXor: "use `**` for a power",
}


class _RejectedError(Exception):
    """The fault has been reported."""


class Parser:
    """Reads one formula. `scope` maps each name to its node, or to None if that has a fault."""

    def __init__(
        self, text: Scalar, op: Op, graph: Graph, leaves: Mapping[str, Node], report: Report
    ) -> None:
        self.scope: dict[str, Node | None] = dict(leaves)
        self.places: dict[str, Span] = {}
        """Where each name was last assigned."""
        self.names: dict[Node, str] = {}
        self.rates: list[tuple[Node, Span]] = []
        self._text = text
        self._lines = text.text.split("\n")
        self._args = {arg.name: arg for arg in op.args}
        self._graph = graph
        self._report = report

    def read(self) -> bool:
        """Whether the statements could be told apart. Each may still have reported a fault."""
        if len(self._text.text) > MAX_FORMULA_LENGTH:
            message = f"the formula is longer than the limit of {MAX_FORMULA_LENGTH} characters"
            self._report.error(self._text.span, "limit", message)
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse(self._text.text).body
        except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
            line, column = getattr(error, "lineno", None) or 1, getattr(error, "offset", None) or 1
            reason = getattr(error, "msg", "it nests too deeply").split(" (")[0].split(". ")[0]
            hint = "write `compute: |`, and one `name = value` to a line"
            self._report.error(
                self._span(line, column - 1, 1),
                "syntax",
                f"cannot read the formula: {reason}",
                hint,
            )
            return False
        for statement in statements:
            self._statement(statement)
        return True

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name() as target], value):
                pass
            case ast.AugAssign(ast.Name() as target, op, right):
                value = ast.copy_location(ast.BinOp(target, op, right), statement)
            case _:
                message = "expected `name = value`: a formula is straight-line arithmetic"
                self._report.error(self._place(statement), "unsupported-expression", message)
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        self.scope[node.id] = None
                return
        self.places[target.id] = self._place(target)
        check_name(Scalar(self._place(target), target.id), "a value", self._report)
        try:
            self.scope[target.id] = result = self._value(value, 0)
            if result.args:
                self.names.setdefault(result, target.id)
        except _RejectedError:
            self.scope[target.id] = None

    def _value(self, node: ast.expr, depth: int) -> Node:
        graph = self._graph
        if (depth := depth + 1) > MAX_EXPRESSION_DEPTH:
            message = f"the expression nests past the limit of {MAX_EXPRESSION_DEPTH} levels"
            self._reject(node, "limit", message, "give part of it a name")
        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                return graph.number(number if abs(number) < 1e308 else math.inf)
            case ast.Name("inf"):
                return graph.number(math.inf)
            case ast.Name():
                return self._name(node)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._number(operand, depth)
            case ast.UnaryOp(ast.USub(), operand):
                value = self._number(operand, depth)
                return (
                    graph.number(-value.value)
                    if value.op == "number"
                    else graph.apply("neg", value)
                )
            case ast.UnaryOp(ast.Not(), operand):
                return graph.apply("not", self._condition(operand, depth))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return self._arithmetic(node, self._number(left, depth), self._number(right, depth))
            case ast.BoolOp(op, values):
                word = "and" if isinstance(op, ast.And) else "or"
                conditions = [self._condition(each, depth) for each in values]
                return reduce(lambda a, b: graph.apply(word, a, b), conditions)
            case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                links = zip([left, *others], ops, others, strict=False)
                tests = [self._compare(a, _COMPARISONS[type(op)], b, depth) for a, op, b in links]
                return reduce(lambda a, b: graph.apply("and", a, b), tests)
            case ast.IfExp(test, body, orelse):
                return self._where(test, body, orelse, depth)
            case ast.Call(ast.Name() as function, args, []):
                return self._call(function, args, depth)
        culprit = getattr(node, "op", None) or getattr(node, "func", node)
        hint = (
            "give arguments by position"
            if isinstance(culprit, ast.Name)
            else _HINTS.get(type(culprit), "")
        )
        self._reject(
            node,
            "unsupported-expression",
            f"`{self._source(node)}` is not part of the formula language",
            hint,
        )

    def _number(self, node: ast.expr, depth: int) -> Node:
        value = self._value(node, depth)
        return self._graph.apply("where", value, 1, 0) if value.is_condition else value

    def _condition(self, node: ast.expr, depth: int) -> Node:
        if not (value := self._value(node, depth)).is_condition:
            message = f"expected a condition, but `{self._source(node)}` is a number"
            self._reject(node, "wrong-type", message, "compare it, as in `x != 0`")
        return value

    def _name(self, node: ast.Name) -> Node:
        if node.id in self.scope:
            if (value := self.scope[node.id]) is None:
                raise _RejectedError
            return value
        if isinstance(attribute := self._args.get(node.id), Attribute):
            message = f"a formula cannot use `{node.id}`, which is `{brief(attribute.type_text)}`"
            hint = (
                f"compare it, as in `{node.id} == {attribute.choices[0]}`"
                if attribute.choices
                else ""
            )
            self._reject(node, "wrong-type", message, hint)
        message = (
            f"`{brief(node.id)}` is unbound; expected an argument, a dimension or an earlier value"
        )
        self._reject(node, "unbound-name", message, self._report.suggest(node.id, self.scope))

    def _arithmetic(self, node: ast.BinOp, a: Node, b: Node) -> Node:
        symbol, function = _ARITHMETIC[type(node.op)]
        if a.op == b.op == "number":
            try:
                if not math.isnan(folded := function(a.value, b.value)):
                    return self._graph.number(folded)
            except (ArithmeticError, ValueError):
                pass
            self._reject(node, "wrong-type", f"`{self._source(node)}` has no value")
        return power(self._graph, a, b) if symbol == "**" else self._graph.apply(symbol, a, b)

    def _compare(self, a: ast.expr, symbol: str, b: ast.expr, depth: int) -> Node:
        enum = self._args.get(a.id) if isinstance(a, ast.Name) and a.id not in self.scope else None
        if (
            not (isinstance(enum, Attribute) and enum.choices and symbol in ("==", "!="))
            or enum.is_list
            or enum.optional
        ):
            return self._graph.apply(symbol, self._number(a, depth), self._number(b, depth))
        word = b.id if isinstance(b, ast.Name) else str(getattr(b, "value", ""))
        if word not in enum.choices:
            message = f"`{self._source(b)}` is not a value of `{enum.name}`"
            self._reject(b, "unknown-name", message, self._report.suggest(word, enum.choices))
        test = self._graph.leaf("is", (enum.name, word))
        return test if symbol == "==" else self._graph.apply("not", test)

    def _where(self, test: ast.expr, yes: ast.expr, no: ast.expr, depth: int) -> Node:
        condition = self._condition(test, depth)
        return self._graph.apply(
            "where", condition, self._number(yes, depth), self._number(no, depth)
        )

    def _call(self, function: ast.Name, args: list[ast.expr], depth: int) -> Node:
        graph, name = self._graph, function.id
        if name not in ARITY:
            if name == "min":
                hint = "use `-max(-x)` along a row, or `minimum(a, b)`"
            elif any(each in name for each in ARITY):  # `softmax` is no misspelling of `max`.
                hint = f"write it in terms of {quoted(ARITY)}"
            else:
                hint = self._report.suggest(name, ARITY)
            self._reject(function, "unknown-name", f"there is no function `{brief(name)}`", hint)
        if len(args) != ARITY[name]:
            message = (
                f"`{name}` takes "
                f"{('one argument', 'two arguments', 'three arguments')[ARITY[name] - 1]}"
            )
            self._reject(
                function,
                "wrong-type",
                message,
                "use `maximum(a, b)` for two values" * (name == "max"),
            )
        if name == "where":
            return self._where(args[0], args[1], args[2], depth)
        if name == "present":
            tensor = self._args.get(args[0].id) if isinstance(args[0], ast.Name) else None
            if tensor is None or isinstance(tensor, Attribute) or not tensor.optional:
                message = f"expected an optional input, but `{self._source(args[0])}` is not one"
                self._reject(args[0], "wrong-type", message)
            return graph.leaf("present", tensor.name)
        values = [self._number(each, depth) for each in args]
        if name == "dropout":
            self.rates.append((values[1], self._place(args[1])))
            return graph.apply("dropout", values[0], value=len(self.rates) - 1)
        if name in ("sum", "mean", "max") and values[0].varies != Varies.BY_ELEMENT:
            message = (
                f"`{self._source(args[0])}` is one value for the whole row, so `{name}` has "
                "nothing to reduce"
            )
            self._reject(args[0], "wrong-type", message)
        if name == "mean":
            return graph.apply("/", graph.apply("sum", values[0]), graph.leaf("width"))
        return graph.apply(name, *values)

    def _source(self, node: ast.expr) -> str:
        return brief(" ".join((ast.get_source_segment(self._text.text, node) or "").split()))

    def _place(self, node: ast.expr | ast.stmt) -> Span:
        data = self._lines[min(node.lineno, len(self._lines)) - 1].encode()  # `ast` counts bytes.
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, part = data[: node.col_offset], data[node.col_offset : end]
        return self._span(
            node.lineno, len(before.decode(errors="replace")), len(part.decode(errors="replace"))
        )

    def _span(self, line: int, column: int, length: int) -> Span:
        """From a place in the formula to one in the file."""
        source, first, start, _ = self._text.span
        line = min(line, len(self._lines))
        if source.lines[first - 1][start - 1 : start] != "|":
            return self._text.at(column, length) if line == 1 else self._text.span
        if first + line > len(source.lines):
            return self._text.span
        indent = max(0, source.lines[first + line - 1].find(self._lines[line - 1]))
        return Span(source, first + line, indent + column + 1, length)

    def _reject(self, node: ast.expr, code: FaultCode, message: str, hint: str = "") -> NoReturn:
        self._report.error(self._place(node), code, message, hint)
        raise _RejectedError


def power(graph: Graph, base: Node, exponent: Node) -> Node:
    """Small whole powers and square roots need no `pow`, which is many times slower."""
    value = exponent.value if exponent.op == "number" else None
    if value in (0.5, -0.5):
        return graph.apply("sqrt" if value > 0 else "rsqrt", base)
    if value not in (-4, -3, -2, -1, 0, 1, 2, 3, 4):
        return graph.apply("pow", base, exponent)
    if value == 0:
        return graph.apply("where", graph.apply("==", base, base), 1, 1)
    product = reduce(lambda a, b: graph.apply("*", a, b), [base] * int(abs(value)))
    return product if value > 0 else graph.apply("/", 1, product)
