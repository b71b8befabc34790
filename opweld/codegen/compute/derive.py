"""`backward: auto`: differentiate a formula in reverse.

The gradient saves the inputs that it reads and nothing else, and computes the forward's values
again. In a kernel bound by memory that is free, where saving them would not be.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from .. import backward
from ..diagnostics import Span
from ..ir import Gradient, Op, Tensor
from ..names import Namespace
from .entry import is_mask, module_of
from .graph import Formula, Graph, Node, Varies, reachable
from .parse import power


class _Share(NamedTuple):
    """One use's part of a node's gradient."""

    value: Node
    along_row: bool
    """The use was for each element, so a per-row node takes the sum."""
    sources: frozenset[str]
    """The incoming gradients that it comes from."""


def derive(op: Op, span: Span, names: Namespace) -> Gradient:
    formula = op.formula
    assert formula is not None
    incoming = backward.incoming_gradients(op)
    roles = {
        **formula.roles,
        **{each.name: formula.roles[each.name.removesuffix("_grad")] for each in incoming},
    }
    formula = replace(formula, roles=roles)
    adjoints = _Sweep(formula, incoming).run()

    # Inputs with one gradient share one output, and one that only passes through needs none.
    passed = {
        (formula.graph.tensor(each.name, roles[each.name]), each.type_text): each.name
        for each in incoming
        if not each.optional
    }
    owners: dict[tuple[Node, str], list[Tensor]] = {}
    sources = {}
    for tensor in (each for each in op.inputs if not is_mask(each)):
        leaf = formula.graph.tensor(tensor.name, roles[tensor.name])
        key = (adjoints.get(leaf) or formula.graph.number(0), tensor.type_text)
        if key not in passed:
            owners.setdefault(key, []).append(tensor)
        sources[tensor.name] = f"{owners[key][0].name}_grad" if key in owners else passed[key]
    results = {f"{group[0].name}_grad": value for (value, _), group in owners.items()}
    outputs = tuple(
        backward.gradient_output(f"{group[0].name}_grad", group) for group in owners.values()
    )
    for tensor in (*incoming, *outputs):
        names.claim(tensor.name, "a gradient", span)

    read = {node.value for node in reachable(results.values()) if node.op in ("tensor", "present")}
    saves = dict.fromkeys(each.name for each in op.inputs if each.name in read)
    labels = {
        value: f"d_{formula.names[node]}"
        for node, value in adjoints.items()
        if node in formula.names and value.args
    }
    roles |= {each.name: roles[each.gradient_of[0]] for each in outputs}
    module = module_of(op.name)
    lowered = replace(
        backward.lower(op, saves, incoming, outputs),
        name=f"{op.name}_grad",
        span=span,
        kernel=f"{module}.backward",
        reference=f"{module}.reference_grad",
        formula=replace(formula, results=results, names={**labels, **formula.names}),
    )
    return Gradient(lowered, tuple(saves), tuple(sources.items()))


class _Sweep:
    def __init__(self, formula: Formula, incoming: list[Tensor]) -> None:
        self._graph: Graph = formula.graph
        self._always = frozenset(each.name for each in incoming)
        self._shares: dict[Node, list[_Share]] = defaultdict(list)
        for grad in incoming:
            role = formula.roles[grad.name]
            share = _Share(
                self._graph.tensor(grad.name, role), role == "full", frozenset([grad.name])
            )
            self._shares[formula.results[grad.name.removesuffix("_grad")]].append(share)

    def run(self) -> dict[Node, Node]:
        """The gradient of each node that has one."""
        adjoints = {}
        for node in reversed(reachable(self._shares)):
            if node.varies == Varies.BY_CALL or node.is_condition or not self._shares[node]:
                continue
            sources = frozenset().union(*(share.sources for share in self._shares[node]))
            adjoints[node] = total = self._total(node, sources if node.args else self._always)
            for arg, value in self._chain(node, total):
                self._shares[arg].append(_Share(value, node.varies == Varies.BY_ELEMENT, sources))
        return adjoints

    def _total(self, node: Node, sources: frozenset[str]) -> Node:
        add = partial(self._graph.apply, "+")
        direct: list[Node] = []
        along_row: list[Node] = []
        for share in self._shares[node]:
            value = share.value
            if share.sources != sources and value.args:
                # An output with no gradient adds nothing. As a factor of 0, it could add 0 * inf.
                given = (self._graph.leaf("present", name) for name in sorted(share.sources))
                value = self._graph.apply(
                    "where", reduce(partial(self._graph.apply, "or"), given), value, 0
                )
            (along_row if share.along_row and node.varies == Varies.BY_ROW else direct).append(
                value
            )
        if along_row:
            direct.append(self._sum(reduce(add, along_row)))
        return reduce(add, direct)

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

    def _chain(self, node: Node, g: Node) -> Iterator[tuple[Node, Node]]:
        """Each argument's share of `g`, the gradient of `node`."""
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
            case "where":
                yield b, where(a, g, 0)
                yield node.args[2], where(a, 0, g)
            case "minimum" | "maximum":
                tie = where(apply("==", a, b), times(g, 0.5), 0)
                wins = "<" if node.op == "minimum" else ">"
                yield a, where(apply(wins, a, b), g, tie)
                yield b, where(apply(wins, b, a), g, tie)
            case "max":  # Ties share alike.
                is_largest = apply("==", a, node)
                yield a, where(is_largest, over(g, apply("sum", where(is_largest, 1, 0))), 0)
            case "sum":
                yield a, g
            case "dropout":
                yield a, apply("dropout", g, value=node.value)
            case "neg":
                yield a, times(g, -1)
            case "abs":
                yield a, where(apply(">", a, 0), g, where(apply("<", a, 0), times(g, -1), 0))
            case "exp":
                yield a, times(g, node)
            case "log":
                yield a, over(g, a)
            case "sqrt":
                yield a, over(times(g, 0.5), node)
            case "rsqrt":
                yield a, times(times(times(times(g, node), node), node), -0.5)
            case "tanh":
                yield a, times(g, apply("-", 1, times(node, node)))
            case "sigmoid":
                yield a, times(g, times(node, apply("-", 1, node)))
            case "erf":
                yield (
                    a,
                    times(
                        times(g, apply("exp", apply("neg", times(a, a)))), 2 / math.sqrt(math.pi)
                    ),
                )
            case "relu" | "gelu" | "silu":
                yield a, apply(f"{node.op}_gradient", a, g)
