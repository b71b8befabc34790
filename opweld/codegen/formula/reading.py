"""What the readers of a formula's statements, calls and slices share."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add, mul, sub
from typing import NamedTuple, NoReturn

from ..ir.graph import Kind, Node, Varies, reachable
from ..ir.ops import Op
from ..ir.sizes import Atom, Size
from ..source.diagnostics import Span
from ..source.syntax import Parsed
from . import rates
from .build import Builder

_MAX_SIZE_NODES = 64
_MAX_SIZE_LENGTH = 300


class Condition(NamedTuple):
    """What a call must meet for the formula to have a value."""

    rule: str
    means: str
    span: Span


class Operand(NamedTuple):
    value: Node
    tree: ast.expr


class Reader:
    def __init__(self, parsed: Parsed[ast.Module], op: Op, f: Builder, width: Size) -> None:
        self.parsed, self.op, self.f = parsed, op, f
        self.facts = f.graph.facts
        self.width = width
        """That of the input which gives the rows."""
        self.args: Mapping[str, object] = {arg.name: arg for arg in op.args}
        self.rates: list[tuple[Node, Span]] = []
        self.conditions: list[Condition] = []

    def refuse(self, tree: ast.expr, message: str, hint: str = "") -> NoReturn:
        """Report a wrong type. `{}` in the message stands for the tree's text."""
        text = message.replace("{}", f"`{self.parsed.text(tree)}`", 1)
        self.parsed.reject(tree, "wrong-type", text, hint)

    def condition(self, operand: Operand) -> Node:
        if operand.value.kind != Kind.BOOL:
            message = "expected a condition, but {} is a number"
            self.refuse(operand.tree, message, "compare it, as in `x != 0`")
        return operand.value

    def integer(self, operand: Operand, hint: str) -> Node:
        if operand.value.kind == Kind.FLOAT:
            self.refuse(operand.tree, "expected an integer, but {} is floating-point", hint)
        return self.f.convert(operand.value, Kind.INT)

    def row(self, operand: Operand, consequence: str, hint: str = "") -> Size:
        """The width of a value that must have columns."""
        if operand.value.width is None:
            self.refuse(
                operand.tree, f"{{}} is one value for the whole row, so {consequence}", hint
            )
        return operand.value.width

    def pointwise(self, op: str, operands: Sequence[Operand]) -> Node:
        self.match_widths(operands)
        return self.f(op, *(operand.value for operand in operands))

    def match_widths(self, operands: Sequence[Operand]) -> None:
        if len({operand.value.width for operand in operands} - {None}) < 2:
            return
        rows = [(self.parsed.text(tree), value.width, tree) for value, tree in operands]
        first = next(((text, width) for text, width, _ in rows if width), None)
        for text, width, tree in rows:
            if first and width and not self.match(first, (text, width), self.parsed.span(tree)):
                is_one = self.facts.at_most(width, 1) or self.facts.at_most(first[1], 1)
                hint = "one column is read as `v[0]`" if is_one else "slice one, as in `v[:n]`"
                self.refuse(tree, f"{{}} is {width} wide, and `{first[0]}` is {first[1]}", hint)

    def match(self, a: tuple[str, Size], b: tuple[str, Size], span: Span) -> bool:
        """Whether two named widths can be equal. If only a call can tell, it is made to."""
        if self.facts.differ(a[1], b[1]):
            return False
        if not self.facts.equal(a[1], b[1]):
            rule = f"{a[1]} == {b[1]}"
            means = f"`{a[0]}` and `{b[0]}` to have one width ({rule})"
            self.conditions.append(Condition(rule, means, span))
            self.facts.assume_equal(a[1], b[1])
        return True

    def size(self, operand: Operand) -> Size:
        """An integer that is known before the kernel runs."""
        value = self.integer(operand, "use `//` to divide sizes")
        if value.varies != Varies.BY_CALL:
            hint = "use `where(columns(v) < n, v, 0)` for a bound that changes by row"
            self.refuse(operand.tree, "a bound must come from sizes and attributes, not {}", hint)
        nodes, sizes = reachable([value]), dict[Node, Size]()
        for node in nodes[:_MAX_SIZE_NODES]:
            if node.kind == Kind.INT:
                sizes[node] = self._size(node, sizes, operand.tree)
                self.check_length(sizes[node], operand.tree)
        if value not in sizes:
            self.parsed.reject(operand.tree, "limit", "this bound has too many terms")
        return sizes[value]

    def check_length(self, size: Size, tree: ast.expr) -> None:
        if len(str(size)) > _MAX_SIZE_LENGTH:
            message = f"this width takes more than the limit of {_MAX_SIZE_LENGTH} characters"
            self.parsed.reject(tree, "limit", message, "bound its terms under `require`")

    def _size(self, node: Node, known: Mapping[Node, Size], tree: ast.expr) -> Size:
        args = [known[arg] for arg in node.args if arg in known]
        match node.op:
            case "number" | "size":
                return Size.of(node.value)
            case "neg":
                return args[0] * -1
            case "+" | "-" | "*":
                return reduce({"+": add, "-": sub, "*": mul}[node.op], args)
            case "minimum" | "maximum":
                return reduce(getattr(self.facts, node.op), args)
            case "floor_divide" | "remainder":
                if not self.facts.at_most(1, args[1]):
                    rule = f"{args[1]} != 0"
                    self.conditions.append(Condition(rule, "", self.parsed.span(tree)))
                return args[0] // args[1] if node.op == "floor_divide" else args[0] % args[1]
            case "where" if _is_structural(node.args[0]):
                test = ast.unparse(rates.as_tree(node.args[0]))
                return Size.of(Atom(f"({args[0]} if ({test}) else {args[1]})", "integer"))
        hint = "use `+ - * // %`, `minimum`, `maximum` and `if` on sizes and `int` attributes"
        self.refuse(tree, "{} cannot be a bound", hint)


def _is_structural(test: Node) -> bool:
    """Whether a plan can decide it. A float attribute may change without a new plan."""
    attributes = (node for node in reachable([test]) if node.op == "attribute")
    return rates.is_simple(test) and all(node.kind == Kind.BOOL for node in attributes)
