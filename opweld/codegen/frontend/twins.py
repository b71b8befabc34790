"""Read `twin`: what computes the same as a hand-written op, and can be differentiated again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..ir.ops import Op, Tensor
from ..source.fields import Fields
from .kernels import function_path


def with_twin(op: Op, fields: Fields, ops: Mapping[str, Op | None]) -> Op:
    """`ops` has None for each of the library's entries that has a fault."""
    if not (link := fields.scalar("twin")):
        return op
    if not fields.get("backward"):
        message = f"`{op.name}` has no gradient, so a `twin` would serve nothing"
        fields.report.error(link.span, "not-differentiable", message, "give it a `backward`")
    if "." in link.text:
        return replace(op, twin=function_path(fields, "twin"))
    twin = fields.knows(link, "twin", ops, "an op of this library") and ops[link.text]
    if twin and (fault := _fault(op, twin)):
        message = f"`{twin.name}` cannot be the twin of `{op.name}`: {fault}"
        fields.report.error(link.span, "wrong-type", message)
    return replace(op, twin=link.text)


def _fault(op: Op, twin: Op) -> str:
    if not (twin.composite or (twin.formula and twin.gradient)):
        return "it is neither a composite nor a formula with a gradient"
    for kind, own, other in (
        ("input", op.inputs, twin.inputs),
        ("output", op.public_outputs, twin.public_outputs),
    ):
        if _types(own) != _types(other):
            return f"its {kind}s must be {_types(own)}"
    names = {attribute.name for attribute in op.attributes}
    if missing := [attribute.name for attribute in twin.attributes if attribute.name not in names]:
        return f"it takes `{missing[0]}`, which `{op.name}` does not"
    if twin.inplace:
        return "it writes in place"
    return "only one of them is random" if bool(op.random) != bool(twin.random) else ""


def _types(tensors: tuple[Tensor, ...]) -> str:
    texts = (f"`{t.name}: {t.type_text}`{' (optional)' * t.optional}" for t in tensors)
    return ", ".join(texts)
