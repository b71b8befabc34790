"""Which dtypes a rule allows, and what they are to a formula."""

from __future__ import annotations

from typing import NamedTuple

from ...runtime.dtype_names import DTYPE_NAMES, FLOAT8_NAMES, FLOAT_NAMES
from ..ir.graph import Kind
from ..ir.ops import DType, Op


class Cast(NamedTuple):
    dtype: DType
    either: bool
    """Only the call tells whether it is an integer."""


def dtypes_of(dtype: DType, op: Op) -> set[str]:
    if dtype.literal:
        names = {dtype.name}
    elif choices := dict(op.dtypes).get(dtype.name):
        names = set().union(*(dtypes_of(choice, op) for choice in choices))
    else:  # An attribute names it.
        names = {*DTYPE_NAMES}
    if dtype.accumulator:
        return {"float64" if name == "float64" else "float32" for name in names}
    return names


def kinds_of(dtype: DType, op: Op) -> set[Kind]:
    floats = (*FLOAT_NAMES, *FLOAT8_NAMES)
    return {
        Kind.FLOAT if name in floats else Kind.BOOL if name == "bool" else Kind.INT
        for name in dtypes_of(dtype, op)
    }


def arithmetic_of(op: Op) -> DType | None:
    """The rule that gives the dtype of a formula's arithmetic in every call, if there is one."""
    symbols, roots = dict(op.dtypes), set[str]()
    pending = [tensor.dtype for tensor in (*op.inputs, *op.outputs)]
    while pending:
        if "float64" in dtypes_of(dtype := pending.pop(), op):
            choices = () if dtype.literal else symbols.get(dtype.name, ())
            if choices and DType("float64", literal=True) not in choices:
                pending += choices
            else:
                roots.add(dtype.name)
    if not roots:
        return DType("float32", literal=True)
    always = (t.dtype for t in (*op.inputs, *op.outputs) if not t.optional)
    found = next((dtype for dtype in always if {dtype.name} == roots), None)
    return found and DType(found.name, found.literal, accumulator=not found.literal)
