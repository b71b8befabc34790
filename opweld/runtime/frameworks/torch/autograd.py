"""An eager call as one node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ...composite import Composite, replay_saving
from ...derivatives import refusal
from ...op import Op
from ...protocol import Tensors
from ...spec import Attributes
from ...tracing.graph import as_bits
from . import internals, resuming, writing
from .arrays import TorchArrays
from .gradient import exclude_float8
from .higher_order import with_memory
from .internals import forward_ad_level, is_lazy_zero

Node = Callable[[TorchArrays, Tensors, Attributes, Any], Tensors]


@cache
def node_for(op: Op) -> Node:
    """A function that runs the op under autograd, and gives every public output."""
    if op.writes:
        return partial(writing.through_copies, op)
    return _composite_node(op) if isinstance(op, Composite) else _op_node(op)


def _op_node(op: Op) -> Node:
    # A second derivative must find a path from the saved tensors to the inputs.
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
        return _gradients(ctx, ctx.saved_tensors, cotangents)

    apply = _apply(op, forward, backward)
    return lambda framework, tensors, attributes, generator: apply(
        (framework, attributes, generator), *tensors
    )


def _composite_node(op: Composite) -> Node:
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Any, ...]:
        outputs, saved, pullback = replay_saving(*call)
        ctx.call = call[1], pullback, call[0].inputs, call[2][len(tensors) :]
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
            return _gradients(ctx, saved, cotangents[:-1], anchor)
        with internals.without_autocast():
            return _gradients(ctx, saved, cotangents[:-1], anchor)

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


def _apply(op: Op, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise refusal(op, "forward-mode")

    # A compiled function may call `backward()` on what ran eagerly. Dynamo would then turn a NumPy
    # reference into torch's functions, and unpack a checkpoint's saved tensors twice.
    internals.hide_from_dynamo(forward)
    internals.hide_from_dynamo(backward)
    functions: list[Any] = [forward, backward, jvp]
    methods = {function.__name__: staticmethod(function) for function in functions}
    return internals.direct_apply(type(op.name, (torch.autograd.Function,), methods))


def _gradients(
    ctx: Any, saved: Tensors, cotangents: Tensors, anchor: Any = None
) -> tuple[Any, ...]:
    """Only a composite has an `anchor`."""
    needs, (framework, pullback, *_) = ctx.needs_input_grad[1:], ctx.call
    is_reached = False
    for cotangent in cotangents:
        if cotangent is not None:
            is_reached = True
            if is_lazy_zero(cotangent):
                cotangents = with_memory(cotangents)
    if not is_reached:
        gradients: Tensors = [None] * len(needs)
    elif not (is_grad_enabled() or forward_ad_level() >= 0):
        gradients = pullback.backward(framework.for_backward(), saved, cotangents, needs)
    elif anchor is None:
        gradients = resuming.op_gradients(ctx, pullback, saved, cotangents)
    else:
        gradients = resuming.composite_gradients(ctx, pullback, saved, cotangents, anchor)
    if hasattr(ctx, "handed_over"):
        gradients = resuming.with_handed_over(ctx, gradients)
    return None, *gradients
