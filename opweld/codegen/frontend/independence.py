"""Find the axes along which an op's results do not depend on each other.

A formula shows them. An entry whose body is written by hand lists them under `independent`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping

from ..ir.graph import REDUCTIONS, Formula, Node, Scoring, reachable
from ..ir.ops import Op, Tensor
from ..ir.sizes import Size
from ..source.fields import Fields
from .expressions import Symbol

Group = tuple[str, ...]
"""Sizes and shapes that name the same axes. They line up at their ends, as in broadcasting."""

_ACROSS_COLUMNS = (*REDUCTIONS, "columns", "concat", "gather", "interleave", "pad", "slice")


def read_independent(op: Op, fields: Fields, scope: Mapping[str, Symbol]) -> tuple[Group, ...]:
    sizes = [name for name, symbol in scope.items() if symbol.kind in ("int", "shape")]
    groups = []
    for item in fields.scalars("independent"):
        group = tuple(name.strip() for name in item.text.split("="))
        if unknown := next((name for name in group if name not in sizes), None):
            message = f"`independent` names `{unknown}`; expected a size or a shape of `{op.name}`"
            fields.report.error(
                item.span, "unknown-name", message, fields.report.suggest(unknown, sizes)
            )
        elif lacking := next((out for out in op.outputs if not place_in(out, group, op)), None):
            message = f"`{item.text}` cannot be independent: the output `{lacking.name}` lacks it"
            fields.report.error(item.span, "wrong-type", message)
        else:
            groups.append(group)
    return tuple(groups)


def independent_groups(op: Op) -> tuple[Group, ...]:
    if op.lists:
        return ()
    if op.formula:
        found = _of_formula(op, op.formula)
    else:
        found = _of_attention(op, op.attention) if op.attention else iter(op.independent)
    return tuple(group for group in found if all(place_in(out, group, op) for out in op.outputs))


def place_in(tensor: Tensor, group: Group, op: Op) -> tuple[str, int | None, bool] | None:
    """The arguments of an `axes.Place`, if the tensor has those axes."""
    for position, dim in enumerate(tensor.dims):
        later = tensor.dims[position + 1 :]
        if dim.size.text in group and not any(other.variadic for other in later):
            return dim.size.text, len(later), dim.broadcast
    for name, value in op.lets:
        match value.tree, tensor.dims:
            case ast.Subscript(ast.Name(whole), ast.Slice(None, _, None)), [first, *_]:
                if name in group and (first.size.text, first.broadcast) == (whole, False):
                    return name, None, False
    return None


def _of_formula(op: Op, formula: Formula) -> Iterator[Group]:
    """Rows are, unless it reads how many there are. So are columns, if it is pointwise too."""
    nodes = reachable([*formula.results.values(), *formula.rates])
    sizes = [node.value for node in nodes if node.op in ("size", "columns")]
    sizes += [node.value[0] for node in nodes if node.op in ("slice", "pad")]
    *leading, last = next(tensor.dims for tensor in op.inputs if tensor.name == formula.like)
    widths = {*formula.widths.values(), *(node.width for node in nodes if node.width)}
    if len(widths) == 1 and not any(node.op in _ACROSS_COLUMNS for node in nodes):
        yield from _unread([last.size.text], _names(sizes), op)
    yield from _unread((dim.size.text for dim in leading), _names([*sizes, *widths]), op)


def _of_attention(op: Op, scoring: Scoring) -> Iterator[Group]:
    """The batch and the heads are, if the formulas use each only to index its own axes."""
    inputs = {tensor.name: tensor for tensor in op.inputs}
    (batch, heads, *_), (_, groups, *_) = (
        [dim.size.text for dim in inputs[name].dims] for name in ("query", "key")
    )
    nodes = reachable(filter(None, (scoring.score, scoring.mask, scoring.scale)))
    sizes = {node.value for node in nodes if node.op == "dimension"}
    for letter, group in (("b", (batch,)), ("h", tuple(dict.fromkeys((heads, groups))))):

        def is_place(node: Node, letter: str = letter) -> bool:
            return (node.op, node.value) == ("place", letter)

        uses = [arg for node in nodes if node.op != "read" for arg in node.args]
        uses += filter(None, [scoring.score])
        indices = (
            (is_place(index), dim.size.text)
            for node in nodes
            if node.op == "read"
            for index, dim in zip(node.args, inputs[node.value].dims, strict=True)
        )
        is_own = all(size == group[0] if bare else size not in group for bare, size in indices)
        if (
            is_own
            and not any(map(is_place, uses))
            and len([*_unread(group, sizes, op)]) == len(group)
        ):
            yield group


def _names(sizes: Iterable[Size]) -> set[str]:
    nodes = (node for size in sizes for node in ast.walk(size.tree))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _unread(symbols: Iterable[str], read: set[str], op: Op) -> Iterator[Group]:
    for name, value in reversed(op.lets):
        read = read | value.names if name in read else read
    for tensor in op.inputs:  # Its shape may be read.
        if tensor.name in read:
            read = read.union(*(dim.size.names for dim in tensor.dims))
    return ((symbol,) for symbol in symbols if symbol.isidentifier() and symbol not in read)
