"""Transpose the tangents of a formula, which gives its gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import NamedTuple

from ..ir.graph import REDUCTIONS, Kind, Node, Varies, reachable
from ..ir.sizes import ZERO, Size
from .build import Builder
from .functions import FUNCTIONS

_MOST_TERMS = 8


class Cotangent(NamedTuple):
    """A node's gradient, or one use's part of it."""

    value: Node
    guard: frozenset[Node] = frozenset()
    """It counts only where all these conditions hold. Elsewhere its branch was not chosen, and
    `value` may be anything, since that branch's slope may be infinite or NaN."""
    masked: bool = True
    """`value` is already zero wherever the guard fails."""


class Transposition:
    def __init__(
        self, f: Builder, seeds: Iterable[tuple[Node, Cotangent]], given: set[Node]
    ) -> None:
        """At least one of the conditions in `given` holds."""
        self._f = f
        self._parts: dict[Node, list[Cotangent]] = defaultdict(list)
        for tangent, cotangent in seeds:
            self._parts[tangent].append(cotangent)
        self._any_given = {frozenset([condition]) for condition in given}
        self._nodes = reachable(self._parts)
        self._linear: set[Node] = set()
        for node in self._nodes:
            if node.op == "tangent" or not self._linear.isdisjoint(node.args):
                self._linear.add(node)
        self._known = len(f.graph)

    def run(self) -> dict[Node, Node]:
        """The cotangent of each tangent."""
        found = {}
        for node in reversed(self._nodes):
            if node in self._linear and self._parts[node]:
                total = self._add(self._parts[node])
                found[node] = total.value if node.args else self._where(total, frozenset())
                for arg, part in self._pull_back(node, total):
                    self._parts[arg].append(part)
        return found

    def _pull_back(self, node: Node, g: Cotangent) -> Iterator[tuple[Node, Cotangent]]:
        f, (value, guard, masked) = self._f, g
        a, b = (*node.args, node, node)[:2]
        match node.op:
            case "tangent":
                pass
            case "+":
                yield from ((a, g), (b, g))
            case "neg":
                yield a, g._replace(value=f("*", value, -1))
            case "*" | "/":
                yield a, Cotangent(f(node.op, value, b), guard, masked=False)
            case "where":
                yield b, Cotangent(value, guard | {a}, masked=False)
            case "sum":
                yield a, g
            case "spread":
                yield a, self._sum_along_row(g, _width(node))
            case "dropout":
                one, spread = (f.spread(x, node.width) for x in (f.number(1.0), value))
                kept = f("!=", f.dropout(one, node.value), 0)
                yield a, Cotangent(f.dropout(spread, node.value), guard | {kept}, masked)
            case "gather":
                chosen = f("==", f.columns(_width(a)), b)
                yield a, Cotangent(value, guard | {chosen}, masked=False)
            case "slice":
                yield a, self._padded(g, node)
            case "pad":
                yield a, self._sliced(g, node.value[0], node.value[1], _width(a))
            case "concat" | "interleave":
                start, step = ZERO, 1 if node.op == "concat" else 2
                for part in node.args:
                    yield part, self._sliced(g, start, step, _width(part))
                    start += _width(part) if step == 1 else 1
            case op if op in FUNCTIONS and FUNCTIONS[op].linear:
                yield b, Cotangent(f(op, a, value), guard, masked and op == "abs_gradient")
            case op:
                raise AssertionError(f"a JVP rule uses `{op}`, which is not linear")

    def _sliced(self, g: Cotangent, start: Size, step: int, width: Size) -> Cotangent:
        def part(node: Node) -> Node:
            return node if node.width is None else self._f.slice(node, start, step, width)

        ordered = sorted(g.guard, key=lambda node: node.index)
        return Cotangent(part(g.value), frozenset(map(part, ordered)), g.masked)

    def _padded(self, g: Cotangent, part: Node) -> Cotangent:
        """The columns outside a slice were not chosen."""
        f, per_row = self._f, _per_row(g.guard)

        def padded(node: Node) -> Node:
            start, step = part.value
            return f.pad(f.spread(node, part.width), start, step, _width(part.args[0]))

        inside = padded(self._all(g.guard - per_row))
        masked = g.masked or not per_row
        value = self._where(g, per_row)
        return Cotangent(padded(value), per_row | {inside}, masked)

    def _add(self, parts: list[Cotangent]) -> Cotangent:
        """The sum counts wherever any of its terms does."""
        f = self._f
        common = frozenset.intersection(*(part.guard for part in parts))
        value = reduce(partial(f, "+"), (self._where(part, common) for part in parts))
        rests = list(dict.fromkeys(part.guard - common for part in parts))
        masked = all(part.masked for part in parts) or not common
        if not self._one_always_holds(rests):
            common |= {reduce(partial(f, "logical_or"), map(self._all, rests))}
        return Cotangent(value, common, masked)

    def _one_always_holds(self, guards: list[frozenset[Node]]) -> bool:
        lone = {condition for guard in guards if len(guard) == 1 for condition in guard}
        return (
            not all(guards)
            or self._any_given.issubset(guards)
            or any(test.op == "logical_not" and test.args[0] in lone for test in lone)
        )

    def _sum_along_row(self, part: Cotangent, width: Size) -> Cotangent:
        """The sum counts in the rows where any element does."""
        f, guard = self._f, _per_row(part.guard)
        value = self._sum(self._where(part, guard), width)
        if inside := part.guard - guard:
            count = f.reduce("sum", f.convert(self._all(inside), Kind.FLOAT))
            guard |= {f(">", count, 0)}
        return Cotangent(value, guard, masked=False)

    def _where(self, part: Cotangent, kept: frozenset[Node]) -> Node:
        """Its value, with zeros wherever one of its conditions fails, apart from those `kept`."""
        if part.masked or not (conditions := part.guard - kept):
            return part.value
        return self._f("where", self._all(conditions), part.value, 0.0)

    def _all(self, conditions: frozenset[Node]) -> Node:
        ordered = sorted(conditions, key=lambda node: node.index)
        return reduce(partial(self._f, "logical_and"), ordered, self._f.number(True))

    def _sum(self, value: Node, width: Size, terms: int = _MOST_TERMS) -> Node:
        """A sum along the row. Per-row factors go outside, so that it need not wait for them."""
        f = self._f
        if value.width is None:
            return f("*", value, f.size(width))
        outside: list[tuple[str, Node]] = []
        while value.op in ("*", "/") and any(arg.width is None for arg in value.args):
            left, right = value.args
            if right.width and value.op == "/":
                break
            inner, factor = (right, left) if right.width else (left, right)
            outside.append((value.op, factor))
            value = inner
        if terms > 1 and value.op == "+" and self._waits(value):
            total = f("+", *(self._sum(arg, width, terms // 2) for arg in value.args))
        elif terms > 1 and _is_switched_by_row(value) and self._waits(value):
            test, term, zero = value.args
            total = f("where", test, self._sum(term, width, terms - 1), zero)
        else:
            total = f.reduce("sum", value)
        return reduce(lambda total, step: f(step[0], total, step[1]), reversed(outside), total)

    def _waits(self, value: Node) -> bool:
        """Whether it needs another of the gradient's own sums."""
        nodes = reachable([value])
        return any(node.op in REDUCTIONS and node.index >= self._known for node in nodes)


def _is_switched_by_row(node: Node) -> bool:
    if node.op != "where":
        return False
    test, _, other = node.args
    return test.width is None and other.op == "number" and other.value == 0


def _per_row(guard: frozenset[Node]) -> frozenset[Node]:
    return frozenset(test for test in guard if test.varies != Varies.BY_ELEMENT)


def _width(node: Node) -> Size:
    assert node.width is not None
    return node.width
