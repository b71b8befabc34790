"""A gated MLP as one node of autograd, which keeps two of its three wide tensors."""

from __future__ import annotations

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...generated import api as ops
from ...runtime.frameworks.torch import internals
from .forms import form_now
from .fused import activation_now, gated, glu, is_transformed, product_dtype, servable


def gated_mlp(gate: Any, up: Any, activation: Any, down: Any, x: Any) -> Any:
    """down(activation(gate(x)) * up(x))."""
    layers = gate, up, down
    if (
        torch.is_grad_enabled()
        and not is_transformed()
        and (name := activation_now(activation))
        and all(form_now(layer) == "linear" and layer.bias is None for layer in layers)
        and servable(x, *(weights := [layer.weight for layer in layers]))
        and down.weight.requires_grad
        and gate.weight.shape == up.weight.shape
        and (dtype := product_dtype(x, *weights))
    ):
        tensors = (tensor.to(dtype) for tensor in (x, *weights))
        return _GatedMlp.apply(name, *tensors)  # type: ignore[no-untyped-call]
    return down(gated(activation, gate(x), up(x)))


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up = functional.linear(x, weights[0]), functional.linear(x, weights[1])
        ctx.activation = activation
        ctx.save_for_backward(x, gate, up, *weights)
        # Autograd forbids in-place work on an output that is a view.
        return functional.linear(glu(activation, gate, up), weights[2]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, gate_weight, up_weight, down_weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_gradients_with_graph(
                ctx, grad, tensors[0], gate_weight, up_weight, down_weight
            )
        x, gate, up, rows = (t.reshape(t.shape[:-1].numel(), t.shape[-1]) for t in (*tensors, grad))
        _, needs_x, needs_gate, needs_up, _ = ctx.needs_input_grad
        with internals.without_autocast():
            out, d_gate, d_up = ops.glu_with_gradients(
                gate, up, rows @ down_weight, activation=ctx.activation
            )
            d_x = (d_gate @ gate_weight).addmm_(d_up, up_weight) if needs_x else None
            return (
                None,
                None if d_x is None else d_x.view(tensors[0].shape),
                d_gate.T @ x if needs_gate else None,
                d_up.T @ x if needs_up else None,
                rows.T @ out,
            )


def _gradients_with_graph(ctx: Any, grad: Tensor, *inputs: Tensor) -> list[Tensor | None]:
    """For `create_graph=True` it runs the block again, under autograd."""
    x, *weights = own = [tensor.view_as(tensor) for tensor in inputs]
    with internals.without_autocast():
        gate, up = (functional.linear(x, weight) for weight in weights[:2])
        out = functional.linear(glu(ctx.activation, gate, up), weights[2])
    needs = ctx.needs_input_grad[1:]
    found = iter(torch.autograd.grad(out, [*compress(own, needs)], grad, create_graph=True))
    return [next(found) if is_needed else None for is_needed in needs]
