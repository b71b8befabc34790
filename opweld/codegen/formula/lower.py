"""Turn a formula into a kernel, in which no value moves between columns.

Slices are pushed down to the loads, which then read through a `Window`. A concatenation becomes a
choice by column. Where that choice can be made once for a whole stretch of an output, the output
is stored in parts, so that one thread computes the columns that share their inputs.

The kernel has these operations beside the pointwise ones and the reductions:

| `op` | It is | `value` |
|---|---|---|
| `load` | A tensor's columns | Its name and a window |
| `element` | The column of a tensor that its argument names | Its name |
| `columns` | The columns of a window | The window |
| `before` | Whether the thread's column is below a bound | The bound |
| `lanes`, `lane_of` | A position in the chunk, and that of the column that its argument names | |
| `is_odd` | Its argument's parity | |
| `divide` | A quotient along the row, which may be as coarse as the dtype | |
| `dropout` | Dropout through a window | Its stream, its width and the window |
| `dropout_at` | Dropout at the column that its last argument names | Its stream and its width |
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TypeAlias

from ..ir.graph import (
    COMPARISONS,
    REDUCTIONS,
    Formula,
    Graph,
    Kernel,
    Kind,
    Node,
    Store,
    Window,
    reachable,
)
from ..ir.sizes import ZERO, Size
from .build import Builder
from .functions import FUNCTIONS

MAX_NODES = 20_000
MAX_LOADS = 64
_MAX_SPLITS = 2
_CHUNK = Size.of(1)
"""The width of every node of a kernel that has columns."""

_Place: TypeAlias = tuple[Window, Size] | Node | None
"""Where a value is wanted: through a window, in a pass of some width; at the one column that a
node of the kernel names; or nowhere, if it has no columns."""
_Steps: TypeAlias = Generator[tuple[Node, _Place], Node, Node]


class TooLargeError(Exception):
    """Each slice of a value computes it again, so nested ones multiply."""


def lower(formula: Formula) -> Kernel:
    lowering, facts = _Lowering(formula), formula.graph.facts
    stores = tuple(store for item in formula.results.items() for store in lowering.stores(*item))
    nodes = reachable(store.value for store in stores)
    loads = sum(node.op == "load" and node.value[1] != Window() for node in nodes)
    if loads > MAX_LOADS * 4**formula.order:  # Each order reads tangents, at offsets of their own.
        raise TooLargeError
    passes = [store.width for store in stores if store.width]
    passes += [node.value for node in nodes if node.op in REDUCTIONS]
    widths: list[Size] = []
    for width in passes:
        if not any(facts.at_most(width, other) for other in widths):
            widths = [*(other for other in widths if not facts.at_most(other, width)), width]
    whole = formula.widths[formula.like]
    others = [*passes, *formula.widths.values()]
    others += [node.value[1] for node in nodes if node.op == "dropout"]
    windows = {node.value[-1] for node in nodes if node.op in ("load", "dropout")}
    in_parts = (
        not passes or not windows <= {Window()} or not all(facts.equal(w, whole) for w in others)
    )
    return Kernel(stores, tuple(widths) if in_parts else (whole,), in_parts, lowering.names)


class _Lowering:
    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._facts = formula.graph.facts
        self._f = Builder(Graph(self._facts))
        self._done: dict[tuple[Node, _Place], Node] = {}
        self._reduced = {node.value for node in formula.nodes if node.op in REDUCTIONS}
        self.names: dict[Node, str] = {}

    def stores(self, output: str, value: Node) -> Iterator[Store]:
        if (width := self._formula.widths.get(output)) is None:
            yield Store(output, self._lower(value, None))
            return
        # Threads that hold the whole row for a reduction would only idle in a narrower part.
        is_held = any(self._facts.at_most(width, other) for other in self._reduced)
        yield from self._parts(output, value, ZERO, width, 0 if is_held else _MAX_SPLITS)

    def _parts(
        self, output: str, value: Node, offset: Size, width: Size, splits: int
    ) -> Iterator[Store]:
        whole = self._lower(value, (Window(offset), width))
        finished = [node for node in reachable([whole]) if node.op in REDUCTIONS]
        cuts = (node.value for node in reachable([whole], finished) if node.op == "before")
        inside = (c for c in cuts if self._facts.at_most(0, c) and self._facts.at_most(c, width))
        if splits and (cut := next(inside, None)):
            yield from self._parts(output, value, offset, cut, splits - 1)
            rest = map(self._facts.simplest, (offset + cut, width - cut))
            yield from self._parts(output, value, next(rest), next(rest), splits - 1)
        else:
            yield Store(output, whole, offset, width)

    def _lower(self, node: Node, place: _Place) -> Node:
        """It keeps a stack of its own, as a long formula is deeper than Python's."""
        stack: list[tuple[tuple[Node, _Place], _Steps]] = []
        wanted: tuple[Node, _Place] | None = (node, place)
        result: Node | None = None
        while wanted or stack:
            if wanted:
                key, wanted = (wanted[0], wanted[1] if wanted[0].width else None), None
                if not (result := self._done.get(key)):
                    stack.append((key, self._steps(*key)))
                continue
            key, steps = stack[-1]
            try:
                wanted = steps.send(result) if result else next(steps)
            except StopIteration as stop:
                result = self._done[key] = stop.value
                stack.pop()
                if (name := self._formula.names.get(key[0])) and stop.value.args:
                    self.names.setdefault(stop.value, name)
                if len(self._done) > MAX_NODES + 4 * len(self._formula.graph):
                    raise TooLargeError from None
        assert result is not None
        return result

    def _steps(self, node: Node, place: _Place) -> _Steps:
        """Asks for each argument at the place where it is needed, and returns the node there."""
        f, op = self._f, node.op
        if op == "spread":
            return (yield node.args[0], None)
        if op in REDUCTIONS:
            value = yield node.args[0], (Window(), node.value)
            return f.graph.node(op, (value,), node.kind, node.value, by_row=True)
        if op == "gather":
            column = yield node.args[1], None
            return (yield node.args[0], column)
        if place and op == "slice":
            return (yield node.args[0], self._moved(place, *node.value))
        if place and op in ("concat", "interleave", "pad"):
            return (yield from getattr(self, f"_{op}")(node, place))
        if place and op == "columns":
            return self._columns(place)
        if place and op == "tensor":
            if isinstance(place, Node):
                return f.graph.node("element", (place,), node.kind, node.value, by_row=True)
            return f.graph.node("load", (), node.kind, (node.value, place[0]), _CHUNK)
        args = []
        for arg in node.args:
            args.append((yield arg, place))
        return self._pointwise(node, args, place) if args else f.rebuild(node, ())

    def _pointwise(self, node: Node, args: list[Node], place: _Place) -> Node:
        f, op = self._f, node.op
        if op == "dropout" and isinstance(place, tuple):
            return f.graph.node(op, (*args,), node.kind, (node.value, node.width, place[0]), _CHUNK)
        if op == "dropout" and isinstance(place, Node):
            value = node.value, node.width
            return f.graph.node("dropout_at", (*args, place), node.kind, value, by_row=True)
        if op == "/" and place:
            return f.pointwise("divide", args, node.kind)
        if op == "+" and place:  # The zeros that pad a gradient.
            terms = [arg for arg in args if arg.op != "number" or arg.value != 0]
            if len(terms) == 1:
                return terms[0]
        if op in COMPARISONS and sum(arg.width is None for arg in args) == 1:
            args = self._in_lanes(args)
        if op in FUNCTIONS or op == "where":
            return f(op, *args)
        return f.pointwise(op, args, node.kind, node.value)

    def _in_lanes(self, args: list[Node]) -> list[Node]:
        """Compare columns with one integer by their places in the chunk, which takes 32 bits."""
        columns, other = sorted(args, key=lambda arg: arg.width is None)
        if columns.op != "columns" or columns.value != Window():
            return args
        lanes = self._f.graph.node("lanes", (), Kind.INT, width=_CHUNK)
        lane = self._f.graph.node("lane_of", (other,), Kind.INT, width=_CHUNK)
        return [lanes if arg is columns else lane for arg in args]

    def _concat(self, node: Node, place: _Place) -> _Steps:
        start, choices = ZERO, []
        for count, part in enumerate(node.args, 1):
            stop = start + (part.width or ZERO)
            test = self._f.number(True) if count == len(node.args) else self._before(place, stop)
            if test.op != "number" or test.value:
                choices.append((test, (yield part, self._moved(place, start * -1, 1))))
            if test.op == "number" and test.value:
                break
            start = stop
        value = choices.pop()[1]
        for test, other in reversed(choices):
            value = self._f("where", test, other, value)
        return value

    def _interleave(self, node: Node, place: _Place) -> _Steps:
        is_odd, halves = self._halved(place)
        if is_odd.op == "number":
            return (yield node.args[is_odd.value], halves[is_odd.value])
        odd, even = (yield node.args[1], halves[1]), (yield node.args[0], halves[0])
        return self._f("where", is_odd, odd, even)

    def _pad(self, node: Node, place: _Place) -> _Steps:
        f, (part,), (start, step) = self._f, node.args, node.value
        place, stop = self._moved(place, start * -1, 1), (part.width or ZERO) * step
        # With a step of 2, column -1 is left out for being odd.
        started = f("logical_not", self._before(place, Size.of(1 - step)))
        inside = f("logical_and", started, self._before(place, stop))
        if step == 2:
            is_odd, (place, _) = self._halved(place)
            inside = f("logical_and", inside, f("logical_not", is_odd))
        if inside.op == "number" and not inside.value:
            return f.zero(node.kind)
        return f("where", inside, (yield part, place), f.zero(node.kind))

    def _columns(self, place: _Place) -> Node:
        if isinstance(place, tuple):
            return self._f.graph.node("columns", (), Kind.INT, place[0], _CHUNK)
        assert place is not None
        return place

    def _moved(self, place: _Place, start: Size, step: int) -> _Place:
        """Column j becomes start + step * j."""
        f = self._f
        if isinstance(place, tuple):
            window, width = place
            offset = self._facts.simplest(start + window.offset * step)
            return window._replace(offset=offset, step=window.step * step), width
        column = self._columns(place) if step == 1 else f("*", self._columns(place), step)
        return column if start == ZERO else f("+", column, f.size(start))

    def _halved(self, place: _Place) -> tuple[Node, tuple[_Place, _Place]]:
        """Each column's parity, and the places where an even and an odd column j become j // 2."""
        f = self._f
        if not isinstance(place, tuple):
            column = self._columns(place)
            half = f("floor_divide", column, 2)
            return f.pointwise("is_odd", [column], Kind.BOOL), (half, half)
        (offset, step, shift, repeat), width = place
        if step == 1:
            # Each matters at every other column only, so it may move by one to stay aligned.
            even, odd = (
                Window(
                    ZERO, 1, shift + (offset + side * (offset.constant % 2)) * repeat, 2 * repeat
                )
                for side in (1, -1)
            )
            is_odd = f.pointwise("is_odd", [self._columns(place)], Kind.BOOL)
            return is_odd, ((even, width), (odd, width))
        if (parity := offset % 2).terms:
            is_odd = f.pointwise("is_odd", [f.size(offset)], Kind.BOOL)
        else:
            is_odd = f.number(bool(parity.constant))
        halved = Window(offset // 2, step // 2, shift, repeat), width
        return is_odd, (halved, halved)

    def _before(self, place: _Place, bound: Size) -> Node:
        """Whether each column is below the bound."""
        f = self._f
        if not isinstance(place, tuple):
            return f("<", self._columns(place), f.size(bound))
        (offset, step, shift, repeat), width = place
        count = self._facts.simplest((bound - offset).cdiv(step) * repeat - shift)
        if (is_all := self._facts.at_most(width, count)) or self._facts.at_most(count, 0):
            return f.number(is_all)
        return f.graph.node("before", (), Kind.BOOL, count, _CHUNK)
