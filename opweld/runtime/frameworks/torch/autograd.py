"""An eager call as one node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...composite import Composite, replay_saving
from ...op import Op
from ...protocol import Tensors
from ...spec import Attributes
from ...tracing.graph import as_bits
from . import internals, writing
from .arrays import TorchArrays

Node = Callable[[TorchArrays, Tensors, Attributes, Any], Tensors]


@cache
def node_for(op: Op) -> Node:
    """A function that runs the op under autograd, and gives every public output."""
    if op.writes:
        return partial(writing.through_copies, op)
    return _composite_node(op) if isinstance(op, Composite) else _op_node(op)


def _op_node(op: Op) -> Node:
    # A second derivative must find a path from the saved tensors to the inputs, so as to raise.
    # So one saved intermediate is returned beside the public outputs, and the others are not.
    hidden = [i for i, kept in enumerate(op.kept) if kept and not op.public[i]]
    anchor = next((i for i in hidden if op.output_names[i] not in op.conditional), None)
    dropped = [] if anchor is None else [i for i in hidden if i != anchor]

    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Any, ...]:
        framework, attributes, generator = call
        outputs, saved, pullback = op.forward(framework, tensors, attributes, generator, ())
        ctx.call = framework, pullback
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        for i in dropped:
            outputs[i] = None
        for output in outputs:  # This is asked in line, to spare most calls a frame.
            if output is not None and output.itemsize == 1:
                exclude_float8(ctx, outputs)
        return tuple(outputs)

    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return _gradients(op, ctx, ctx.saved_tensors, cotangents)

    apply = _apply(op, forward, backward)
    return lambda framework, tensors, attributes, generator: apply(
        (framework, attributes, generator), *tensors
    )


def _composite_node(op: Composite) -> Node:
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Any, ...]:
        outputs, saved, pullback = replay_saving(*call)
        ctx.call = call[1], pullback
        # Autograd forbids in-place work on an output that is a view, so each is detached.
        outputs = [None if output is None else output.detach() for output in outputs]
        exclude_float8(ctx, outputs)
        anchor = tensors[op.anchor].new_empty(0, dtype=torch.float32)
        ctx.save_for_backward(*saved, anchor)
        ctx.set_materialize_grads(False)
        return *outputs, anchor

    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        *saved, anchor = ctx.saved_tensors
        internals.release_saved_tensors(ctx)  # The reverse pass then frees each after its last use.
        if not internals.is_autocasting():
            return _gradients(op, ctx, saved, cotangents[:-1], anchor)
        with internals.without_autocast():
            return _gradients(op, ctx, saved, cotangents[:-1], anchor)

    apply = _apply(op, forward, backward)

    def node(
        framework: TorchArrays,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
    ) -> Tensors:
        needs = framework.needs_gradient(tensors)
        graph, arguments = op.bind(framework, tensors, attributes, generator, needs)
        # PyTorch's own nodes are faster than one of Python's, and have derivatives of every order.
        if not graph.program.has_ops or internals.is_forward_ad_active():
            return graph.program.run(framework, graph.parameters, arguments)
        return apply((graph, framework, arguments, as_bits(needs)), *tensors)[:-1]

    return node


def exclude_float8(ctx: Any, outputs: Tensors) -> None:
    """PyTorch would take them for floats, and give them a gradient."""
    found = [output for output in outputs if output is not None and output.itemsize == 1]
    ctx.mark_non_differentiable(*found)


def _apply(op: Op, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not supported")

    # A compiled function may call `backward()` on what ran eagerly. Dynamo would then turn a NumPy
    # reference into torch's functions, and unpack a checkpoint's saved tensors twice.
    internals.hide_from_dynamo(forward)
    internals.hide_from_dynamo(backward)
    functions: list[Any] = [forward, backward, jvp]
    methods = {function.__name__: staticmethod(function) for function in functions}
    return internals.direct_apply(type(op.name, (torch.autograd.Function,), methods))


def _gradients(
    op: Op, ctx: Any, saved: Tensors, cotangents: Tensors, *anchors: Tensor
) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad[1:]
    for cotangent in cotangents:
        if cotangent is not None:
            break
    else:
        return None, *[None] * len(needs)
    framework, pullback = ctx.call
    framework = framework.for_backward()
    if not is_grad_enabled():
        return None, *pullback.backward(framework, saved, cotangents, needs)
    sources = *anchors, *saved, *cotangents
    with torch.no_grad():
        gradients = pullback.backward(framework, saved, cotangents, needs)
    final: Any = Final
    return None, *(None if g is None else final.apply(op.name, g, *sources) for g in gradients)


class Final(torch.autograd.Function):
    """Ties a gradient to all that it came from, so that a second derivative raises and is not 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: str, grad: Tensor, *sources: Tensor | None) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op = inputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError(f"{ctx.op}: second derivatives are not supported")
