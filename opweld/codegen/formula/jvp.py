"""Differentiate a formula's graph forwards. `transpose` turns the result into a gradient."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial, reduce

from ..ir.graph import Kind, Node, reachable
from .build import Builder
from .functions import FUNCTIONS

_LINEAR = ("sum", "slice", "pad", "spread", "dropout")


class MissingRuleError(Exception):
    """A function has no derivative by one of its arguments."""


def jvp(f: Builder, roots: Iterable[Node], given: Mapping[Node, Node]) -> dict[Node, Node]:
    """The tangent of each node that has one, given those of some leaves. Each is linear in those,
    and has columns exactly if its node has."""
    tangents = dict(given)
    for node in reachable(roots):
        if node.kind == Kind.FLOAT and any(arg in tangents for arg in node.args):
            terms = _terms(f, node, [tangents.get(arg) for arg in node.args])
            if nonzero := [term for term in terms if term.op != "number"]:
                tangents[node] = reduce(partial(f, "+"), nonzero)
    return tangents


def _terms(f: Builder, node: Node, tangents: list[Node | None]) -> Iterator[Node]:
    a, t = node.args[0], tangents[0]
    if node.op in ("concat", "interleave"):
        zeros = (f.spread(f.number(0.0), arg.width) for arg in node.args)
        yield f.join(node.op, [t or zero for t, zero in zip(tangents, zeros, strict=True)])
    elif node.op == "where":
        for t, chosen in zip(tangents[1:], (a, f("logical_not", a)), strict=True):
            yield from [f("where", chosen, f.spread(t, node.width), 0.0)] if t else []
    elif node.op == "*" and t and a is node.args[1]:
        yield f("*", f("*", t, a), 2)
    elif function := FUNCTIONS.get(node.op):
        for position, (rule, t) in enumerate(zip(function.jvp, tangents, strict=True)):
            if t and rule is None:
                raise MissingRuleError(f"`{node.op}` has no derivative by argument {position + 1}")
            if t and rule:
                yield rule(f, f.spread(t, node.width), node, *node.args)
    elif t:
        yield _tangent(f, node, a, t)


def _tangent(f: Builder, node: Node, a: Node, t: Node) -> Node:
    match node.op:
        case op if op in _LINEAR:
            return f.rebuild(node, [t])
        case "cast":  # It rounds, unless its dtype turns out to be an integer in this call.
            return f("where", f.leaf("is_float", node.value), t, 0.0) if node.value.either else t
        case "gather":
            return _at(f, t, node.args[1])
        case "exp_shift":  # Whatever reads it is the same for any shift.
            return f.number(0.0)
        case "exp_sum":
            return f.reduce("sum", f("*", t, f("exp", f("-", a, f.reduce("exp_shift", a)))))
        case "max" | "min":  # A tie is shared equally.
            is_extreme = f("==", a, node)
            ties = f.reduce("sum", f.convert(is_extreme, Kind.FLOAT))
            return f("/", f.reduce("sum", f("where", is_extreme, t, 0.0)), ties)
    raise MissingRuleError(f"`{node.op}` has no derivative")


def _at(f: Builder, tangent: Node, column: Node) -> Node:
    """One column of a tangent, taken as early as it can be.

    The gradient of a per-row value on the way then needs no sum along the row.
    """
    nodes = reachable([tangent])
    linear = {node for node in nodes if node.op == "tangent"}
    found: dict[Node, Node] = {}
    for node in nodes:
        if not linear.isdisjoint(node.args):
            linear.add(node)
        if node in linear and node.width and (node.op in FUNCTIONS or node.op == "where"):
            found[node] = f(node.op, *(found[arg] for arg in node.args))
        else:
            found[node] = f.gather(node, column)
    return found[tangent]
