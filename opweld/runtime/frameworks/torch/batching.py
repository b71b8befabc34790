"""A registered op under `torch.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import axes
from ...checking import infer
from ...meta import Meta
from . import internals
from .arrays import ARRAYS
from .overload import Overload
from .schema import Operands


def rule(
    register: Callable[[Any], Any], entry: Overload, info: Any, dims: Sequence[Any], *args: Any
) -> tuple[Any, Any]:
    call = entry.schema.unpack(args)
    outputs = _folded(register, call, entry, info.batch_size, dims)
    if outputs is None:
        stacked = _looped(entry.overload, info.batch_size, dims, args)
        return stacked, internals.tree_map_only(Tensor, lambda _: 0, stacked)
    found = [None if output is None else axis for output, axis in outputs]
    return entry.returns(call.op, [output for output, _ in outputs]), entry.returns(call.op, found)


def _folded(
    register: Callable[[Any], Any], call: Operands, entry: Overload, count: int, dims: Sequence[Any]
) -> list[tuple[Tensor | None, int]] | None:
    """One call for all samples. A mask follows its own state, so a call that draws cannot be."""
    op, mapped = call.op, dict(zip(entry.schema.names, dims, strict=False))
    attributes, draws = op.check_attributes(*call.attributes)
    if draws or op.undecided or op.lists:
        return None
    tensors = dict(zip(op.inputs, call.tensors, strict=True))
    dim_of = {name: dim for name in tensors if isinstance(dim := mapped.get(name), int)}
    metas = [_sample(tensor, dim_of.get(name)) for name, tensor in tensors.items()]
    wanted = entry.wanted(call)
    # Another process that loads a compiled graph would lack an op that was generated for it.
    is_eager = not (internals.is_recording() or internals.is_faking())
    if not (joining := axes.joining(op, metas, attributes, wanted, [*dim_of], count, is_eager)):
        return None
    whole, plan = joining
    if whole is not op:
        registered = register(whole)
        entry = registered.public if op.gradient_of or wanted == op.public else registered.saving
    for name in plan.keys() & tensors.keys():
        tensor, (axis, apart, shape) = tensors[name], plan[name]
        if isinstance(tensor, Meta):
            tensors[name] = Meta(shape, tensor.dtype)
        else:
            tensor = (
                tensor.movedim(dim_of[name], axis) if name in dim_of else tensor.unsqueeze(axis)
            )
            padded = (*apart[:axis], tensor.shape[axis], *apart[axis + 1 :])
            tensors[name] = tensor.reshape(padded).expand(apart).reshape(shape)
    results = entry(call._replace(op=whole, tensors=[*tensors.values()]))
    samples, found = infer(op, metas, attributes, wanted).outputs, []
    for name, result in zip(op.output_names, results, strict=True):
        axis = 0
        if result is not None:
            axis, shape = plan[name].axis, samples[name].shape
            result = result.reshape(*shape[:axis], count, *shape[axis:])
        found.append((result, axis))
    return found


def _sample(tensor: Any, dim: int | None) -> Meta | None:
    meta = ARRAYS.meta(tensor) if isinstance(tensor, Tensor) else tensor
    return meta if dim is None else Meta((*meta.shape[:dim], *meta.shape[dim + 1 :]), meta.dtype)


def _looped(overload: Any, count: int, dims: Sequence[Any], args: Sequence[Any]) -> Any:
    if not count:
        raise ValueError(f"{overload.name()}: vmap needs at least one sample")
    return _stacked([overload(*_selected(args, dims, i)) for i in range(count)])


def _selected(arg: Any, dim: Any, sample: int) -> Any:
    if isinstance(dim, list | tuple):
        return [_selected(*pair, sample) for pair in zip(arg, dim, strict=True)]
    return arg.select(dim, sample) if isinstance(dim, int) else arg


def _stacked(samples: Sequence[Any]) -> Any:
    if isinstance(first := samples[0], list | tuple):
        return type(first)(map(_stacked, zip(*samples, strict=True)))
    return None if first is None else torch.stack([*samples])
