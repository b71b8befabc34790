"""`create_graph=True` for an eager node, which has saved no more than its first order needs.

An input that was not saved is replaced by zeros. Whatever gradient reaches those is handed to the
node, which adds it to the real input's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...derivatives import scattered
from ...meta import Meta
from ...op import SavedCall
from ...protocol import Tensors
from ...spec import Mask
from ...tracing.graph import ABSENT
from ...tracing.replay import plain_step
from ...tracing.reverse import SavedReplay, saved_places
from . import internals
from .arrays import DTYPES
from .higher_order import Call


def op_gradients(node: Any, call: SavedCall, saved: Tensors, cotangents: Tensors) -> Tensors:
    op, saving, needs = call.op, call.saving, node.needs_input_grad[1:]
    if op.gradient is None:
        raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
    count = len(op.inputs)
    values = scattered(saved, saving.saved, count + len(op.output_names))
    like = next(cotangent for cotangent in cotangents if cotangent is not None)
    lent = {
        i: meta
        for i, meta in zip(saving.lent, saving.metas[1:], strict=True)
        if i not in saving.saved
    }
    for i, meta in lent.items():
        values[i] = _zeros(meta, like)
    if not saving.has_inputs and (moving := [i for i in lent if needs[i]]):
        anchor = next(y for y in values[count:] if y is not None and y.requires_grad)
        for i, port in zip(moving, _ports(node, anchor, moving, values), strict=True):
            values[i] = port
    outputs = values[count:]
    if op.lists:  # Zeros are filled in for them by their shapes.
        outputs = [
            y if y is not None else meta and _zeros(meta, like)
            for y, meta in zip(outputs, saving.outputs, strict=True)
        ]
    return _resumed(call, needs).gradients(values[:count], outputs, cotangents)


def composite_gradients(
    node: Any, call: SavedReplay, saved: Tensors, cotangents: Tensors, anchor: Tensor
) -> Tensors:
    """It replays the graph under autograd, with each value that was saved in its place."""
    framework, _, metas, others = node.call
    needs, topology = node.needs_input_grad[1:], call.program.topology
    inputs = [meta and _zeros(Meta(*meta), anchor) for meta in metas]
    moving, keeps_graph = (
        [i for i, is_needed in enumerate(needs) if is_needed],
        torch.is_grad_enabled(),
    )
    with torch.enable_grad():
        ports = _ports(node, anchor, moving, inputs)
        for i, port in zip(moving, ports, strict=True):
            inputs[i] = port
        values: dict[int, Any] = {ABSENT: None}
        values |= zip(topology.arguments, (*inputs, *others), strict=True)
        remaining = iter(saved)
        for i, (step, note) in enumerate(zip(topology.steps, call.notes, strict=True)):
            given = [values[slot] for slot in step.inputs]
            known = [(at, next(remaining)) for at in saved_places(step, note)]
            if note is not None and step.kind == "op":
                results = _resume_op(note, given[:-1], dict(known))
            else:
                for at, value in known:
                    if at is not None and value is not None:
                        given[at] = _restored(given[at], value)
                results = plain_step(step, framework, call.parameters[i], given)
            values |= {
                slot: y for slot, y in zip(step.outputs, results, strict=True) if slot != ABSENT
            }
        pairs = [(values[slot], dy) for slot, dy in zip(topology.results, cotangents, strict=True)]
        pairs = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        found = (
            torch.autograd.grad(
                [y for y, _ in pairs],
                ports,
                [dy for _, dy in pairs],
                create_graph=keeps_graph,
                allow_unused=True,
            )
            if pairs
            else [None] * len(ports)
        )
    return scattered(found, moving, len(needs))


def with_handed_over(node: Any, gradients: Tensors) -> list[Any]:
    """The node's gradients, plus any that its zeros have been given in this backward pass."""
    totals = [*gradients]
    for handed in node.handed_over.pop(internals.backward_pass(), ()):
        for i, gradient in handed.items():
            totals[i] = gradient if totals[i] is None else totals[i] + gradient
    return totals


def _resumed(call: SavedCall, needs: Mask = ()) -> Call:
    return Call(call.op, call.attributes, call.state, needs, resumes=not call.saving.has_inputs)


def _resume_op(call: SavedCall, tensors: Tensors, known: Mapping[Any, Tensor]) -> Tensors:
    count = len(tensors)
    tensors = [
        x
        if x is None
        else _restored(x, known[i] if i in known else _zeros(Meta(x.shape, x.dtype), x))
        for i, x in enumerate(tensors)
    ]
    outputs = {i - count: y for i, y in known.items() if i >= count}
    if call.op.gradient is None:
        return call.op.dispatch(tensors, call.attributes, call.state)
    with internals.without_forward_ad():
        return replace(_resumed(call), known=outputs).outputs(tensors)


def _zeros(meta: Any, like: Tensor) -> Tensor:
    return torch.zeros((), dtype=DTYPES[meta.dtype], device=like.device).expand(meta.shape)


def _ports(node: Any, anchor: Tensor, positions: Sequence[int], zeros: Tensors) -> Tensors:
    """The zeros at those positions, tied to the node through `anchor`, one of its outputs."""
    vars(node).setdefault("handed_over", {})
    apply: Any = _Ports.apply
    return apply(node.handed_over, positions, anchor, [zeros[i] for i in positions])


class _Ports(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: Any, positions: Sequence[int], anchor: Tensor, zeros: Any) -> Any:
        ctx.box, ctx.positions = box, positions
        ctx.set_materialize_grads(False)
        return tuple(zeros)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        handed = {i: g for i, g in zip(ctx.positions, gradients, strict=True) if g is not None}
        ctx.box.setdefault(internals.backward_pass(), []).append(handed)
        return None, None, None, None


class _Restored(torch.autograd.Function):
    """The second's values, with the first's place in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _restored(x: Tensor, values: Tensor) -> Tensor:
    apply: Any = _Restored.apply
    return apply(x, values.detach())
