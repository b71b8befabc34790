"""The collectives of tensor parallelism, on `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from . import internals
from .modes import is_abstract
from .random import TensorState, from_tensor, to_tensor


class AllReduce(torch.autograd.Function):
    """Partial sums become one replicated tensor, so every rank has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        if is_abstract([x]):
            return internals.traceable_collective("all_reduce", x.contiguous(), "sum", group)
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            grad = AllReduceGradient.apply(grad, ctx.group)  # type: ignore[no-untyped-call]
        return grad, None


class AllReduceGradient(torch.autograd.Function):
    """A replicated tensor feeds work that is split, so each rank has a part of the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return AllReduce.apply(grad, ctx.group), None  # type: ignore[no-untyped-call]


def agreed_state(state: Any, group: Any, like: Tensor) -> Any:
    """The first rank's random state, as the ranks may have drawn differently between calls.

    On a GPU it stays in device memory, so the host does not wait for the other ranks.
    """
    if distributed.get_world_size(group) == 1:
        return state
    words = to_tensor(state, like.device)
    if is_abstract([like]):
        return TensorState(internals.traceable_collective("broadcast", words, 0, group))
    words = words.clone()
    distributed.broadcast(words, group=group, group_src=0)
    return from_tensor(words)
