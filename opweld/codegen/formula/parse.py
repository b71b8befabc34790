"""Read the statements of `compute` into a graph. Nothing in it is evaluated as Python."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce

from ..ir.graph import Kind, Node
from ..ir.ops import Attribute
from ..source.diagnostics import Span, brief
from ..source.names import check_name
from ..source.nodes import Scalar
from ..source.syntax import MAX_EXPRESSION_DEPTH, RejectedError
from .calls import read_call, read_subscript
from .rates import RELATIONS
from .reading import Operand, Reader

_ARITHMETIC: dict[type[ast.operator], tuple[str, Callable[[float, float], float]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("**", lambda a, b: math.pow(a, b) if b < 0 or b > 64 or b % 1 else a**b),
}
_CONSTANTS = {"inf": math.inf, "pi": math.pi}
_ATTRIBUTE_HINTS = {
    "detach": "write `stop_gradient(x)`",
    "shape": "use the dimension's declared name, as in `H`",
    **dict.fromkeys(("float", "half", "to", "astype"), "write `cast(x, T)`, with any dtype"),
    **{name: f"write `{name}`" for name in _CONSTANTS},
}
_HINTS: dict[type, str] = {
    ast.List: "give the parts one by one, as in `concat(a, b)`",
    ast.Tuple: "give the parts one by one, as in `concat(a, b)`",
    ast.LShift: "multiply by a power of 2",
    ast.RShift: "use `//` with a power of 2",
    ast.Attribute: "call a function by its bare name, as in `exp(x)`",
    ast.MatMult: "a formula has no matrix product",
    ast.BitAnd: "use `and`",
    ast.BitOr: "use `or`",
    ast.Invert: "use `not`",
    ast.BitXor: "use `**` for a power",
}


class Parser:
    """Reads one formula. `scope` maps each name to its node, or to None if that has a fault."""

    def __init__(self, reader: Reader, leaves: Mapping[str, Node]) -> None:
        self.scope: dict[str, Node | None] = dict(leaves)
        self.places: dict[str, Span] = {}
        """Where each name was last assigned."""
        self.names: dict[Node, str] = {}
        self._reader = reader
        self._parsed = reader.parsed
        self._f = reader.f
        self._report = reader.parsed.report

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
                targets = getattr(statement, "targets", [None])
                hint = "use `concat(a, b)`" if isinstance(targets[0], ast.Subscript) else ""
                span = self._parsed.span(statement)
                self._report.error(span, "unsupported-expression", message, hint)
                for node in ast.walk(statement):
                    is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
                    if is_stored and isinstance(name := getattr(node, "value", node), ast.Name):
                        self.scope[name.id] = None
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
        f, reader = self._f, self._reader
        if (depth := depth + 1) > MAX_EXPRESSION_DEPTH:
            message = f"the expression nests past the limit of {MAX_EXPRESSION_DEPTH} levels"
            self._parsed.reject(node, "limit", message, "give part of it a name")
        read = partial(self._operand, depth=depth)
        match node:
            case ast.Constant(int() | float() as number) if not isinstance(number, bool):
                return f.number(number if abs(number) < 1e308 else math.inf)
            case ast.Name():
                return self._name(node)
            case ast.UnaryOp(ast.UAdd(), operand):
                return f.convert(read(operand).value, Kind.INT)
            case ast.UnaryOp(ast.USub(), operand):
                value = read(operand).value
                return f.number(-value.value) if value.op == "number" else f("neg", value)
            case ast.UnaryOp(ast.Not(), operand):
                return f("logical_not", reader.condition(read(operand)))
            case ast.BinOp(_, op) if type(op) in _ARITHMETIC:
                return self._chain(node, depth)
            case ast.BoolOp(op, values):
                word = "logical_and" if isinstance(op, ast.And) else "logical_or"
                return self._combine(word, [*map(read, values)])
            case ast.Compare(left, ops, others) if all(type(op) in RELATIONS for op in ops):
                links = zip([left, *others], ops, others, strict=False)
                tests = [self._compare(a, RELATIONS[type(op)], b, depth) for a, op, b in links]
                return self._combine("logical_and", tests)
            case ast.IfExp(test, body, orelse):
                reader.condition(condition := read(test))
                return reader.pointwise("where", [condition, read(body), read(orelse)])
            case ast.Call(ast.Name() as function, args, []):
                return read_call(reader, function, args, read)
            case ast.Subscript(row, index):
                return read_subscript(reader, read(row), index, read)
        culprit = getattr(node, "op", None) or getattr(node, "func", node)
        hint = _hint(node, culprit)
        self._parsed.reject(
            node,
            "unsupported-expression",
            f"`{self._parsed.text(node)}` is not part of the formula language",
            hint,
        )

    def _operand(self, node: ast.expr, depth: int) -> Operand:
        return Operand(self._value(node, depth), node)

    def _combine(self, op: str, operands: list[Operand]) -> Node:
        self._reader.match_widths(operands)
        return reduce(partial(self._f, op), map(self._reader.condition, operands))

    def _name(self, node: ast.Name) -> Node:
        if node.id in self.scope:
            if (value := self.scope[node.id]) is None:
                raise RejectedError
            return value
        if isinstance(attribute := self._reader.args.get(node.id), Attribute):
            message = f"a formula cannot use `{node.id}`, which is `{brief(attribute.type_text)}`"
            hint = (
                f"compare it, as in `{node.id} == {attribute.choices[0]}`"
                if attribute.choices
                else ""
            )
            self._parsed.reject(node, "wrong-type", message, hint)
        if node.id in _CONSTANTS:
            return self._f.number(_CONSTANTS[node.id])
        message = (
            f"`{brief(node.id)}` is unbound; expected an argument, a dimension or an earlier value"
        )
        self._parsed.reject(
            node, "unbound-name", message, self._report.suggest(node.id, self.scope)
        )

    def _chain(self, node: ast.BinOp, depth: int) -> Node:
        """Python reads `a + b + c` as `(a + b) + c`, which is no nesting to its author."""
        links = [node]
        while isinstance(first := links[-1].left, ast.BinOp) and type(first.op) in _ARITHMETIC:
            links.append(first)
        left = self._operand(first, depth)
        for link in reversed(links):
            left = Operand(self._arithmetic(link, left, self._operand(link.right, depth)), link)
        return left.value

    def _arithmetic(self, node: ast.BinOp, a: Operand, b: Operand) -> Node:
        op, function = _ARITHMETIC[type(node.op)]
        if op in ("floor_divide", "remainder"):
            spelling = "floor(a / b)" if op == "floor_divide" else "a - b * floor(a / b)"
            for operand in (a, b):
                self._reader.integer(operand, f"write `{spelling}`")
        if a.value.op == b.value.op == "number":
            try:
                if not math.isnan(folded := function(a.value.value, b.value.value)):
                    return self._f.number(folded)
            except (ArithmeticError, ValueError):
                pass
            self._reader.refuse(node, "{} has no value")
        return self._reader.pointwise(op, [a, b])

    def _compare(self, a: ast.expr, symbol: str, b: ast.expr, depth: int) -> Operand:
        is_free = isinstance(a, ast.Name) and a.id not in self.scope
        enum = self._reader.args.get(ast.unparse(a)) if is_free else None
        if (
            not (isinstance(enum, Attribute) and enum.choices and symbol in ("==", "!="))
            or enum.is_list
            or enum.optional
        ):
            operands = [self._operand(a, depth), self._operand(b, depth)]
            return Operand(self._reader.pointwise(symbol, operands), b)
        word = b.id if isinstance(b, ast.Name) else str(getattr(b, "value", ""))
        if word not in enum.choices:
            message = f"`{self._parsed.text(b)}` is not a value of `{enum.name}`"
            self._parsed.reject(
                b, "unknown-name", message, self._report.suggest(word, enum.choices)
            )
        test = self._f.leaf("is", (enum.name, word))
        return Operand(test if symbol == "==" else self._f("logical_not", test), b)


def _hint(node: ast.AST, culprit: ast.AST) -> str:
    """For syntax that a formula does not have."""
    if isinstance(node, ast.Call) and isinstance(culprit, ast.Name):
        if any(keyword.arg in ("dim", "axis", "keepdim", "keepdims") for keyword in node.keywords):
            return f"a function works along the row and takes no axis, as in `{culprit.id}(x)`"
        return "give arguments by position"
    if isinstance(culprit, ast.Attribute) and culprit.attr in _ATTRIBUTE_HINTS:
        return _ATTRIBUTE_HINTS[culprit.attr]
    return _HINTS.get(type(culprit), "")
