"""A registered op's autograd kernel: its gradient is a call to another registered op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...spec import OpSpec
from . import internals
from .autograd import exclude_float8
from .overload import Overload
from .schema import Operands


def kernel(
    op: OpSpec, entry: Overload, saving: Overload, gradient: Overload | None
) -> Callable[..., Any]:
    """Like a built-in op's, it records one level of autograd, so `torch.func` can nest it."""
    function = _function(op, saving, gradient)

    def autograd(keys: Any, *args: Any) -> Any:
        tracked = torch.is_grad_enabled() and internals.any_requires_grad(*args)
        if not (tracked or internals.is_forward_ad_active()):
            return internals.below_autograd(entry.overload, keys, *args)
        with internals.single_level_autograd():
            return entry.returns(function.apply(keys, *entry.schema.complete(args)))

    return autograd


def _function(op: OpSpec, saving: Overload, gradient: Overload | None) -> Any:
    """It returns the saved intermediates too, which ties a second derivative to the inputs."""
    schema, wiring = saving.schema, op.wiring

    def forward(ctx: Any, keys: Any, *args: Any) -> tuple[Any, ...]:
        # `apply` turned both modes off, but an outer transform has yet to see the call.
        with torch.enable_grad(), internals.with_forward_ad():
            outputs = saving.spread(internals.below_autograd(saving.overload, keys, *args))
        ctx.set_materialize_grads(False)
        exclude_float8(ctx, outputs)
        if wiring:
            call = schema.unpack(args)
            values = (*call.tensors, *outputs)
            # The state is not a saved tensor in an eager call, and a checkpoint counts those.
            ctx.attributes, ctx.state, ctx.saving = (
                call.attributes,
                call.state,
                wiring.saving(values),
            )
            ctx.save_for_backward(*ctx.saving.select(values))
        return tuple(outputs)

    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(schema.names))
        if op.gradient_of:
            raise NotImplementedError(f"{op.name}: second derivatives are not supported")
        if wiring is None or gradient is None:
            raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
        for name, cotangent in zip(op.output_names, cotangents, strict=True):
            if cotangent is not None and name in op.intermediate:
                raise NotImplementedError(
                    f"{op.name}: `{name}` has no gradient: it is an intermediate"
                )
        needed = dict(zip(schema.names, ctx.needs_input_grad[1:], strict=True))
        needs = tuple(needed[name] for name in op.inputs)
        wanted, route = wiring.routes(needs)
        results: list[Any] = [None] * len(wanted)
        if any(wanted):
            operands = ctx.saving.gather((*cotangents, *ctx.saved_tensors, *ctx.saving.metas))
            results = gradient(Operands(operands, ctx.attributes, ctx.state, wanted))
        found = dict(zip(op.inputs, route(results, cotangents), strict=True))
        return None, *map(found.get, schema.names)

    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not supported")

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    body = {name: staticmethod(method) for name, method in methods.items()}
    return type(op.name, (internals.SingleLevelFunction,), body)
