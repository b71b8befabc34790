"""A registered op's autograd kernel: its gradient is a call to another registered op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..meta import Meta
from .torch_schema import Operands

if TYPE_CHECKING:
    from .torch_library import Entry, Registered


def kernel(registered: Registered, entry: Entry) -> Callable[..., Any]:
    """Like a built-in op's, it records one level of autograd, so `torch.func` can nest it."""
    function = _function(registered)

    def autograd(keys: Any, *args: Any) -> Any:
        tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        if not tracked and forward_ad._current_level < 0:
            return _below_autograd(entry, keys, args)
        with enable_single_level_autograd_function():
            return entry.returns(function.apply(keys, *registered.schema.complete(args)))

    return autograd


def _below_autograd(entry: Entry, keys: Any, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return entry.overload.redispatch(keys & torch._C._after_autograd_keyset, *args)


def _function(registered: Registered) -> Any:
    """It returns the saved intermediates too, which ties a second derivative to the inputs."""
    op, schema, saving = registered.op, registered.schema, registered.saving

    def forward(ctx: Any, keys: Any, *args: Any) -> tuple[Any, ...]:
        # `apply` turned both modes off, but an outer transform has yet to see the call.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            outputs = saving.spread(_below_autograd(saving, keys, args))
        ctx.set_materialize_grads(False)
        if op.gradient:
            _save(ctx, registered, schema.unpack(args), outputs)
        return tuple(outputs)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        found = {}
        if any(grad is not None for grad in grads):
            needed = zip(schema.names, ctx.needs_input_grad[1:], strict=True)
            needs = [name for name, need in needed if need]
            found = _gradients(ctx, registered, grads, needs)
        return None, *map(found.get, schema.names)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not supported")

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    body = {name: staticmethod(method) for name, method in methods.items()}
    return type(op.name, (_SingleLevelFunction,), body)


def _save(ctx: Any, registered: Registered, call: Operands, outputs: Sequence[Any]) -> None:
    op = registered.op
    assert op.gradient
    grad_op = op.gradient.op
    known = dict(zip((*op.inputs, *op.outputs._fields), (*call.tensors, *outputs), strict=True))
    operands = [known.get(name) for name in grad_op.inputs]
    # The state is not a saved tensor in an eager call, and a checkpoint counts those.
    ctx.attributes, ctx.state = call.attributes, call.state
    ctx.metas = {
        name: Meta(each.shape, each.dtype)
        for name, each in zip(grad_op.inputs, operands, strict=True)
        if each is not None and not grad_op.reads(name, operands)
    }
    read = (None if name in ctx.metas else known.get(name) for name in grad_op.inputs)
    ctx.save_for_backward(*read)


def _gradients(
    ctx: Any, registered: Registered, grads: Sequence[Any], needs: Sequence[str]
) -> dict[str, Any]:
    op, gradient = registered.op, registered.gradient
    if op.gradient_of:
        raise NotImplementedError(f"{op.name}: second derivatives are not supported")
    if op.gradient is None or gradient is None:
        raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
    grad_op, sources = gradient.op, op.gradient.sources
    found = dict(zip(grad_op.inputs, ctx.saved_tensors, strict=True)) | ctx.metas
    for name, grad in zip(op.outputs._fields, grads, strict=True):
        if grad is None:
            continue
        if name in op.intermediate:
            raise NotImplementedError(f"{op.name}: `{name}` has no gradient: it is an intermediate")
        found[f"{name}_grad"] = grad
    needs = [name for name in needs if name in sources]
    if any(wanted := grad_op.wanted(needs)):
        tensors = [found[name] for name in grad_op.inputs]
        results = gradient(Operands(tensors, ctx.attributes, ctx.state, wanted))
        found.update(zip(grad_op.outputs._fields, results, strict=True))
    return {name: op.gradient.of(name, found) for name in needs}
