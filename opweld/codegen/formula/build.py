"""Make typed nodes. The caller has checked that the operands' kinds and widths suit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from ..ir.graph import Graph, Kind, Node
from ..ir.sizes import ZERO, Size
from .functions import FUNCTIONS

_TYPES = {Kind.BOOL: bool, Kind.INT: int, Kind.FLOAT: float}
_KINDS = {python: kind for kind, python in _TYPES.items()}
_LEAST_KINDS = {"float": Kind.FLOAT, "logic": Kind.BOOL}


class Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(self, op: str, *operands: Node | float) -> Node:
        """A pointwise function, `where`, a power or a number."""
        args = [arg if isinstance(arg, Node) else self.number(arg) for arg in operands]
        if op == "number":
            return args[0]
        if op == "**":
            return self._power(*args)
        if op == "where":
            return self._where(*args)
        types = FUNCTIONS[op].types
        kind = max(_LEAST_KINDS.get(types, Kind.INT), *(arg.kind for arg in args))
        args = [self.convert(arg, kind) for arg in args]
        if types == "logic" and (known := self._decide(op, args)):
            return known
        return self.pointwise(op, args, Kind.BOOL if types == "comparison" else kind)

    def pointwise(self, op: str, args: Sequence[Node], kind: Kind, value: object = None) -> Node:
        width = next((arg.width for arg in args if arg.width is not None), None)
        return self.graph.node(op, tuple(args), kind, value, width)

    def number(self, value: float) -> Node:
        if type(value) is int and not -(2**63) < value < 2**63:
            value = float(value)
        return self.graph.node("number", (), _KINDS[type(value)], value)

    def zero(self, kind: Kind) -> Node:
        return self.number(_TYPES[kind]())

    def size(self, size: Size) -> Node:
        if not size.terms:
            return self.number(size.constant)
        return self.graph.node("size", (), Kind.INT, size)

    def leaf(self, op: str, value: object, kind: Kind = Kind.BOOL) -> Node:
        return self.graph.node(op, (), kind, value)

    def place(self, name: str, kind: Kind) -> Node:
        """A parameter of attention's functors. The batch and the head stay for a whole tile."""
        return self.graph.node("place", (), kind, name, by_row=name not in ("b", "h"))

    def tensor(self, name: str, kind: Kind, width: Size | None, op: str = "tensor") -> Node:
        return self.graph.node(op, (), kind, name, width, by_row=True)

    def convert(self, node: Node, kind: Kind) -> Node:
        """Promote a value, unless it has at least that kind."""
        if node.kind >= kind:
            return node
        if node.op == "number":
            return self.number(_TYPES[kind](node.value))
        if node.kind == Kind.BOOL:
            return self._where(node, self.number(_TYPES[kind](1)), self.zero(kind))
        if node.op == "where" and all(arg.op == "number" for arg in node.args[1:]):
            return self._where(node.args[0], *(self.convert(arg, kind) for arg in node.args[1:]))
        return self.pointwise("to_float", [node], kind)

    def spread(self, node: Node, width: Size | None) -> Node:
        """The same value in every column, unless it has columns already."""
        if width is None or node.width is not None:
            return node
        return self.graph.node("spread", (node,), node.kind, width=width)

    def columns(self, width: Size) -> Node:
        return self.graph.node("columns", (), Kind.INT, width, width)

    def reduce(self, op: str, node: Node) -> Node:
        node = self.convert(node, Kind.FLOAT if op.startswith("exp") else Kind.INT)
        return self.graph.node(op, (node,), Kind.INT if op == "argmax" else node.kind, node.width)

    def slice(self, node: Node, start: Size, step: int, width: Size) -> Node:
        if (start, step, width) == (ZERO, 1, node.width):
            return node
        if node.width is None or node.op == "spread":
            return self.spread(node if node.width is None else node.args[0], width)
        return self.graph.node("slice", (node,), node.kind, (start, step), width)

    def pad(self, node: Node, start: Size, step: int, width: Size) -> Node:
        """A row of zeros, of which `node` is that slice."""
        return self.graph.node("pad", (node,), node.kind, (start, step), width)

    def join(self, op: str, parts: Sequence[Node]) -> Node:
        """`concat` or `interleave`."""
        kind = max(part.kind for part in parts)
        widths = [part.width or ZERO for part in parts]
        width = sum(widths, ZERO) if op == "concat" else widths[0] * 2
        args = tuple(self.convert(part, kind) for part in parts)
        return self.graph.node(op, args, kind, width=self.graph.facts.simplest(width))

    def gather(self, node: Node, column: Node) -> Node:
        """One column. Outside the row it is any value, and touches no memory."""
        if node.width is None or node.op == "spread":
            return node if node.width is None else node.args[0]
        return self.graph.node("gather", (node, column), node.kind)

    def dropout(self, node: Node, stream: int) -> Node:
        return self.pointwise("dropout", [self.convert(node, Kind.FLOAT)], Kind.FLOAT, stream)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        """The same operation, on other arguments of the same types."""
        by_row = node.varies > 0
        return self.graph.node(node.op, tuple(args), node.kind, node.value, node.width, by_row)

    def _where(self, condition: Node, yes: Node, no: Node) -> Node:
        kind = max(yes.kind, no.kind)
        yes, no = self.convert(yes, kind), self.convert(no, kind)
        if condition.op == "number":
            return yes if condition.value else no
        if kind == Kind.BOOL and no.op == "number" and not no.value:
            both = self("logical_and", condition, yes)
            return self.spread(both, condition.width or yes.width)
        return self.pointwise("where", [condition, yes, no], kind)

    def _decide(self, op: str, args: list[Node]) -> Node | None:
        """The value of a logical operation that has a constant operand."""
        for constant, other in zip(args, reversed(args), strict=True):
            if constant.op == "number":
                if op == "logical_not":
                    return self.number(not constant.value)
                return constant if constant.value == (op == "logical_or") else other
        return None

    def _power(self, base: Node, exponent: Node) -> Node:
        """Small whole powers and square roots need no `pow`, which is many times slower."""
        value = exponent.value if exponent.op == "number" else None
        base = self.convert(base, max(exponent.kind, Kind.INT))
        if value in (0.5, -0.5):
            return self("sqrt" if value > 0 else "rsqrt", base)
        if value not in (-4, -3, -2, -1, 0, 1, 2, 3, 4):
            return self("pow", base, exponent)
        if value == 0:
            return self.spread(self.convert(self.number(1), base.kind), base.width)
        if value < 0:
            base = self.convert(base, Kind.FLOAT)
        product = reduce(partial(self, "*"), [base] * int(abs(value)))
        return product if value > 0 else self("/", 1, product)
