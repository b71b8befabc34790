"""Check an op whose inputs or outputs are lists of tensors."""

from __future__ import annotations

from collections.abc import Iterator

from ..ir.lists import by_position, reads_positions
from ..ir.ops import Op, Tensor
from ..source.fields import Fields
from . import expressions


def check_lists(op: Op, fields: Fields) -> None:
    for tensor in (*op.inputs, *op.outputs):
        for message, hint in _faults(op, tensor, fields):
            fields.report.error(tensor.span, "wrong-type", message, hint)
    if op.flops and (name := reads_positions(op.flops, by_position(op))):
        message = f"`flops` reads `{name}`, which has a value for each position in the lists"
        fields.report.error(fields.node.pairs["flops"][1].span, "wrong-type", message)


def _faults(op: Op, tensor: Tensor, fields: Fields) -> Iterator[tuple[str, str]]:
    name, varying = f"`{tensor.name}`", by_position(op)
    if tensor.is_list and fields.get("attention"):
        yield f"{name} is a list, which `attention` does not take", "call it from a `composite`"
    if tensor in op.inputs:
        return
    if op.lists and fields.get("compute") and not tensor.is_list:
        hint = f"write `list({tensor.type_text})`"
        yield f"a formula applies at each position, so {name} must be a list", hint
        return
    if tensor.when and (read := reads_positions(tensor.when, varying)):
        yield f"whether {name} exists depends on `{read}`, which differs between positions", ""
    if op.infer_meta:
        return
    given = expressions.implied(tensor.when.tree) if tensor.when else frozenset()
    if tensor.is_list and not any(
        other.is_list and (not other.optional or other.name in given) for other in op.inputs
    ):
        hint = "give the op a list input, or an `infer_meta` function"
        yield f"nothing gives the length of the list {name}", hint
    read = next(filter(None, (reads_positions(dim.size, varying) for dim in tensor.dims)), "")
    read = read or (tensor.dtype.name if tensor.dtype.name in varying else "")
    if read and not tensor.is_list:
        hint = "make it a list, or give the op an `infer_meta` function"
        yield f"{name} reads `{read}`, which has a value for each position in the lists", hint
