"""A registered op's autograd kernel: its gradient is a call to another registered op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...spec import OpSpec
from . import internals
from .kernels import decomposed
from .overload import Overload
from .schema import Operands


def kernel(
    op: OpSpec, entry: Overload, saving: Overload, gradient: Overload | None
) -> Callable[..., Any]:
    """Like a built-in op's, it records one level of autograd, so `torch.func` can nest it."""
    function = _function(op.name, saving, gradient)

    def autograd(keys: Any, *args: Any) -> Any:
        tracked = torch.is_grad_enabled() and internals.any_requires_grad(*args)
        if not (tracked or internals.is_forward_ad_active()):
            return internals.below_autograd(entry.overload, keys, *args)
        call = entry.schema.unpack(args)
        if op.writes:
            return entry.returns(call.op, decomposed(call))
        with internals.single_level_autograd():
            return entry.returns(call.op, function.apply(keys, call, *call.tensors))

    return autograd


def exclude_float8(ctx: Any, outputs: Sequence[Any]) -> None:
    """PyTorch would take them for floats, and give them a gradient."""
    found = [output for output in outputs if output is not None and output.itemsize == 1]
    ctx.mark_non_differentiable(*found)


def _function(name: str, saving: Overload, gradient: Overload | None) -> Any:
    """It returns the saved intermediates too, which ties a second derivative to the inputs."""

    def forward(ctx: Any, keys: Any, call: Operands, *tensors: Any) -> tuple[Any, ...]:
        # `apply` turned both modes off, but an outer transform has yet to see the call.
        with torch.enable_grad(), internals.with_forward_ad():
            result = internals.below_autograd(saving.overload, keys, *saving.schema.pack(call))
        outputs = saving.spread(call, result)
        ctx.set_materialize_grads(False)
        exclude_float8(ctx, outputs)
        # The state is not a saved tensor in an eager call, and a checkpoint counts those.
        ctx.call = call._replace(tensors=())
        if wiring := call.op.wiring:
            ctx.saving = wiring.saving(values := (*tensors, *outputs))
            ctx.save_for_backward(*ctx.saving.select(values))
        return tuple(outputs)

    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        op, _, attributes, state, _ = ctx.call
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (2 + len(op.inputs))
        if op.gradient_of:
            raise NotImplementedError(_unsupported(name, "second"))
        if op.wiring is None or gradient is None:
            raise NotImplementedError(f"{name}: its declaration has no `backward`")
        for output, cotangent in zip(op.output_names, cotangents, strict=True):
            if cotangent is not None and output in op.intermediate:
                raise NotImplementedError(
                    f"{name}: `{output}` has no gradient: it is an intermediate"
                )
        wanted, route = op.wiring.routes(ctx.needs_input_grad[2:])
        results: list[Any] = [None] * len(wanted)
        if any(wanted):
            operands = ctx.saving.gather((*cotangents, *ctx.saved_tensors, *ctx.saving.metas))
            results = gradient(Operands(op.gradient.op, operands, attributes, state, wanted))
        return None, None, *route(results, cotangents)

    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(_unsupported(name, "forward-mode"))

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    body = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (internals.SingleLevelFunction,), body)


def _unsupported(name: str, what: str) -> str:
    return (
        f"{name}: {what} derivatives need a formula or a `twin` in its declaration, and a call to "
        "its own function that is not traced, as by `torch.compile` or `linearize`"
    )
