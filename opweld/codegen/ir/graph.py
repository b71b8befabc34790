"""A formula as a graph in which equal subexpressions are one node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

Role = Literal["full", "weight", "per_row", "broadcast"]
"""What a tensor is to a row: `[*B, H]`, `[H]`, `[*B]`, or a mask that broadcasts."""

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
REDUCTIONS = ("sum", "max")
_CONDITIONS = frozenset((*COMPARISONS, "and", "or", "not", "present", "is", "flag"))


class Varies(IntEnum):
    """How often a value changes."""

    BY_CALL = 0
    BY_ROW = 1
    BY_ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on other nodes, or a leaf.

    The leaves, with their `value`: `number` (a float), `attribute`, `flag`, `size`, `tensor` and
    `present` (a name), `is` (an enum attribute and one of its values), and `width` (none).
    A `dropout` has its position among the formula's as its `value`.
    """

    index: int
    """Every node comes after its arguments."""
    op: str
    args: tuple[Node, ...] = field(repr=False)
    value: Any
    varies: Varies
    is_condition: bool
    depth: int
    """How many reductions must finish, one after another, before it is known."""


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def number(self, value: float) -> Node:
        return self.leaf("number", float(value))

    def leaf(self, op: str, value: Any = None) -> Node:
        return self._node(op, (), value, Varies.BY_CALL, op in _CONDITIONS)

    def tensor(self, name: str, role: Role, is_condition: bool = False) -> Node:
        varies = Varies.BY_ROW if role == "per_row" else Varies.BY_ELEMENT
        return self._node("tensor", (), name, varies, is_condition)

    def apply(self, op: str, *operands: Node | float, value: Any = None) -> Node:
        args = tuple(
            operand if isinstance(operand, Node) else self.number(operand) for operand in operands
        )
        varies = max(arg.varies for arg in args)
        varies = (
            Varies.BY_ROW if op in REDUCTIONS else Varies.BY_ELEMENT if op == "dropout" else varies
        )
        return self._node(op, args, value, varies, op in _CONDITIONS)

    def _node(
        self, op: str, args: tuple[Node, ...], value: Any, varies: Varies, is_condition: bool
    ) -> Node:
        key = (op, args, repr(value))  # Its text tells 0.0 from -0.0.
        if key not in self._nodes:
            depth = max((arg.depth for arg in args), default=0) + (op in REDUCTIONS)
            self._nodes[key] = Node(len(self._nodes), op, args, value, varies, is_condition, depth)
        return self._nodes[key]


@dataclass(frozen=True)
class Formula:
    """The body of a forward op or of its gradient."""

    text: str
    absent: tuple[tuple[str, float], ...]
    """What an absent input reads as, where that is not 0."""
    like: str = field(compare=False)
    """A required input with the full shape."""
    roles: Mapping[str, Role] = field(compare=False)
    results: Mapping[str, Node] = field(compare=False, repr=False)
    """Each output's value. That of a weight's gradient is yet to be summed over rows."""
    rates: tuple[Node, ...] = field(compare=False, repr=False)
    names: Mapping[Node, str] = field(compare=False, repr=False)
    """What the author called a node."""
    graph: Graph = field(compare=False, repr=False)

    @property
    def nodes(self) -> list[Node]:
        return reachable(self.results.values())


def reachable(roots: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, arguments first, without going into those that are `known`."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.index)
