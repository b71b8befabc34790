"""A formula as a typed graph, in which equal subexpressions are one node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from .sizes import ZERO, Facts, Size

Role = Literal["full", "weight", "broadcast", "per_row", "broadcast_per_row"]
"""What a tensor is to the rows of `[*B, H]`. The first three have columns: `[*B, W]`, `[W]`, and
`[~*B, W]` or a tail of it. The last two are `[*B]`, and `[~*B]` or a tail of it."""
PER_ROW: tuple[Role, ...] = ("per_row", "broadcast_per_row")

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
REDUCTIONS = ("sum", "max", "min", "argmax", "exp_shift", "exp_sum")
"""`exp_shift` is the maximum made finite, and `exp_sum` the sum of exp(value - exp_shift)."""


class Kind(IntEnum):
    """A value's type. Each promotes to those after it."""

    BOOL = 0
    INT = 1
    """64 bits."""
    FLOAT = 2
    """float32, or float64 in a call that has a float64 tensor."""


class Varies(IntEnum):
    """How often a value changes."""

    BY_CALL = 0
    BY_ROW = 1
    BY_ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on other nodes, or a leaf.

    | `op` | `value` |
    |---|---|
    | `number` | The number |
    | `tensor`, `attribute`, `present`, `tangent` | A name |
    | `is` | An enum attribute and one of its values |
    | `size`, `columns`, and each of `REDUCTIONS` | A `Size`: its value, or the row's width |
    | `slice`, `pad` | The first column and the step. Each is the other's transpose |
    | `dropout` | Its position among the formula's |
    | `cast` | A `DType` |
    | `place`, `dimension` | In attention, the name of a functor's parameter, or of a size |
    | `read` | In attention, the input that its arguments index |
    """

    index: int
    """Every node comes after its arguments."""
    op: str
    args: tuple[Node, ...] = field(repr=False)
    value: Any
    kind: Kind
    varies: Varies
    width: Size | None
    """How many columns it has, if it varies by element."""
    depth: int
    """How many reductions must finish, one after another, before it is known."""


class Graph:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        kind: Kind,
        value: Any = None,
        width: Size | None = None,
        by_row: bool = False,
    ) -> Node:
        # A number's text tells 0.0 from -0.0.
        key = (op, args, repr(value) if op == "number" else value, kind, width)
        if key not in self._nodes:
            by_row = by_row or any(arg.varies for arg in args)
            varies = Varies.BY_ELEMENT if width is not None else Varies(by_row)
            depth = max((arg.depth for arg in args), default=0) + (op in REDUCTIONS)
            self._nodes[key] = Node(len(self), op, args, value, kind, varies, width, depth)
        return self._nodes[key]


class Window(NamedTuple):
    """The column that a kernel reads at column j: offset + step * ((j + shift) // repeat)."""

    offset: Size = ZERO
    step: int = 1
    shift: Size = ZERO
    repeat: int = 1


class Store(NamedTuple):
    """An output, or the part of its row that starts at `offset`."""

    output: str
    value: Node
    offset: Size = ZERO
    width: Size | None = None


@dataclass(frozen=True)
class Kernel:
    """A formula in which every value is a function of the column that a thread has."""

    stores: tuple[Store, ...]
    widths: tuple[Size, ...]
    """Those that its threads must cover."""
    in_parts: bool
    """Its tensors have several widths, or it reads one at other columns than it writes."""
    names: Mapping[Node, str]

    @property
    def nodes(self) -> list[Node]:
        return reachable(store.value for store in self.stores)


@dataclass(frozen=True)
class Formula:
    """The body of a forward op or of its gradient."""

    text: str
    absent: tuple[tuple[str, float], ...]
    """What an absent input reads as, where that is not 0."""
    like: str = field(compare=False)
    """A required input with every leading axis."""
    roles: Mapping[str, Role] = field(compare=False)
    widths: Mapping[str, Size] = field(compare=False)
    """Of each tensor that has columns."""
    results: Mapping[str, Node] = field(compare=False, repr=False)
    """Each output's value. A gradient's is yet to be summed over the rows that share its input."""
    rates: tuple[Node, ...] = field(compare=False, repr=False)
    names: Mapping[Node, str] = field(compare=False, repr=False)
    """What the author called a node."""
    graph: Graph = field(compare=False, repr=False)
    saved: tuple[str, ...] = ()
    """The intermediate outputs that `backward: auto` has added."""
    order: int = 0
    """How many times it has been differentiated forwards."""

    @property
    def nodes(self) -> list[Node]:
        return reachable(self.results.values())


@dataclass(frozen=True)
class Scoring:
    """The formulas of an `attention` entry. What varies within a tile counts as varying by row."""

    texts: tuple[tuple[str, str], ...]
    """Each key that it has, and its formula."""
    score: Node | None = field(compare=False, repr=False)
    mask: Node | None = field(compare=False, repr=False)
    scale: Node | None = field(compare=False, repr=False)
    rate: Node | None = field(compare=False, repr=False)
    coverage: tuple[Node, Node] | None = field(compare=False, repr=False)
    """That the mask may show some of a tile, and that it may hide some."""
    surveys: bool = field(compare=False)
    """Those miss what some tensor would tell."""
    names: Mapping[Node, str] = field(compare=False, repr=False)
    graph: Graph = field(compare=False, repr=False)
    slope: Node | None = field(default=None, compare=False, repr=False)
    """The gradient of `s`, from `grad`, unless it is just that."""
    terms: tuple[tuple[Node, Node], ...] = field(default=(), compare=False, repr=False)
    """Each read of a float, and its gradient."""

    @property
    def nodes(self) -> list[Node]:
        roots = self.score, self.mask, self.scale, self.slope, *(self.coverage or ())
        return reachable([*filter(None, roots), *(term for _, term in self.terms)])


def names_read(*roots: Node | None) -> set[str]:
    """The arguments, sizes and places that these values of a `Scoring` depend on."""
    named = ("attribute", "dimension", "is", "place", "present", "read")
    leaves = (node for node in reachable(filter(None, roots)) if node.op in named)
    return {node.value[0] if node.op == "is" else node.value for node in leaves}


def reachable(roots: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, arguments first, without going into those that are `known`."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.index)
