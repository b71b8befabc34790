"""A composite op under `torch.ops`. It decomposes into its body, which autograd differentiates."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch._compile import _disable_dynamo

from . import torch_kernels, torch_random

if TYPE_CHECKING:
    from ..composite import Composite
    from .torch_library import Entry, Registered


def implement(op: Composite, registered: Registered, entry: Entry) -> None:
    def kernel(*args: Any) -> Any:
        call = registered.schema.unpack(args)
        attributes = with_groups(op, call.attributes)
        generator = None
        if op.check_attributes(*attributes)[1]:
            device = torch_kernels.device(op, call)
            generator = torch_random.TensorState(torch_random.check_tensor(op, call.state, device))
        arrays = op.primitives_for(call.tensors)
        return entry.returns(arrays.evaluate(op, call.tensors, attributes, generator))

    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        registered.library.impl(entry.overload, _disable_dynamo(kernel), key)


def with_groups(op: Any, attributes: Any) -> tuple[Any, ...]:
    """A graph holds a process group by its `group_name`. This looks each one up."""
    return tuple(
        torch._C._distributed_c10d._resolve_process_group(each)
        if op.types[name] == "group?" and each is not None
        else each
        for name, each in zip(op.attributes, attributes, strict=True)
    )
