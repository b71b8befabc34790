"""What each tensor of a formula is to its rows, and what is known of the rows' widths."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from ..formula.kinds import kinds_of
from ..ir.graph import PER_ROW, Kind, Role
from ..ir.ops import Dim, Expr, Op, Tensor
from ..ir.sizes import Atom, Facts, Size
from ..source.diagnostics import Report
from .expressions import Symbol


class Rows(NamedTuple):
    like: str
    roles: dict[str, Role]
    widths: dict[str, Size]
    facts: Facts


def read_rows(op: Op, scope: Mapping[str, Symbol], differentiated: bool, report: Report) -> Rows:
    """The rows are those of the required input with the longest shape."""
    like = max(
        (t for t in op.inputs if not t.optional and not any(dim.broadcast for dim in t.dims)),
        key=lambda tensor: (
            len(tensor.dims),
            any(dim.variadic for dim in tensor.dims),
            kinds_of(tensor.dtype, op) != {Kind.BOOL},
        ),
        default=op.inputs[0],
    )
    rows = Rows(like.name, {}, {}, _facts(op, scope))
    for tensor in (*op.inputs, *op.outputs):
        role = None if op.infer_meta else _role(tensor, like)
        is_input, kinds = tensor in op.inputs, kinds_of(tensor.dtype, op)
        may_broadcast = is_input and tensor is not like
        if role is None or not (may_broadcast or role in ("full", "per_row")):
            report.error(tensor.span, "wrong-type", _misfit(tensor, like, is_input))
            continue
        rows.roles[tensor.name] = role
        if role not in PER_ROW:
            rows.widths[tensor.name] = _width(tensor, like, rows.facts)
            _check_columns(tensor, scope, differentiated and Kind.FLOAT in kinds, report)
        if is_input and len(kinds) > 1:
            message = (
                f"a formula must know whether `{tensor.name}` is a float, an integer or a bool"
            )
            hint = f"give `{tensor.dtype}` dtypes of one kind"
            report.error(tensor.span, "wrong-type", message, hint)
    return rows


def _role(tensor: Tensor, like: Tensor) -> Role | None:
    dims, full = tensor.dims, like.dims
    if _texts(dims) == _texts(full):
        return "broadcast" if any(dim.broadcast for dim in dims) else "full"
    if not full or full[-1].variadic:
        return None if dims else "broadcast_per_row"
    leading = full[:-1]
    if [*map(str, dims)] == _texts(leading):
        return "per_row"
    is_row = bool(dims) and dims[-1].size.text == full[-1].size.text
    if _is_tail(dims, leading) and (not is_row or len(dims) == len(leading)) and _names_axes(dims):
        return "broadcast_per_row"
    if dims[-1].variadic or not _is_tail(dims[:-1], leading):
        return None
    if [*map(str, dims[:-1])] == _texts(leading) and not dims[-1].broadcast:
        return "full"
    return "weight" if len(dims) == 1 and not dims[0].broadcast else "broadcast"


def _texts(dims: tuple[Dim, ...]) -> list[str]:
    return [str(dim).removeprefix("~") for dim in dims]


def _is_tail(dims: tuple[Dim, ...], of: tuple[Dim, ...]) -> bool:
    """Whether they broadcast to `of` in every call. A size of 1 stands for any one axis."""
    pairs = zip(reversed(_texts(dims)), reversed(_texts(of)), strict=False)
    return len(dims) <= len(of) and all(a == b or (a == "1" and b[0] != "*") for a, b in pairs)


def _names_axes(dims: tuple[Dim, ...]) -> bool:
    """A last size of 1 is a row of one column."""
    return _texts(dims[-1:]) != ["1"]


def _misfit(tensor: Tensor, like: Tensor, is_input: bool) -> str:
    full = _texts(like.dims)
    if not full or like.dims[-1].variadic:
        expected = f"[{', '.join(full)}]{' or [()]' if is_input else ''}"
    else:
        expected = f"[{', '.join([*full[:-1], 'W'])}] for any width W, or [{', '.join(full[:-1])}]"
        expected += ", or broadcast to one of those" if is_input and tensor is not like else ""
    return (
        f"a formula works on rows of `{like.name}`, so `{tensor.name}` must be {expected}, "
        f"not {tensor.shape_text}"
    )


def _check_columns(
    tensor: Tensor, scope: Mapping[str, Symbol], has_gradient: bool, report: Report
) -> None:
    last = tensor.dims[-1] if tensor.dims else None
    if last and last.broadcast and has_gradient:
        message = f"`backward: auto` cannot tell whether `{tensor.name}` will have columns"
        hint = "declare it as `T[~*B, H]`, or as `T[~*B]` for one value in each row"
        report.error(tensor.span, "wrong-type", message, hint)
    if last and (rare := sorted(name for name in last.size.names if scope[name].needs)):
        message = (
            f"the width of `{tensor.name}` has no value when `{scope[rare[0]].needs[0]}` is absent"
        )
        report.error(tensor.span, "maybe-absent", message, "give it the width of a required input")


def _width(tensor: Tensor, like: Tensor, facts: Facts) -> Size:
    if not tensor.dims or tensor.dims[-1].variadic:
        return Size.of(Atom(f"prod({like.name}.shape[-1:])", "dimension"))
    facts.assume(width := facts.read(_quoted(tensor.dims[-1].size)))
    return width


def _facts(op: Op, scope: Mapping[str, Symbol]) -> Facts:
    attributes = {attribute.name for attribute in op.attributes}
    facts = Facts(
        {
            name: Size.of(Atom(name, "integer" if name in attributes else "dimension"))
            for name, symbol in scope.items()
            if symbol.kind == "int" and not symbol.needs
        }
    )
    for name, value in op.lets:
        if name in facts.names:
            own = Size.of(Atom(name, "integer"))
            size = facts.read(_quoted(value))
            facts.names[name] = size if len(str(size)) < 100 else own
    for rule in op.rules:
        if rule.names <= facts.names.keys():
            _assume(rule.tree, facts)
    return facts


def _assume(test: ast.expr, facts: Facts) -> None:
    """Learn from a chain of comparisons between integers."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        for part in test.values:
            _assume(part, facts)
    has_floats = any(
        isinstance(node, ast.Div) or isinstance(getattr(node, "value", 0), float)
        for node in ast.walk(test)
    )
    if not isinstance(test, ast.Compare) or has_floats:
        return
    for (left, right), op in zip(pairwise([test.left, *test.comparators]), test.ops, strict=True):
        gap = facts.read(right) - facts.read(left)
        if isinstance(op, ast.Lt | ast.LtE | ast.Eq):
            facts.assume(gap - isinstance(op, ast.Lt))
        if isinstance(op, ast.Gt | ast.GtE | ast.Eq):
            facts.assume(gap * -1 - isinstance(op, ast.Gt))


class _Quoting(ast.NodeTransformer):
    def __init__(self, words: frozenset[str]) -> None:
        self._words = words

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(node.id) if node.id in self._words else node


def _quoted(expression: Expr) -> ast.expr:
    """With its enum values and dtypes in quotes, so that each name in it is a symbol."""
    return _Quoting(expression.words).visit(copy.deepcopy(expression.tree))
