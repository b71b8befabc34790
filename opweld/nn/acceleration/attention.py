"""Our attention in the place of PyTorch's function, wherever it is the faster."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...generated import api as ops
from . import originals
from .fused import HALVES, product_dtype, servable

_WIDEST_HEAD = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`."""
    op: Any = originals.attention
    is_usual = not (isinstance(scale, Tensor) or (is_causal and attn_mask is not None))
    if is_usual and not torch.compiler.is_exporting() and _serves(query, key, value, attn_mask):
        op = ops.scaled_dot_product_attention
    return op(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _serves(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not (servable(query, key, value) and query.ndim == key.ndim == value.ndim == 4):
        return False
    if key.shape[1] != value.shape[1]:
        return False
    if mask is not None and (type(mask) is not Tensor or mask.requires_grad):
        return False
    dtype = product_dtype(query)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        return False
    on_tensor_cores = dtype in HALVES and max(query.shape[-1], value.shape[-1]) <= _WIDEST_HEAD
    return on_tensor_cores or not query.is_cuda


class _Redirecting(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_attention = function is originals.attention
        return (attend if is_attention else function)(*args, **(kwargs or {}))


def dispatched(dispatch: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers' dispatcher, which still picks the backend. Only PyTorch's function is replaced."""
    if torch.compiler.is_compiling():
        return dispatch(*args, **kwargs)
    with _Redirecting():
        return dispatch(*args, **kwargs)
