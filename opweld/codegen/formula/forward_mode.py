"""The tangents of a formula's results, as values that a kernel can compute."""

from __future__ import annotations

from collections.abc import Mapping

from ..ir.graph import Formula, Kind, Node, reachable
from .build import Builder
from .functions import FUNCTIONS
from .jvp import jvp


def tangents_of(formula: Formula, given: Mapping[str, str]) -> dict[str, Node]:
    """The tangent of each result. `given` names the tensor that holds each input's."""
    f, widths = Builder(formula.graph), formula.widths
    seeds = {
        f.tensor(name, Kind.FLOAT, widths.get(name)): f.tensor(
            own, Kind.FLOAT, widths.get(name), "tangent"
        )
        for name, own in given.items()
    }
    found = jvp(f, formula.results.values(), seeds)
    guarded = _guarded(f, [found[node] for node in formula.results.values() if node in found])
    return {
        name: f.spread(guarded[found[node]] if node in found else f.number(0.0), widths.get(name))
        for name, node in formula.results.items()
    }


def _guarded(f: Builder, roots: list[Node]) -> dict[Node, Node]:
    """Each node, with the tangent of a branch that is not chosen kept at 0.

    The slope that it meets later may be infinite, as that of `sqrt` is after a `relu`.
    """
    found: dict[Node, Node] = {}
    guards: dict[Node, Node] = {}
    """For each tangent, the condition outside which it is 0."""
    for node in reachable(roots):
        if node.op == "tangent":
            found[node], guards[node] = f.tensor(node.value, node.kind, node.width), f.number(True)
            continue
        found[node] = value = f.rebuild(node, [found[arg] for arg in node.args])
        if not (own := [guards[arg] for arg in node.args if arg in guards]):
            continue
        guard = f.number(True)
        if node.op == "+":
            guard = f("logical_or", *own)
        elif node.op == "where":
            guard = f("logical_and", value.args[0], *own)
        elif node.op in FUNCTIONS or node.op in ("spread", "dropout"):
            (guard,) = own
            if node.op not in ("neg", "spread", "dropout"):
                found[node] = f("where", guard, value, 0.0)
        if node.op == "dropout":
            kept = f("!=", f.dropout(f.spread(f.number(1.0), node.width), node.value), 0)
            guard = f("logical_and", guard, kept)
        guards[node] = guard
    return found
