"""A `LinearLoss` under PyTorch's own autograd, as tracing and `torch.func` need it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...derivatives import scattered
from ...linear_loss import LinearLoss, Pullback, dtypes_of
from ...protocol import Tensors
from ...spec import Mask
from . import internals, library, recomputing
from .primitives import TorchPrimitives
from .schema import Operands


class _Functional(TorchPrimitives):
    """It writes to no tensor, since a tracer or a transform may be watching."""

    def wide_product(self, a: Tensor, b: Tensor, total: Tensor | None) -> Tensor:
        product = super().wide_product(a, b, None)
        return product if total is None else total + product

    def scaled(self, x: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
        return (x if factor is None else x * factor).to(dtype)


_ARRAYS = _Functional()


def apply(loss: LinearLoss, tensors: Tensors) -> Tensor:
    if internals.is_forward_mode():
        return loss.smooth(_ARRAYS, tensors)
    needs = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
    if not (torch.is_grad_enabled() and any(needs)):
        return loss.value(_ARRAYS, tensors)
    return _Function.apply(_Call(loss, needs), *tensors)[0]  # type: ignore[no-untyped-call]


class _Call:
    """Not a tuple, which `torch.func` would search for tensors."""

    def __init__(self, loss: LinearLoss, needs: Mask) -> None:
        self.loss, self.needs = loss, needs

    def differentiate(self, inputs: Tensors, needs: Mask) -> tuple[Tensor, Pullback]:
        """By the registered ops: `torch.func.vjp` would refuse to run inside a checkpoint."""
        op, attributes = self.loss[:2]
        assert op.wiring is not None and op.gradient is not None
        outputs = library.register(op).saving(Operands(op, inputs, attributes))
        saving, gradient = op.wiring.saving((*inputs, *outputs)), library.register(op.gradient.op)
        saved, (wanted, route) = saving.select((*inputs, *outputs)), op.wiring.routes(needs)

        def pullback(cotangent: Tensor) -> Tensors:
            cotangents = [cotangent if public else None for public in op.public]
            operands = saving.gather((*cotangents, *saved, *saving.metas))
            call = Operands(gradient.op, operands, attributes, None, wanted)
            return route(gradient.public(call), cotangents)

        return outputs[op.public.index(True)], pullback


class _Function(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Any, ...]:
        value, saved = call.loss.forward(_ARRAYS, tensors, call.needs, call.differentiate)
        return value, *(saved if call.loss.summed else ())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        (ctx.call, *tensors), gradients = inputs, output[1:]
        ctx.mark_non_differentiable(*(gradient for gradient in gradients if gradient is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *gradients)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None, *_: None) -> tuple[Any, ...]:
        loss, needs = ctx.call.loss, ctx.call.needs
        if cotangent is None:
            return None, *[None] * len(needs)
        given = *ctx.saved_tensors, cotangent

        def fast(_: None, *given: Tensor) -> Tensors:
            saved, dtypes = given[-len(needs) - 1 : -1], dtypes_of(given[: len(needs)])
            return loss.backward(_ARRAYS, saved, dtypes, given[-1], needs, ctx.call.differentiate)

        def smooth(_: None, *given: Tensor) -> Tensors:
            needed = [i for i, is_needed in enumerate(needs) if is_needed]
            found = recomputing.pull_back(
                lambda *tensors: [loss.smooth(_ARRAYS, tensors)],
                needed,
                given[: len(needs)],
                given[-1:],
            )
            return scattered(found, needed, len(needs))

        if not (torch.is_grad_enabled() or internals.is_forward_mode()):
            return None, *fast(None, *given)
        return None, *recomputing.call(smooth, given, None, fast)
