"""A write that autograd or a transform has to follow: the op's pure twin, and then `copy_`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from ...checking import check_inputs
from ...op import Op
from ...protocol import Framework, Tensors
from ...spec import Attributes
from ...unrolling import declared_name
from ...writing import Targets, refusal
from . import internals


def is_followed(tensors: Tensors) -> bool:
    is_tracked = is_grad_enabled() and internals.any_requires_grad(*tensors)
    return is_tracked or internals.is_forward_ad_active() or internals.is_functorch_active()


def check(op: Op, framework: Framework, tensors: Tensors) -> None:
    check_inputs(op, framework, tensors)
    Targets(op, framework, tensors).check(tensors)


def through_copies(
    op: Op, framework: Framework, tensors: Tensors, attributes: Attributes, generator: Any
) -> Tensors:
    check(op, framework, tensors)
    pairs, operands = [(i, o) for i, o in op.aliased if tensors[i] is not None], [*tensors]
    is_tracked = is_grad_enabled() and internals.any_requires_grad(*tensors)
    for i, _ in pairs:
        if is_tracked and (reason := _forbidden_by_autograd(tensors[i])):
            raise refusal(op, i, f"{reason}. Call the op under `torch.no_grad()`", RuntimeError)
        if op.gradient or op.body:  # The gradient may read the values from before the write.
            operands[i] = tensors[i].clone()
    outputs = [*op.pure.dispatch(operands, attributes, generator)]
    for i, o in pairs:
        if internals.is_batched(outputs[o]) > internals.is_batched(tensors[i]):
            raise refusal(op, i, "`vmap` maps its new values, but not it", RuntimeError)
    for i, o in pairs:
        is_constant = declared_name(op.output_names[o]) in op.constant
        outputs[o] = tensors[i].copy_(outputs[o].detach() if is_constant else outputs[o])
    return outputs


def _forbidden_by_autograd(tensor: Tensor) -> str:
    base = internals.base_of(tensor)
    if base.is_leaf and base.requires_grad:
        return f"it is {'a view of ' * (base is not tensor)}a leaf that requires a gradient"
    if base is not tensor and not internals.is_ordinary_view(tensor):
        return "autograd cannot follow a write to a view that was made as this one was"
    return ""
