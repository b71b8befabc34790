"""Choose which of the forward's per-row values its gradient is given, to spare it a pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..ir.graph import REDUCTIONS, Kind, Node, reachable
from .build import Builder

_SAVABLE = ("sum", "exp_shift", "exp_sum")
"""A gradient finds a maximum's column by equality, which only its own kernel's bits would meet."""


def worth_saving(forward: Collection[Node], gradients: Collection[Node]) -> list[Node]:
    """The reductions that the gradients read, if having them spares a pass over the row."""
    known = {node for node in forward if node.op in _SAVABLE and node.kind == Kind.FLOAT}
    # A second derivative computes them again, so it must have the tensors that they come from.
    tensors = {node for node in reachable(gradients, known) if node.op == "tensor"}
    known = {s for s in known if tensors >= {n for n in reachable([s]) if n.op == "tensor"}}
    if _passes(gradients, known) == _passes(gradients, ()):
        return []
    read = {*gradients, *(arg for node in reachable(gradients, known) for arg in node.args)}
    return sorted(read & known, key=lambda node: node.index)


def substitute(f: Builder, roots: Collection[Node], given: Mapping[Node, Node]) -> dict[Node, Node]:
    """Each node that the roots need, to what it becomes when some are replaced."""
    found = dict(given)
    for node in reachable(roots, given):
        found[node] = f.rebuild(node, [found[arg] for arg in node.args])
    return found


def _passes(roots: Collection[Node], known: Collection[Node]) -> int:
    depths = dict.fromkeys(known, 0)
    for node in reachable(roots, known):
        depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
    return max((depths[root] for root in roots), default=0)
