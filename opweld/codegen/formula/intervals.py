"""Bound a mask over a tile of queries and keys, by interval arithmetic on its graph."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

from ..ir.graph import Kind, Node, reachable
from .build import Builder

_RISING = ("+", "minimum", "maximum", "clip", "logical_and", "logical_or")
"""None of them falls when an argument rises."""


class Interval(NamedTuple):
    """For a condition, they say that it holds everywhere, and that it may hold somewhere."""

    low: Node
    high: Node


def over_tile(f: Builder, mask: Node) -> tuple[Interval, bool]:
    """Its bounds, from `first_i` to `last_j`. Also whether some part of it has none."""
    found: dict[Node, Interval | None] = {}
    is_loose = False
    for node in reachable([mask]):
        args = [found[arg] for arg in node.args]
        if not node.varies:
            found[node] = Interval(node, node)
        elif node.op == "place":
            ends = (f.place(f"{end}_{node.value}", Kind.INT) for end in ("first", "last"))
            found[node] = Interval(*ends)
        else:
            found[node] = None if None in args else _bound(f, node, *filter(None, args))
        if node.kind == Kind.BOOL and not found[node]:
            found[node], is_loose = Interval(f.number(False), f.number(True)), True
    bounds = found[mask]
    assert bounds is not None
    return bounds, is_loose


def _bound(f: Builder, node: Node, *args: Interval) -> Interval | None:
    if node.kind == Kind.FLOAT and node.op != "to_float":  # It may be NaN anywhere between.
        return None
    a, b = (*args, args[0])[:2]
    match node.op:
        case "to_float":
            return Interval(*(f.convert(end, Kind.FLOAT) for end in a))
        case op if op in _RISING:
            return Interval(*(f(op, *ends) for ends in zip(*args, strict=True)))
        case "neg" | "logical_not":
            return Interval(f(node.op, a.high), f(node.op, a.low))
        case "-":
            return Interval(f("-", a.low, b.high), f("-", a.high, b.low))
        case "<" | "<=":
            return Interval(f(node.op, a.high, b.low), f(node.op, a.low, b.high))
        case ">" | ">=":
            return Interval(f(node.op, a.low, b.high), f(node.op, a.high, b.low))
        case "==" | "!=":
            always = f("logical_and", f("==", a.low, b.high), f("==", a.high, b.low))
            overlap = f("logical_and", f("<=", a.low, b.high), f("<=", b.low, a.high))
            if node.op == "==":
                return Interval(always, overlap)
            return Interval(f("logical_not", overlap), f("logical_not", always))
        case "abs":
            nearest = f("maximum", f("maximum", a.low, f("neg", a.high)), 0)
            return Interval(nearest, f("maximum", f("neg", a.low), a.high))
        case "*":
            return _hull(f, (f("*", x, y) for x in a for y in b))
        case "floor_divide" if b.low is b.high:
            return _hull(f, (f(node.op, end, b.low) for end in a))
        case "remainder" if b.low is b.high:
            unbroken = f("==", *(f("floor_divide", end, b.low) for end in a))
            whole = f("minimum", f("+", b.low, 1), 0), f("maximum", f("-", b.low, 1), 0)
            ends = zip(a, whole, strict=True)
            return Interval(*(f("where", unbroken, f(node.op, x, b.low), y) for x, y in ends))
        case "where":
            _, yes, no = args
            either = _hull(f, (*yes, *no))
            choices = zip(yes, no, either, strict=True)
            return Interval(
                *(f("where", a.low, x, f("where", a.high, z, y)) for x, y, z in choices)
            )
    return None


def _hull(f: Builder, values: Iterable[Node]) -> Interval:
    distinct = [*dict.fromkeys(values)]
    is_condition = distinct[0].kind == Kind.BOOL
    ops = ("logical_and", "logical_or") if is_condition else ("minimum", "maximum")
    return Interval(*(reduce(partial(f, op), distinct) for op in ops))
