"""A registered op under `torch.vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import axes
from ...checking import infer
from ...meta import Meta
from ...op import Op
from .arrays import ARRAYS
from .overload import Overload


def rule(op: Op, entry: Overload, info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    outputs = _folded(op, entry, info.batch_size, dims, args)
    if outputs is None:
        outputs = [
            (x, 0) for x in entry.spread(_looped(entry.overload, info.batch_size, dims, args))
        ]
    values = entry.returns([output for output, _ in outputs])
    return values, entry.returns([None if output is None else axis for output, axis in outputs])


def _folded(
    op: Op, entry: Overload, count: int, dims: Sequence[Any], args: Sequence[Any]
) -> list[tuple[Tensor | None, int]] | None:
    """One call for all samples. A mask follows its own state, so a call that draws cannot be."""
    call, mapped = entry.schema.unpack(args), dict(zip(entry.schema.names, dims, strict=False))
    attributes, draws = op.check_attributes(*call.attributes)
    if draws or op.undecided:
        return None
    tensors = dict(zip(op.inputs, call.tensors, strict=True))
    dim_of = {name: dim for name in tensors if isinstance(dim := mapped.get(name), int)}
    metas = [_sample(tensor, dim_of.get(name)) for name, tensor in tensors.items()]
    wanted = entry.shown if call.wanted is None else tuple(call.wanted)
    if (plan := axes.joined(op, metas, attributes, wanted, [*dim_of], count)) is None:
        return None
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
    results = entry(call._replace(tensors=[*tensors.values()]))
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
    pairs = [*zip(args, dims, strict=True)]
    samples = [
        overload(*(arg.select(dim, i) if isinstance(dim, int) else arg for arg, dim in pairs))
        for i in range(count)
    ]
    if not isinstance(samples[0], tuple):
        return None if samples[0] is None else torch.stack(samples)
    outputs = zip(*samples, strict=True)
    return tuple(None if results[0] is None else torch.stack(results) for results in outputs)
