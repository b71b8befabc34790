"""The collectives of tensor parallelism, on `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from ..adapters.torch_dispatch import is_abstract, is_needed
from ..adapters.torch_random import TensorState, from_tensor, to_tensor


class AllReduce(torch.autograd.Function):
    """Partial sums become one replicated tensor, so every rank has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        if is_needed([x]) and is_abstract([x]):  # A graph holds no collective that works in place.
            collectives = torch.ops._c10d_functional
            pending = collectives.all_reduce(x.contiguous(), "sum", group.group_name)
            return collectives.wait_tensor(pending)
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
    if is_needed([like]) and is_abstract([like]):
        collectives = torch.ops._c10d_functional
        pending = collectives.broadcast(words, 0, group.group_name)
        return TensorState(collectives.wait_tensor(pending))
    words = words.clone()
    distributed.broadcast(words, group=group, group_src=0)
    return from_tensor(words)
