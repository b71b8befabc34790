"""The collectives of tensor parallelism, on `torch.distributed`."""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, distributed

from ..adapters.torch_dispatch import is_abstract, is_needed
from ..random import RandomState

_seeded_alike: WeakSet[Any] = WeakSet()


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


def check_seeded_alike(op: str, state: object, group: Any, device: torch.device) -> None:
    """Once for each group, since it waits for the device. Unlike masks would go unnoticed."""
    if group in _seeded_alike or not isinstance(state, RandomState):
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    mine = torch.tensor([state.seed - 2**63, state.offset - 2**63], device=device)
    states = [torch.empty_like(mine) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(states, mine, group=group)
    if not all(torch.equal(each, mine) for each in states):
        raise RuntimeError(
            f"{op}: the ranks of the group have different random states, so their copies of a "
            "replicated tensor would be dropped differently. Call torch.manual_seed with one seed "
            "on all of them, or pass each the same `generator`"
        )
    _seeded_alike.add(group)
