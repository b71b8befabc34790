"""An encoder layer that stands in for `torch.nn.TransformerEncoderLayer`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..primitives import Activation
from .blocks import FusedFeedForward, FusedMultiHeadAttention

_NAME = "FusedTransformerEncoderLayer"
_PARTS = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(("linear1", "linear2"), nn.Linear),
    **dict.fromkeys(("norm1", "norm2"), nn.LayerNorm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout),
}


class FusedTransformerEncoderLayer(nn.Module):
    """An attention block and a feed-forward block. Built as Paddle's, and called as torch's."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout_rate: float = 0.1,
        activation: Activation = "relu",
        attn_dropout_rate: float | None = None,
        act_dropout_rate: float | None = None,
        normalize_before: bool = False,
        *,
        epsilon: float = 1e-5,
        bias: bool = True,
        batch_first: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shared: dict[str, Any] = {
            "normalize_before": normalize_before,
            "epsilon": epsilon,
            "bias": bias,
            "device": device,
            "dtype": dtype,
        }
        self.self_attn = FusedMultiHeadAttention(
            d_model,
            nhead,
            dropout_rate,
            dropout_rate if attn_dropout_rate is None else attn_dropout_rate,
            batch_first=batch_first,
            **shared,
        )
        self.ffn = FusedFeedForward(
            d_model,
            dim_feedforward,
            dropout_rate,
            activation=activation,
            act_dropout_rate=act_dropout_rate,
            **shared,
        )

    @classmethod
    def from_torch(cls, layer: nn.TransformerEncoderLayer) -> FusedTransformerEncoderLayer:
        """A layer that computes what `layer` does, with copies of its weights."""
        _check_convertible(layer)
        attention = layer.self_attn
        fused = cls(
            attention.embed_dim,
            attention.num_heads,
            layer.linear1.out_features,
            layer.dropout1.p,
            _activation(layer.activation),
            attention.dropout,
            layer.dropout.p,
            layer.norm_first,
            epsilon=layer.norm1.eps,
            batch_first=attention.batch_first,
            device="meta",
        )
        fused.ffn.dropout_rate, fused.ffn.epsilon = layer.dropout2.p, layer.norm2.eps
        _copy(
            fused.self_attn,
            qkv_weight=attention.in_proj_weight,
            qkv_bias=attention.in_proj_bias,
            linear_weight=attention.out_proj.weight,
            linear_bias=attention.out_proj.bias,
            ln_scale=layer.norm1.weight,
            ln_bias=layer.norm1.bias,
        )
        _copy(
            fused.ffn,
            linear1_weight=layer.linear1.weight,
            linear1_bias=layer.linear1.bias,
            linear2_weight=layer.linear2.weight,
            linear2_bias=layer.linear2.bias,
            ln_scale=layer.norm2.weight,
            ln_bias=layer.norm2.bias,
        )
        return fused.train(layer.training)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        attn_mask: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> Any:
        """The output, or with a `cache` the output and the longer cache.

        `src_mask` and `src_key_padding_mask` are PyTorch's, in which True hides. `is_causal` takes
        the place of `src_mask`. `attn_mask` and `cache` are those of `FusedMultiHeadAttention`.
        """
        batch_axis = 0 if self.self_attn.batch_first else 1
        batched = src.ndim != 2
        x = src if batched else src.unsqueeze(batch_axis)
        if x.ndim != 3:
            raise ValueError(f"{_NAME}: `src` must have rank 2 or 3, got shape {list(src.shape)}")
        batch, length = x.shape[batch_axis], x.shape[1 - batch_axis]
        keys = length if cache is None else cache.shape[-2] + length
        if src_mask is not None and not is_causal:
            heads = self.self_attn.num_heads
            mask = _visible("src_mask", src_mask, (length, keys), (batch * heads, length, keys))
            mask = mask if mask.ndim == 2 else mask.reshape(batch, heads, length, keys)
            attn_mask = _both(attn_mask, mask)
        if src_key_padding_mask is not None:
            shape = (batch, keys) if batched else (keys,)
            mask = _visible("src_key_padding_mask", src_key_padding_mask, shape)
            attn_mask = _both(attn_mask, mask.reshape(batch, 1, 1, keys))
        result = self.self_attn(x, attn_mask=attn_mask, cache=cache, is_causal=is_causal)
        y = result if cache is None else result[0]
        # In the order that the rows lie in memory, so that no product has to copy them.
        y = self.ffn(y.transpose(0, 1)).transpose(0, 1) if batch_axis else self.ffn(y)
        y = y if batched else y.squeeze(batch_axis)
        return y if cache is None else (y, result[1])


def _visible(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """One of PyTorch's masks, with True to keep."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{_NAME}: `{name}` must be boolean or floating-point, got {mask.dtype}")
    if not any(mask.ndim == len(shape) and mask.shape == shape for shape in shapes):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"{_NAME}: `{name}` must have shape {expected}, got {list(mask.shape)}. "
            "For a mask that broadcasts, with True to keep, use `attn_mask`"
        )
    return ~mask if mask.dtype == torch.bool else mask


def _both(a: Tensor | None, b: Tensor) -> Tensor:
    if a is None:
        return b
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -torch.inf)
    return torch.where(b, a, -torch.inf) if b.dtype == torch.bool else a + b


def _check_convertible(layer: nn.TransformerEncoderLayer) -> None:
    where = f"{_NAME}.from_torch"
    if not isinstance(layer, nn.TransformerEncoderLayer):
        raise TypeError(
            f"{where}: `layer` must be a torch.nn.TransformerEncoderLayer, "
            f"got {type(layer).__name__}"
        )
    for method in ("forward", "_sa_block", "_ff_block"):
        if getattr(type(layer), method) is not getattr(nn.TransformerEncoderLayer, method):
            raise TypeError(f"{where}: `layer` overrides `{method}`, which cannot be converted")
    for name, kind in _PARTS.items():
        if (found := type(getattr(layer, name))) is not kind:
            raise TypeError(
                f"{where}: `layer.{name}` must be a torch.nn.{kind.__name__}, got {found.__name__}"
            )
    attention = layer.self_attn
    if attention.in_proj_weight is None or attention.bias_k is not None or attention.add_zero_attn:
        raise ValueError(
            f"{where}: `layer.self_attn` must not use kdim, vdim, add_bias_kv or add_zero_attn"
        )


def _activation(function: Any) -> Activation:
    if function in (functional.relu, torch.relu) or type(function) is nn.ReLU:
        return "relu"
    if function is functional.silu or type(function) is nn.SiLU:
        return "silu"
    if function is functional.gelu:
        return "gelu"
    if type(function) is nn.GELU:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    raise ValueError(
        f"{_NAME}.from_torch: `layer.activation` must be torch's ReLU, GELU or SiLU, "
        f"got {function!r}"
    )


def _copy(module: nn.Module, **sources: Tensor | None) -> None:
    """torch.nn.Linear holds [out, in], and the blocks hold [in, out]."""
    for name, source in sources.items():
        parameter = None
        if source is not None:
            is_linear = name.startswith("linear") and source.ndim == 2
            value = source.detach().T if is_linear else source.detach()
            value = value.clone(memory_format=torch.contiguous_format)
            parameter = nn.Parameter(value.view(getattr(module, name).shape), source.requires_grad)
        module.register_parameter(name, parameter)
