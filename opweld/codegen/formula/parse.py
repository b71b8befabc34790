"""Read the statements of `compute` into a graph. Nothing in it is evaluated as Python."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce

from ..ir.graph import Graph, Node, Varies
from ..ir.ops import Attribute, Op
from ..source.diagnostics import Span, brief, quoted
from ..source.names import check_name
from ..source.nodes import Scalar
from ..source.syntax import MAX_EXPRESSION_DEPTH, Parsed, RejectedError
from .functions import ARITY, power

ARITHMETIC: dict[type[ast.operator], tuple[str, Callable[[float, float], float]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.Pow: ("**", math.pow),
}
RELATIONS = {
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


class Parser:
    """Reads one formula. `scope` maps each name to its node, or to None if that has a fault."""

    def __init__(
        self, parsed: Parsed[ast.Module], op: Op, graph: Graph, leaves: Mapping[str, Node]
    ) -> None:
        self.scope: dict[str, Node | None] = dict(leaves)
        self.places: dict[str, Span] = {}
        """Where each name was last assigned."""
        self.names: dict[Node, str] = {}
        self.rates: list[tuple[Node, Span]] = []
        self._parsed = parsed
        self._args = {arg.name: arg for arg in op.args}
        self._graph = graph
        self._report = parsed.report

    def read(self) -> None:
        for statement in self._parsed.tree.body:
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name() as target], value):
                pass
            case ast.AugAssign(ast.Name() as target, op, right):
                value = ast.copy_location(ast.BinOp(target, op, right), statement)
            case _:
                message = "expected `name = value`: a formula is straight-line arithmetic"
                self._report.error(self._parsed.span(statement), "unsupported-expression", message)
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        self.scope[node.id] = None
                return
        self.places[target.id] = self._parsed.span(target)
        check_name(Scalar(self._parsed.span(target), target.id), "a value", self._report)
        try:
            self.scope[target.id] = result = self._value(value, 0)
            if result.args:
                self.names.setdefault(result, target.id)
        except RejectedError:
            self.scope[target.id] = None

    def _value(self, node: ast.expr, depth: int) -> Node:
        graph = self._graph
        if (depth := depth + 1) > MAX_EXPRESSION_DEPTH:
            message = f"the expression nests past the limit of {MAX_EXPRESSION_DEPTH} levels"
            self._parsed.reject(node, "limit", message, "give part of it a name")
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
            case ast.BinOp(_, op) if type(op) in ARITHMETIC:
                return self._chain(node, depth)
            case ast.BoolOp(op, values):
                word = "and" if isinstance(op, ast.And) else "or"
                conditions = [self._condition(value, depth) for value in values]
                return reduce(lambda a, b: graph.apply(word, a, b), conditions)
            case ast.Compare(left, ops, others) if all(type(op) in RELATIONS for op in ops):
                links = zip([left, *others], ops, others, strict=False)
                tests = [self._compare(a, RELATIONS[type(op)], b, depth) for a, op, b in links]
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
        self._parsed.reject(
            node,
            "unsupported-expression",
            f"`{self._parsed.text(node)}` is not part of the formula language",
            hint,
        )

    def _number(self, node: ast.expr, depth: int) -> Node:
        value = self._value(node, depth)
        return self._graph.apply("where", value, 1, 0) if value.is_condition else value

    def _condition(self, node: ast.expr, depth: int) -> Node:
        if not (value := self._value(node, depth)).is_condition:
            message = f"expected a condition, but `{self._parsed.text(node)}` is a number"
            self._parsed.reject(node, "wrong-type", message, "compare it, as in `x != 0`")
        return value

    def _name(self, node: ast.Name) -> Node:
        if node.id in self.scope:
            if (value := self.scope[node.id]) is None:
                raise RejectedError
            return value
        if isinstance(attribute := self._args.get(node.id), Attribute):
            message = f"a formula cannot use `{node.id}`, which is `{brief(attribute.type_text)}`"
            hint = (
                f"compare it, as in `{node.id} == {attribute.choices[0]}`"
                if attribute.choices
                else ""
            )
            self._parsed.reject(node, "wrong-type", message, hint)
        message = (
            f"`{brief(node.id)}` is unbound; expected an argument, a dimension or an earlier value"
        )
        self._parsed.reject(
            node, "unbound-name", message, self._report.suggest(node.id, self.scope)
        )

    def _chain(self, node: ast.BinOp, depth: int) -> Node:
        """Python reads `a + b + c` as `(a + b) + c`, which is no nesting to its author."""
        links = [node]
        while isinstance(first := links[-1].left, ast.BinOp) and type(first.op) in ARITHMETIC:
            links.append(first)
        value = self._number(first, depth)
        for link in reversed(links):
            value = self._arithmetic(link, value, self._number(link.right, depth))
        return value

    def _arithmetic(self, node: ast.BinOp, a: Node, b: Node) -> Node:
        symbol, function = ARITHMETIC[type(node.op)]
        if a.op == b.op == "number":
            try:
                if not math.isnan(folded := function(a.value, b.value)):
                    return self._graph.number(folded)
            except (ArithmeticError, ValueError):
                pass
            self._parsed.reject(node, "wrong-type", f"`{self._parsed.text(node)}` has no value")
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
            message = f"`{self._parsed.text(b)}` is not a value of `{enum.name}`"
            self._parsed.reject(
                b, "unknown-name", message, self._report.suggest(word, enum.choices)
            )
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
            elif any(known in name for known in ARITY):  # `softmax` is no misspelling of `max`.
                hint = f"write it in terms of {quoted(ARITY)}"
            else:
                hint = self._report.suggest(name, ARITY)
            self._parsed.reject(
                function, "unknown-name", f"there is no function `{brief(name)}`", hint
            )
        if len(args) != ARITY[name]:
            message = (
                f"`{name}` takes "
                f"{('one argument', 'two arguments', 'three arguments')[ARITY[name] - 1]}"
            )
            self._parsed.reject(
                function,
                "wrong-type",
                message,
                "use `maximum(a, b)` for two values" if name == "max" else "",
            )
        if name == "where":
            return self._where(args[0], args[1], args[2], depth)
        if name == "present":
            tensor = self._args.get(args[0].id) if isinstance(args[0], ast.Name) else None
            if tensor is None or isinstance(tensor, Attribute) or not tensor.optional:
                message = (
                    f"expected an optional input, but `{self._parsed.text(args[0])}` is not one"
                )
                self._parsed.reject(args[0], "wrong-type", message)
            return graph.leaf("present", tensor.name)
        values = [self._number(arg, depth) for arg in args]
        if name == "dropout":
            self.rates.append((values[1], self._parsed.span(args[1])))
            return graph.apply("dropout", values[0], value=len(self.rates) - 1)
        if name in ("sum", "mean", "max") and values[0].varies != Varies.BY_ELEMENT:
            message = (
                f"`{self._parsed.text(args[0])}` is one value for the whole row, so `{name}` has "
                "nothing to reduce"
            )
            self._parsed.reject(args[0], "wrong-type", message)
        if name == "mean":
            return graph.apply("/", graph.apply("sum", values[0]), graph.leaf("width"))
        return graph.apply(name, *values)
