"""What a registered op does below autograd: on real tensors, on fake ones, and under vmap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import planner
from ..meta import Meta
from ..plan import contiguous_strides
from ..rules import Scope
from . import torch_random
from .torch_schema import Operands

if TYPE_CHECKING:
    from ..op import Op
    from .base import Adapter


def real(op: Op, adapter: Adapter, call: Operands, wanted: tuple[bool, ...]) -> list[Any]:
    state = None
    if op.check_attributes(*call.attributes)[1]:
        state = torch_random.from_tensor(
            torch_random.check_tensor(op, call.state, device(op, call))
        )
    outputs, _ = op.run(adapter, call.tensors, call.attributes, state, wanted)
    for name, each in zip(op.outputs._fields, outputs, strict=True):
        # NumPy gives an empty array, or an axis of size 1, strides of its own choosing.
        if each is not None and each.is_cpu:
            each.as_strided_(each.shape, _strides(op, name, each.shape))
    return outputs


def fake(op: Op, call: Operands, wanted: tuple[bool, ...]) -> list[Any]:
    """InferMeta's outputs. Its sizes may be symbolic."""
    if op.undecided:
        raise NotImplementedError(
            f"{op.name}: only its body knows whether `{op.undecided[0]}` exists, so it cannot run "
            "without data. Declare the output with `when`"
        )
    place = device(op, call)
    attributes, draws = op.check_attributes(*call.attributes)
    metas = [
        _meta(op, name, each) if isinstance(each, Tensor) else each
        for name, each in zip(op.inputs, call.tensors, strict=True)
    ]
    outputs = planner.infer(op, metas, attributes, wanted, Scope(require)).outputs
    if draws:
        torch_random.check_tensor(op, call.state, place)
    return [
        torch.empty_strided(
            meta.shape,
            _strides(op, name, meta.shape),
            dtype=getattr(torch, meta.dtype.name),
            device=place,
        )
        if (meta := outputs.get(name))
        else None
        for name in op.outputs._fields
    ]


def batched(overload: Any, info: Any, axes: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """One call for each sample: a declaration does not say which axes are independent."""
    if not info.batch_size:
        raise ValueError(f"{overload.name()}: vmap needs at least one sample")
    samples = [
        overload(
            *(
                each.select(axis, i) if isinstance(axis, int) else each
                for each, axis in zip(args, axes, strict=True)
            )
        )
        for i in range(info.batch_size)
    ]
    if not isinstance(samples[0], tuple):
        return (None, None) if samples[0] is None else (torch.stack(samples), 0)
    outputs = tuple(
        None if each[0] is None else torch.stack(each) for each in zip(*samples, strict=True)
    )
    return outputs, tuple(None if each is None else 0 for each in outputs)


def device(op: Op, call: Operands) -> torch.device:
    """The one device of all the inputs."""
    given = [
        (name, each.device)
        for name, each in zip(op.inputs, call.tensors, strict=True)
        if isinstance(each, Tensor)
    ]
    if not given:
        raise TypeError(f"{op.name}: at least one input must be a tensor")
    first, place = given[0]
    for name, other in given:
        if other != place:
            raise ValueError(f"{op.name}: `{name}` must be on {place}, like `{first}`, got {other}")
    return place


def require(condition: Any, message: Callable[[], str]) -> None:
    symbolic = isinstance(condition, torch.SymBool)
    torch._check_value(condition if symbolic else bool(condition), message)


def _meta(op: Op, name: str, tensor: Tensor) -> Meta:
    try:
        return Meta(tensor.shape, tensor.dtype)
    except TypeError as error:
        raise TypeError(f"{op.name}: `{name}`: {error}") from None


def _strides(op: Op, name: str, shape: Sequence[Any]) -> tuple[Any, ...]:
    return contiguous_strides(tuple(shape), op.layouts.get(name, ()))
