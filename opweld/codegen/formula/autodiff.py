"""Differentiate a formula's graph in reverse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from ..ir.graph import Formula, Graph, Node, Varies, reachable
from ..ir.ops import Tensor
from .functions import ELEMENTWISE, power

_KEEP_ZEROS = ("+", "-", "neg", "sum", "abs", "relu", "dropout")
"""Their gradient is zero where the incoming one is, and where they do not choose their argument."""


class _Cotangent(NamedTuple):
    """A node's gradient, or one use's part of it."""

    value: Node
    guard: frozenset[Node] = frozenset()
    """It counts only where all these conditions hold. Elsewhere its branch was not chosen, and
    `value` may be anything, since that branch's slope may be infinite or NaN."""
    masked: bool = True
    """`value` is already zero wherever the guard fails."""


class ReversePass:
    def __init__(self, formula: Formula, incoming: list[Tensor]) -> None:
        self._graph: Graph = formula.graph
        self._parts: dict[Node, list[tuple[_Cotangent, bool]]] = defaultdict(list)
        """Each node's cotangents so far, and whether each has a value for every element."""
        # An output that got no gradient is a branch that was not chosen. At least one got one.
        self._any_given = {frozenset([self._graph.leaf("present", grad.name)]) for grad in incoming}
        for grad in incoming:
            role = formula.roles[grad.name]
            guard = [self._graph.leaf("present", grad.name)] if grad.optional else []
            cotangent = _Cotangent(self._graph.tensor(grad.name, role), frozenset(guard))
            output = formula.results[grad.name.removesuffix("_grad")]
            self._parts[output].append((cotangent, role == "full"))

    def run(self) -> dict[Node, Node]:
        """The gradient of each node that has one."""
        adjoints = {}
        for node in reversed(reachable(self._parts)):
            if node.varies == Varies.BY_CALL or node.is_condition or not self._parts[node]:
                continue
            total = self._total(node)
            adjoints[node] = total.value if node.args else self._where(total, frozenset())
            for arg, value, chosen in self._pull_back(node, total.value):
                guard = total.guard if chosen is None else total.guard | {chosen}
                masked = total.masked and node.op in _KEEP_ZEROS
                part = _Cotangent(value, guard, masked)
                self._parts[arg].append((part, node.varies == Varies.BY_ELEMENT))
        return adjoints

    def _total(self, node: Node) -> _Cotangent:
        direct: list[_Cotangent] = []
        along_row: list[_Cotangent] = []
        for part, by_element in self._parts[node]:
            (along_row if by_element and node.varies == Varies.BY_ROW else direct).append(part)
        if along_row:
            direct.append(self._sum_along_row(self._add(along_row)))
        return self._add(direct)

    def _add(self, parts: list[_Cotangent]) -> _Cotangent:
        """The sum counts wherever any of its terms does."""
        apply = self._graph.apply
        common = frozenset.intersection(*(part.guard for part in parts))
        value = reduce(partial(apply, "+"), (self._where(part, common) for part in parts))
        rests = list(dict.fromkeys(part.guard - common for part in parts))
        if not self._one_always_holds(rests):
            common |= {reduce(partial(apply, "or"), map(self._all, rests))}
        return _Cotangent(value, common, all(part.masked for part in parts))

    def _one_always_holds(self, guards: list[frozenset[Node]]) -> bool:
        lone = {condition for guard in guards if len(guard) == 1 for condition in guard}
        return (
            not all(guards)
            or self._any_given.issubset(guards)
            or any(condition.op == "not" and condition.args[0] in lone for condition in lone)
        )

    def _sum_along_row(self, part: _Cotangent) -> _Cotangent:
        """The sum counts in the rows where any element does."""
        apply = self._graph.apply
        guard = frozenset(
            condition for condition in part.guard if condition.varies != Varies.BY_ELEMENT
        )
        value = self._sum(self._where(part, guard))
        if inside := part.guard - guard:
            guard |= {apply(">", apply("sum", apply("where", self._all(inside), 1, 0)), 0)}
        return _Cotangent(value, guard, masked=False)

    def _where(self, part: _Cotangent, kept: frozenset[Node]) -> Node:
        """Its value, with zeros wherever one of its conditions fails, apart from those `kept`."""
        if part.masked or not (conditions := part.guard - kept):
            return part.value
        return self._graph.apply("where", self._all(conditions), part.value, 0)

    def _all(self, conditions: frozenset[Node]) -> Node:
        ordered = sorted(conditions, key=lambda node: node.index)
        return reduce(partial(self._graph.apply, "and"), ordered)

    def _sum(self, value: Node) -> Node:
        """A sum along the row. Per-row factors go outside, so that it need not wait for them."""
        apply = self._graph.apply
        if value.varies != Varies.BY_ELEMENT:
            return apply("*", value, self._graph.leaf("width"))
        outside: list[tuple[str, Node]] = []
        while value.op in ("*", "/") and min(arg.varies for arg in value.args) != Varies.BY_ELEMENT:
            left, right = value.args
            if right.varies == Varies.BY_ELEMENT and value.op == "/":
                break
            inner, factor = (right, left) if right.varies == Varies.BY_ELEMENT else (left, right)
            outside.append((value.op, factor))
            value = inner
        return reduce(
            lambda total, step: apply(step[0], total, step[1]),
            reversed(outside),
            apply("sum", value),
        )

    def _pull_back(self, node: Node, g: Node) -> Iterator[tuple[Node, Node, Node | None]]:
        """Each argument, its part of `g`, and the condition under which `node` chose it."""
        apply = self._graph.apply
        a, b = (*node.args, node, node)[:2]
        match node.op:
            case "where":
                yield b, g, a
                yield node.args[2], g, apply("not", a)
            case "minimum" | "maximum":  # A tie is shared equally.
                part = apply("where", apply("==", a, b), apply("*", g, 0.5), g)
                reaches = "<=" if node.op == "minimum" else ">="
                yield a, part, apply(reaches, a, b)
                yield b, part, apply(reaches, b, a)
            case "max":
                is_largest = apply("==", a, node)
                ties = apply("sum", apply("where", is_largest, 1, 0))
                yield a, apply("/", g, ties), is_largest
            case "relu":  # A NaN is passed on, as it is in the forward.
                yield a, ELEMENTWISE["relu"](apply, a, node, g), apply("not", apply("<=", a, 0))
            case "dropout":
                kept = apply("!=", apply("dropout", 1, value=node.value), 0)
                yield a, apply("dropout", g, value=node.value), kept
            case _:
                yield from ((arg, value, None) for arg, value in self._chain(node, g))

    def _chain(self, node: Node, g: Node) -> Iterator[tuple[Node, Node]]:
        """The chain rule, for a function that chooses nothing."""
        apply = self._graph.apply
        where, times, over = (partial(apply, op) for op in ("where", "*", "/"))
        a, b = (*node.args, node, node)[:2]
        match node.op:
            case "+" | "-":
                yield a, g
                yield b, g if node.op == "+" else times(g, -1)
            case "*" if a is b:
                yield a, times(a, times(g, 2))
            case "*":
                yield a, times(g, b)
                yield b, times(g, a)
            case "/":
                yield a, over(g, b)
                yield b, times(over(times(g, node), b), -1)
            case "pow":
                lower = self._graph.number(b.value - 1) if b.op == "number" else apply("-", b, 1)
                slope = times(b, power(self._graph, a, lower))
                yield a, times(g, slope if b.op == "number" else where(apply("==", b, 0), 0, slope))
                yield b, times(g, where(apply("==", a, 0), 0, times(node, apply("log", a))))
            case "sum":
                yield a, g
            case "neg":
                yield a, times(g, -1)
            case name if name in ELEMENTWISE:
                yield a, ELEMENTWISE[name](apply, a, node, g)
