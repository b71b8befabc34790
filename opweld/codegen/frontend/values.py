"""Read `values`, `sorted` and `distinct`, which say what an input may hold."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...runtime.dtype_names import FLOAT8_NAMES, FLOAT_NAMES
from ..ir.ops import DType, Expr, Op, Tensor
from ..source.fields import Fields
from ..source.syntax import parse
from . import expressions
from .expressions import Symbol


def with_values(op: Op, fields: Fields, scope: Mapping[str, Symbol]) -> Op:
    inputs, rules = {tensor.name: tensor for tensor in op.inputs}, {}
    for name, text in fields.scalar_mapping("values"):
        if not fields.knows(name, "values", inputs, f"an input of `{op.name}`"):
            continue
        tensor, report = inputs[name.text], fields.report
        dtypes = {*_dtype_names(tensor.dtype, op)}
        if dtypes == {"bool"}:
            message = f"`{name.text}` holds bools, and `values` is for numbers"
            report.error(name.span, "wrong-type", message)
        elif parsed := parse(text, "a condition", report):
            is_whole = dtypes.isdisjoint((*FLOAT_NAMES, *FLOAT8_NAMES))
            element = Symbol("int" if is_whole else "float")
            known, present = {**scope, name.text: element}, frozenset([name.text])
            checked = expressions.check(parsed, parsed.tree, known, ("bool",), report, present)
            if checked and not _compares_only(checked[0], tensor):
                message = f"the values of `{name.text}` must be given by comparing it, bare"
                hint = f"as in `0 <= {name.text} < V or {name.text} == ignore_index`"
                report.error(text.span, "wrong-form", message, hint)
            elif checked:
                rules[name.text] = checked[0]
    rising = fields.names("sorted", inputs, f"an input of `{op.name}`")
    integers = [n for n, t in inputs.items() if all("int" in d for d in _dtype_names(t.dtype, op))]
    distinct = fields.names("distinct", integers, f"an integer input of `{op.name}`")
    args = (
        replace(
            arg,
            values=rules.get(arg.name),
            is_sorted=arg.name in rising,
            is_distinct=arg.name in distinct,
        )
        if isinstance(arg, Tensor)
        else arg
        for arg in op.args
    )
    return replace(op, args=tuple(args))


def limits(rule: Expr, name: str) -> Iterator[ast.expr]:
    """Whatever an element of the input is compared with."""
    for node in ast.walk(rule.tree):
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        if any(_is_named(operand, name) for operand in operands):
            for operand in (operand for operand in operands if not _is_named(operand, name)):
                yield from operand.elts if isinstance(operand, ast.List | ast.Tuple) else [operand]


def _compares_only(rule: Expr, tensor: Tensor) -> bool:
    """Then the values that pass are ranges between its limits, and so can be drawn."""
    nodes = [*ast.walk(rule.tree)]
    compared = [
        operand
        for node in nodes
        if isinstance(node, ast.Compare)
        for operand in (node.left, *node.comparators)
    ]
    uses = [node for node in nodes if _is_named(node, tensor.name)]
    return bool(uses) and all(use in compared for use in uses)


def _is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _dtype_names(dtype: DType, op: Op) -> Iterator[str]:
    choices = dict(op.dtypes).get(dtype.name)
    if dtype.literal and not dtype.accumulator:
        yield dtype.name
    elif choices is None or dtype.accumulator:
        yield from FLOAT_NAMES
    else:
        yield from (name for choice in choices for name in _dtype_names(choice, op))


def read_typical(fields: Fields, scope: Mapping[str, Symbol]) -> Iterator[tuple[str, int]]:
    sizes = [name for name, symbol in scope.items() if symbol.kind in ("int", "shape")]
    for name, value in fields.scalar_mapping("typical"):
        if not fields.knows(name, "typical", sizes, "a size or an `int` attribute"):
            continue
        if re.fullmatch(r"[0-9]{1,18}", value.text):
            yield name.text, int(value.text)
        else:
            message = f"`typical` must give `{name.text}` a whole number, from 0"
            fields.report.error(value.span, "wrong-type", message)
