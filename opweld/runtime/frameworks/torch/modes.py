"""What a call on some tensors is subject to, besides plain autograd."""

from __future__ import annotations

import torch
from torch import Tensor

from ...protocol import Tensors
from . import internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_dispatcher(tensors: Tensors) -> bool:
    """Whether a tracer, a transform, a mode or a tensor subclass has to see the call."""
    return bool(internals.dispatch_mode_count()) or is_abstract(tensors) or has_no_data(tensors)


def is_abstract(tensors: Tensors) -> bool:
    """Whether this one call stands for many: for each run of a graph, or each sample of a batch."""
    return (
        internals.is_functorch_active()
        or internals.is_recording()
        or internals.is_faking()
        or any(type(tensor) not in PLAIN_TYPES and internals.is_fake(tensor) for tensor in tensors)
    )


def has_no_data(tensors: Tensors) -> bool:
    return any(
        isinstance(tensor, Tensor)
        and (tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__)
        for tensor in tensors
    )
