"""Read a formula's calls, slices and indices."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence

from ...runtime.dtype_names import DTYPE_NAMES
from ..ir.graph import Kind, Node
from ..ir.ops import Attribute, DType, Tensor
from ..ir.sizes import ZERO, Size
from ..source.diagnostics import brief, quoted
from .functions import FUNCTIONS
from .kinds import Cast, kinds_of
from .reading import Operand, Reader

Read = Callable[[ast.expr], Operand]

ALONG_ROW = ("sum", "mean", "max", "min", "argmax", "logsumexp", "softmax", "log_softmax")
ARITY: dict[str, int | None] = {
    **{name: function.arity for name, function in FUNCTIONS.items() if function.public},
    **dict.fromkeys((*ALONG_ROW, "columns", "present"), 1),
    **dict.fromkeys(("cast", "dropout", "interleave"), 2),
    "where": 3,
    "concat": None,
}
"""Every function that a formula may call. `concat` takes any number of arguments."""

_OTHER_SPELLINGS = {
    "amax": "max(v)",
    "amin": "min(v)",
    "arange": "columns(v)",
    "argmin": "argmax(-v)",
    "cat": "concat(a, b)",
    "ceil": "-floor(-v)",
    "clamp": "clip(v, low, high)",
    "concatenate": "concat(a, b)",
    "detach": "stop_gradient(v)",
    "float": "cast(v, float32)",
    "gather": "v[i]",
    "int": "cast(v, int64)",
    "pow": "a ** b",
    "range": "columns(v)",
    "stack": "interleave(a, b)",
}


def read_call(r: Reader, function: ast.Name, args: list[ast.expr], read: Read) -> Node:
    name = function.id
    _check_signature(r, function, len(args))
    if name == "present":
        arg = r.args.get(args[0].id) if isinstance(args[0], ast.Name) else None
        if not (isinstance(arg, Tensor | Attribute) and arg.optional):
            r.refuse(args[0], "expected an optional input, but {} is not one")
        return r.f.leaf("present", arg.name)
    if name == "cast":
        return _cast(r, read(args[0]).value, args[1])
    operands = [*map(read, args)]
    if name in ALONG_ROW:
        width = r.row(operands[0], f"`{name}` has nothing to reduce")
        return _along_row(r, name, operands[0].value, width)
    match name:
        case "where":
            r.condition(operands[0])
        case "columns" if operands[0].value.varies == 0 and operands[0].value.kind == Kind.INT:
            return r.f.columns(r.facts.maximum(r.size(operands[0]), ZERO))
        case "columns":
            return r.f.columns(r.row(operands[0], "it has no columns"))
        case "dropout":
            r.rates.append((operands[1].value, r.parsed.span(args[1])))
            return r.f.dropout(r.f.spread(operands[0].value, r.width), len(r.rates) - 1)
        case "concat" | "interleave":
            return _join(r, name, operands)
    return r.pointwise(name, operands)


def read_subscript(r: Reader, row: Operand, index: ast.expr, read: Read) -> Node:
    f, width = r.f, r.row(row, "it has no columns to take")
    if isinstance(index, ast.Tuple):
        message = "a formula works on one row, so it takes one index"
        r.parsed.reject(index, "unsupported-expression", message, "write `v[a:b]` or `v[i]`")
    if isinstance(index, ast.Slice):
        return _slice(r, row.value, width, index, read)
    column = r.integer(read(index), "round it, as in `v[cast(i, int64)]`")
    if column.width:
        hint = "use a slice, such as `v[a:b]` or `v[a::2]`"
        r.refuse(index, "an index must be one integer for the row, but {} varies along it", hint)
    if column.op == "number" and column.value < 0:
        r.refuse(index, "{} is no column", f"count from the start, as in `{width + column.value}`")
    inside = f("logical_and", f(">=", column, 0), f("<", column, f.size(width)))
    kind = row.value.kind
    outside = f.number(math.nan) if kind == Kind.FLOAT else f.zero(kind)
    return f("where", inside, f.gather(row.value, column), outside)


def _check_signature(r: Reader, function: ast.Name, count: int) -> None:
    if (name := function.id) not in ARITY:
        if name in _OTHER_SPELLINGS:
            hint = f"write `{_OTHER_SPELLINGS[name]}`"
        elif any(known in name for known in ARITY):  # `cumsum` is no misspelling of `sum`.
            hint = f"write it in terms of {quoted(sorted(ARITY))}"
        else:
            hint = r.parsed.report.suggest(name, ARITY)
        r.parsed.reject(function, "unknown-name", f"there is no function `{brief(name)}`", hint)
    if count != (arity := ARITY[name]) and (arity or not count):
        takes = ("rows", "one argument", "two arguments", "three arguments")[arity or 0]
        hint = f"use `{name}imum(a, b)` for two values" if name in ("max", "min") else ""
        r.parsed.reject(function, "wrong-type", f"`{name}` takes {takes}", hint)


def _along_row(r: Reader, name: str, value: Node, width: Size) -> Node:
    f = r.f
    if name == "mean":
        return f("/", f.reduce("sum", f.convert(value, Kind.FLOAT)), f.size(width))
    if name in ("sum", "max", "min", "argmax"):
        return f.reduce(name, value)
    shift, total = f.reduce("exp_shift", value), f.reduce("exp_sum", value)
    if name == "logsumexp":
        return f("+", shift, f("log", total))
    shifted = f("-", value, shift)
    if name == "softmax":
        return f("*", f("exp", shifted), f("/", 1, total))
    return f("-", shifted, f("log", total))


def _join(r: Reader, name: str, operands: Sequence[Operand]) -> Node:
    if name == "concat":
        for operand in operands:
            r.row(operand, "it has no width", "spread it, as in `r + 0 * columns(n)`")
        joined = r.f.join(name, [operand.value for operand in operands])
    else:
        r.match_widths(operands)
        width = r.row(max(operands, key=lambda operand: operand.value.varies), "it has no width")
        joined = r.f.join(name, [r.f.spread(operand.value, width) for operand in operands])
    r.check_length(joined.width or ZERO, operands[-1].tree)
    return joined


def _slice(r: Reader, value: Node, width: Size, index: ast.Slice, read: Read) -> Node:
    step = read(index.step).value if index.step else r.f.number(1)
    if index.step and (step.kind != Kind.INT or step.op != "number" or step.value not in (1, 2)):
        hint = "for 4, write `v[::2][::2]`; other steps need a hand-written kernel"
        r.refuse(index.step, "a step must be 1 or 2, not {}", hint)
    start, stop = (
        r.size(read(bound)) if bound else default
        for bound, default in ((index.lower, ZERO), (index.upper, width))
    )
    if start.terms or start.constant < 0:  # A number past the end only makes the slice empty.
        start = r.facts.bound(start, width)
    stop = r.facts.bound(stop, width) if index.upper else stop
    count = r.facts.simplest(r.facts.maximum((stop - start).cdiv(step.value), ZERO))
    r.check_length(count, index)
    return r.f.slice(value, start, step.value, count)


def _cast(r: Reader, value: Node, tree: ast.expr) -> Node:
    match tree:
        case ast.Call(ast.Name("acc"), [ast.Name(name)], []) | ast.Name(name):
            is_symbol = name in _dtype_symbols(r)
        case _:
            name, is_symbol = "", False
    if not (is_symbol or name in DTYPE_NAMES):
        hint = (
            "write a dtype, or the symbol or attribute of one that every call has, as `cast(v, T)`"
        )
        r.parsed.reject(tree, "unknown-dtype", f"`{r.parsed.text(tree)}` is not a dtype", hint)
    dtype = DType(name, not is_symbol, isinstance(tree, ast.Call))
    kinds = kinds_of(dtype, r.op)
    if kinds == {Kind.BOOL}:
        return r.f("!=", value, 0)
    cast = Cast(dtype, either=len(kinds) > 1)
    return r.f.pointwise("cast", [r.f.convert(value, Kind.INT)], max(kinds), cast)


def _dtype_symbols(r: Reader) -> set[str]:
    """Those that have a value in every call."""
    bound = {tensor.dtype.name for tensor in (*r.op.inputs, *r.op.outputs) if not tensor.optional}
    attributes = (a for a in r.op.attributes if a.kind == "dtype" and not (a.is_list or a.optional))
    return bound & dict(r.op.dtypes).keys() | {attribute.name for attribute in attributes}
