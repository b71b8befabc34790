"""What a registered op does below autograd: on real tensors, and on fake ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...checking import check_inputs, infer
from ...op import Op
from ...plan import contiguous_strides
from ...protocol import Tensors
from ...rules import Scope
from . import internals, random
from .arrays import ARRAYS, DTYPES
from .schema import Operands


def real(call: Operands, wanted: tuple[bool, ...]) -> list[Any]:
    op, state = call.op, None
    if op.check_attributes(*call.attributes)[1]:
        state = random.from_tensor(random.check_tensor(op, call.state, device(op, call.tensors)))
    outputs = op.run(ARRAYS, call.tensors, call.attributes, state, wanted)
    for name, output in zip(op.output_names, outputs, strict=True):
        # NumPy gives an empty array, or an axis of size 1, strides of its own choosing.
        if output is not None and output.is_cpu and not (op.writes and name in op.inplace.values()):
            output.as_strided_(output.shape, _strides(op, name, output.shape))
    return outputs


def decomposed(call: Operands) -> Tensors:
    """The op's own function, which calls other ops that autograd then differentiates."""
    op = call.op
    attributes, generator = with_groups(op, call.attributes), None
    if op.check_attributes(*attributes)[1]:
        generator = random.TensorState(
            random.check_tensor(op, call.state, device(op, call.tensors))
        )
    return op.dispatch(call.tensors, attributes, generator)


def with_groups(op: Op, attributes: Sequence[Any]) -> tuple[Any, ...]:
    """A graph holds a process group by its `group_name`. This looks each one up."""
    return tuple(
        internals.process_group(attribute)
        if i in op.groups and attribute is not None
        else attribute
        for i, attribute in enumerate(attributes)
    )


def fake(call: Operands, wanted: tuple[bool, ...]) -> list[Any]:
    """InferMeta's outputs. Its sizes may be symbolic."""
    op = call.op
    if op.undecided:
        raise NotImplementedError(
            f"{op.name}: only its body knows whether `{op.undecided[0]}` exists, so it cannot run "
            "without data. Declare the output with `when`"
        )
    place = device(op, call.tensors)
    attributes, draws = op.check_attributes(*call.attributes)
    metas = check_inputs(op, ARRAYS, call.tensors)
    outputs = infer(op, metas, attributes, wanted, Scope(require)).outputs
    if draws:
        random.check_tensor(op, call.state, place)
    return [
        torch.empty_strided(
            meta.shape,
            _strides(op, name, meta.shape),
            dtype=DTYPES[meta.dtype],
            device=place,
        )
        if (meta := outputs.get(name))
        else None
        for name in op.output_names
    ]


def device(op: Op, tensors: Tensors) -> torch.device:
    """That of the first input. Others on another device are refused when the call is checked."""
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            return tensor.device
    raise TypeError(f"{op.name}: at least one input must be a tensor")


def require(condition: Any, message: Callable[[], str]) -> None:
    symbolic = isinstance(condition, torch.SymBool)
    internals.check_value(condition if symbolic else bool(condition), message)


def _strides(op: Op, name: str, shape: Sequence[Any]) -> tuple[Any, ...]:
    return contiguous_strides(tuple(shape), op.layouts.get(name, ()))
