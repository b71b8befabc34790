"""Attention for Hugging Face `transformers`: the function, and the masks to go with it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, masking_utils

from .functional import scaled_dot_product_attention

NAME = "opweld"

_UNSUPPORTED = {"softcap": "capped scores", "s_aux": "attention sinks"}
_PROPERTIES = """
    _base device dtype grad is_cuda is_leaf is_mkldnn is_nested is_quantized is_sparse layout ndim
    requires_grad shape
"""
_METHODS = "_is_view dim is_conj is_neg size storage_offset stride untyped_storage"
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
"""What a model or `torch.compile` may ask of a mask without reading it."""


def register() -> None:
    AttentionInterface.register(NAME, attention)
    masking_utils.AttentionMaskInterface.register(NAME, mask)


class CausalMask(Tensor):
    """A boolean mask [B, 1, L, S] that is held as its last row, which is all that attention needs.

    A few models compute with their mask. For them it turns into the whole one on first use.
    """

    row: Tensor
    """The keys that the last query may see, as [B, 1, 1, N]. The other S - N are an empty cache."""
    build: Callable[[], Tensor]
    whole: Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.contiguous:  # `generate` asks this of a static cache's masks.
            return args[0]
        if function not in _DESCRIBING:
            args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def _whole(self) -> Tensor:
        if self.whole is None:
            self.whole = self.build()
        return self.whole


def mask(**given: Any) -> Tensor | None:
    """What `sdpa` would get, but never with a row for each query if one row says it all."""
    _check_model(given.get("config"))
    length = given.get("q_length")
    function = given.get("mask_function", masking_utils.causal_mask_function)
    if length is not None and function is masking_utils.bidirectional_mask_function:
        row = _dense(given, q_length=1)
        return None if row is None else row.expand(-1, -1, length, -1)
    if length is None or length == 1 or not _is_causal(function, given):
        return _dense(given)
    start, padding = given.get("q_offset", 0), given.get("attention_mask")
    keys = start + length - given.get("kv_offset", 0)
    if keys == length and (padding is None or _is_full(padding, start + length)):
        return None
    exact = given | {"allow_is_causal_skip": False}
    row = _dense(exact, q_length=1, q_offset=start + length - 1)
    if keys > given["kv_length"] or type(row) is not Tensor:  # A fake tensor has no subclass.
        return _dense(exact)
    short = row.expand(-1, -1, length, -1).as_subclass(CausalMask)
    short.row, short.whole = row[..., :keys], None
    short.build = lambda: _dense(exact)
    return short


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """From [B, H, L, D] to [B, L, H, D]. No weights are returned, as none are stored."""
    for name, meaning in _UNSUPPORTED.items():
        if more.get(name) is not None:
            raise ValueError(
                f'attn_implementation="{NAME}" has no {meaning}, which {type(module).__name__} '
                f'asks for with `{name}`. Use "eager"'
            )
    keys, causal = key.shape[2], False
    if isinstance(attention_mask, CausalMask) and attention_mask.whole is None:
        attention_mask = attention_mask.row
        keys, causal = attention_mask.shape[-1], True
    elif isinstance(attention_mask, CausalMask):
        attention_mask = attention_mask.whole
    elif attention_mask is None:
        wanted = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if wanted and query.shape[2] > 1:  # As for `sdpa`, no mask then means no earlier tokens.
            keys, causal = query.shape[2], True
    elif attention_mask.ndim == 4 and attention_mask.stride(2) == 0:
        attention_mask = attention_mask[:, :, :1]
    if keys != key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    if position_bias is not None:
        attention_mask = _biased(attention_mask, position_bias[..., :keys])
    out = scaled_dot_product_attention(
        query,
        key,
        value,
        attention_mask,
        dropout,
        causal,
        scale=None if scaling is None else float(scaling),
        enable_gqa=bool(1 < key.shape[1] < query.shape[1]),
        causal_align="bottom_right",
    )
    return out.transpose(1, 2), None


def _dense(given: dict[str, Any], **changes: Any) -> Any:
    return masking_utils.sdpa_mask(**given | changes)


def _is_causal(function: Any, given: dict[str, Any]) -> bool:
    """Whether the mask is plainly causal, from an offset that can be read with no wait."""
    window = given.get("local_size")
    if not given.get("allow_is_causal_skip", True) or isinstance(given.get("q_offset"), Tensor):
        return False
    if window is None:
        return function is masking_utils.causal_mask_function
    return given["kv_length"] < window


def _is_full(padding: Tensor, length: int) -> bool:
    if torch.compiler.is_compiling() or type(padding) is not Tensor or padding.is_meta:
        return False
    if padding.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return padding.shape[-1] >= length and bool(padding[:, :length].all())


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _check_model(config: object) -> None:
    """A model with attention of its own would add a boolean mask to its scores, without a word."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    if not (name.startswith("transformers.models.") and name in sys.modules):
        return
    if not hasattr(sys.modules[name], "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(
            f'attn_implementation="{NAME}" cannot serve {type(config).__name__}: its model does '
            "not go through transformers' AttentionInterface"
        )
