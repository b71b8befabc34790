"""Send a call through PyTorch's dispatcher, where a tracer, transform or mode has to see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ..random import RandomState
from . import torch_kernels, torch_library, torch_random
from .torch_random import TensorState
from .torch_schema import Operands

if TYPE_CHECKING:
    from ..op import Op
    from .base import Adapter

_Mode = torch._C._TorchDispatchModeKey


def is_needed(tensors: Sequence[Any]) -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or is_recorded()
        or any(isinstance(each, Tensor) and _has_no_data(each) for each in tensors)
    )


def is_recorded() -> bool:
    """Whether `make_fx` is at work, as it is under `torch.compile` and `torch.export`."""
    if torch._C._len_torch_dispatch_stack() and torch._C._get_dispatch_mode(_Mode.PROXY):
        return True
    return bool(
        torch._C._is_torch_function_mode_enabled()
        and torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


def why_unreadable(tensor: Tensor) -> str:
    """Why its memory is not its elements, if it is not."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return "sparse and nested tensors are not supported"
    if type(tensor).__module__ == "torch.nn.attention.bias":
        return "a CausalBias holds no mask; pass `is_causal=True`, with `causal_align` if need be"
    return ""


def call(
    op: Op, adapter: Adapter, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
) -> list[Any]:
    for name, each in zip(op.inputs, tensors, strict=True):
        if not isinstance(each, Tensor) and (each is not None or name not in op.optional):
            got = "None" if each is None else f"{type(each).__module__}.{type(each).__name__}"
            raise TypeError(f"{op.name}: `{name}` must be {adapter.array_name}, got {got}")
        if each is not None and (reason := why_unreadable(each)):
            raise TypeError(f"{op.name}: `{name}`: {reason}")
    attributes, draws = op.check_attributes(*attributes)
    operands = Operands(tensors, attributes)
    if draws:
        state = random_state(op, adapter, tensors, generator)
        # A graph keeps all its tensors on one device. A real call takes its state by value.
        device = torch_kernels.device(op, operands) if is_abstract(tensors) else "cpu"
        operands = operands._replace(state=torch_random.to_tensor(state, device))
    elif generator is not None:
        adapter.check_generator(op, generator)
    return torch_library.register(op, adapter)(operands)


def random_state(op: Op, adapter: Adapter, tensors: Sequence[Any], generator: Any) -> Any:
    """The state of a call that `is_needed` holds for. It is a `TensorState` if it has no value."""
    if generator is not None:
        adapter.check_generator(op, generator)
    if isinstance(generator, RandomState | TensorState):
        return generator
    device = torch_kernels.device(op, Operands(tensors, ()))
    if device.type != "meta" and not is_abstract(tensors):
        # As an eager call draws it: a checkpoint may be recomputed outside the mode.
        return adapter.random_state(op, generator, tensors)
    if generator is None or device.type == "meta":
        return TensorState(torch_random.draw_tensor(device))
    raise RuntimeError(
        f"{op.name}: tracing and `torch.func` cannot advance `generator`, so masks would repeat. "
        "Leave `generator` out, or pass an opweld.RandomState"
    )


def _has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_abstract(tensors: Sequence[Any]) -> bool:
    """Whether this one call stands for many: for each run of a graph, or each sample of a batch."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or is_recorded()
        or torch._C._get_dispatch_mode(_Mode.FAKE)
        or any(map(is_fake, tensors))
    )
