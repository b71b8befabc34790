"""An op as a node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo import eval_frame

from ..tape import Tape

if TYPE_CHECKING:
    from ..op import Op


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable`, with no wrapper for eager calls to pay for, and no import.

    A compiled function may call `backward()` on what ran eagerly. Dynamo would then turn a NumPy
    reference into torch's functions, and unpack a checkpoint's saved tensors twice.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # Nor is it inlined into a caller.


hide_from_dynamo(Tape.forward)
hide_from_dynamo(Tape.backward)


@cache
def function_for(op: Op) -> Any:
    """An autograd function named after the op. It returns the saved intermediates too."""

    def forward(ctx: Any, call: tuple[Any, Any, Any], *tensors: Any) -> tuple[Any, ...]:
        adapter, attributes, generator = call
        ctx.tape = Tape(op, adapter, attributes)
        outputs, saved = ctx.tape.forward(tensors, generator)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs = [
            name for name, needed in zip(op.inputs, ctx.needs_input_grad[1:], strict=True) if needed
        ]
        found = {}
        if any(grad is not None for grad in grads):
            saved = ctx.saved_tensors
            found = ctx.tape.backward(saved, grads, needs)
            if torch.is_grad_enabled():
                found = {
                    name: _Final.apply(op.name, grad, *saved, *grads)  # type: ignore[no-untyped-call]
                    for name, grad in found.items()
                    if grad is not None
                }
        return None, *map(found.get, op.inputs)

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{op.name}: forward-mode derivatives are not supported")

    hide_from_dynamo(backward)
    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    body = {name: staticmethod(method) for name, method in methods.items()}
    return type(op.name, (torch.autograd.Function,), body)


class _Final(torch.autograd.Function):
    """Ties a gradient to all that it came from, so that a second derivative raises and is not 0."""

    @staticmethod
    def forward(ctx: Any, op: str, grad: torch.Tensor, *sources: Any) -> torch.Tensor:
        ctx.op = op
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(f"{ctx.op}: second derivatives are not supported")
