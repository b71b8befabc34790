"""Write one node of a formula's kernel as a C++ expression."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from ..formula.functions import FUNCTIONS
from ..ir.graph import Kind, Node, Window
from ..ir.sizes import ZERO, Size
from ..source.names import camel_case, cpp_name
from .formula_body import Body
from .statements import OPERATORS

TYPES = {Kind.BOOL: "bool", Kind.INT: "Index", Kind.FLOAT: "Acc"}


def definitions(bodies: Iterable[Body]) -> Iterator[str]:
    """The lines that define the pointwise functions in use, on chunks and single values alike."""
    used = {node.op for body in bodies for node in body.kernel.nodes}
    for name, function in FUNCTIONS.items():
        if name in used and function.cuda:
            operands, scalars = "xyz"[: function.arity], "abc"[: function.arity]
            scalar = {"float": "Acc", "integer": "Index", "logic": "bool"}.get(function.types)
            parameters = ", ".join(f"{scalar or 'auto'} {scalar_name}" for scalar_name in scalars)
            result = scalar or "decltype(a)"
            yield f"static auto {name}({', '.join(f'const auto& {x}' for x in operands)}) {{"
            yield f"  const auto f = []({parameters}) -> {result} {{ return {function.cuda}; }};"
            yield f"  return map(f, {', '.join(operands)});"
            yield "}"


def expression(body: Body, node: Node, args: Sequence[str]) -> str | None:
    """None for an operator."""
    match node.op:
        case _ if node in body.differences:
            return f"Acc({of_attributes(node)})"
        case operator if operator in OPERATORS:
            return None
        case "number":
            return number(node.value)
        case "size":
            return f"Index({body.cpp(node.value)})"
        case "is":
            return f"({of_attributes(node)})"
        case "attribute":
            return of_attributes(node)
        case "present" if node.value in body.nullable:
            return f"V::_present::{cpp_name(node.value)}"
        case "present":
            return f"V::{cpp_name(node.value)}::kPresent"
        case "to_float" if node.args[0].op == "size":
            size = body.cpp(node.args[0].value)
            return "row.width()" if size == "p.frame.width" else f"Acc({size})"
        case "cast":
            return f"F::template cast<{_cast_type(body, node)}, {TYPES[node.kind]}>({args[0]})"
        case "is_float":
            return f"kIsFloat<{_cast_type(body, node)}>"
        case "columns":
            return f"{window(body, ZERO, node.value)}.columns(c)"
        case "before":
            return f"F::before(c, {body.cpp(node.value)})"
        case "lanes":
            return "F::lanes()"
        case "lane_of":
            return f"F::lane_of(c, {args[0]})"
        case "element":
            width = body.cpp(body.formula.widths[node.value])
            return f"row.element(p.{cpp_name(node.value)}, {args[0]}, {width}{absent(body, node)})"
        case "where" if node.args[0].varies == 0 and all(arg.width for arg in node.args[1:]):
            # A branch, so that the side which this call does not take costs nothing.
            return "({} ? {} : {})".format(*args)
        case "where":
            return f"where({', '.join(args)})"
    return f"F::{node.op}({', '.join(args)})"


def absent(body: Body, node: Node) -> str:
    """The argument that gives an optional input's value, if it needs one."""
    name = node.value[0] if node.op == "load" else node.value
    if not any(tensor.name == name and tensor.optional for tensor in body.op.inputs):
        return ""
    zero = {Kind.BOOL: False, Kind.INT: 0, Kind.FLOAT: 0.0}[node.kind]
    return f", {number(dict(body.formula.absent).get(name, zero))}"


def window(body: Body, width: Size, read: Window) -> str:
    shape = f"<{read.step}, {read.repeat}>" if (read.step, read.repeat) != (1, 1) else "<>"
    members = [width, read.offset, read.shift]
    while members and members[-1] == ZERO:
        members.pop()
    return f"Window{shape}{{{', '.join(map(body.cpp, members))}}}"


def of_attributes(node: Node) -> str:
    """An expression of the parameter struct `p`, in float64, such as a dropout's rate."""
    args = [
        f"({of_attributes(arg)})" if arg.args or arg.op == "is" else of_attributes(arg)
        for arg in node.args
    ]
    match node.op:
        case "number":
            return repr(node.value).lower()
        case "attribute" | "size":
            return f"p.{cpp_name(str(node.value))}"
        case "is":
            member = f"p.{cpp_name(node.value[0])}"
            return f"{member} == decltype({member})::k{camel_case(node.value[1])}"
        case "to_float":
            return f"double({args[0]})"
        case "where":
            return "{} ? {} : {}".format(*args)
        case "logical_not":
            return f"not {args[0]}"
    return f" {node.op.removeprefix('logical_')} ".join(args)


def number(value: float) -> str:
    if isinstance(value, int):
        return str(value).lower() if isinstance(value, bool) else f"Index({value})"
    if not math.isfinite(value):
        return "F::nan()" if math.isnan(value) else f"Acc({'-' * (value < 0)}infinity())"
    return f"Acc({int(value) if value and value.is_integer() and abs(value) < 1e9 else value!r})"


def _cast_type(body: Body, node: Node) -> str:
    return f"typename V::_cast{body.casts.index(node.value.dtype)}"
