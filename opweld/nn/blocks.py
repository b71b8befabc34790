"""The residual blocks as modules. Names, argument order and weight layouts are Paddle's."""

from __future__ import annotations

import math
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..generated import api as ops
from ..primitives import Activation
from ..runtime import cast

_ACTIVATIONS = {name: name for name in get_args(Activation)}


class _Block(Module):
    """Checks its settings when it is built, and owns a LayerNorm."""

    ln_scale: Parameter | None
    ln_bias: Parameter | None
    _shown: tuple[str, ...]

    def _size(self, name: str, value: int) -> int:
        if cast.to_int(type(self).__name__, name, value) < 1:
            raise ValueError(f"{type(self).__name__}: `{name}` must be at least 1, got {value}")
        return int(value)

    def _rate(self, name: str, value: float) -> float:
        if not 0 <= cast.to_float(type(self).__name__, name, value) <= 1:
            raise ValueError(f"{type(self).__name__}: `{name}` must be in [0, 1], got {value}")
        return float(value)

    def _epsilon(self, value: float) -> float:
        if not cast.to_float(type(self).__name__, "epsilon", value) >= 0:
            raise ValueError(f"{type(self).__name__}: `epsilon` must be at least 0, got {value}")
        return float(value)

    def _allocate(self, bias: bool, device: Any, dtype: Any, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            present = bias or not name.endswith("_bias")
            value = Parameter(torch.empty(shape, device=device, dtype=dtype)) if present else None
            self.register_parameter(name, value)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Xavier-uniform matrices, zero biases and a unit scale."""
        for name, parameter in self.named_parameters(recurse=False):
            if name.endswith("_weight"):
                fans = parameter.shape[-1] + math.prod(parameter.shape[:-1])
                torch.nn.init.uniform_(parameter, -math.sqrt(6 / fans), math.sqrt(6 / fans))
            else:
                torch.nn.init.constant_(parameter, 1.0 if name == "ln_scale" else 0.0)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)


class FusedBiasDropoutResidualLayerNorm(_Block):
    """LayerNorm(residual + dropout(x + linear_bias)), over the last axis."""

    linear_bias: Parameter | None
    _shown = ("embed_dim", "dropout_rate", "epsilon")

    def __init__(
        self,
        embed_dim: int,
        dropout_rate: float = 0.5,
        *,
        epsilon: float = 1e-5,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = self._size("embed_dim", embed_dim)
        self.dropout_rate = self._rate("dropout_rate", dropout_rate)
        self.epsilon = self._epsilon(epsilon)
        row = (self.embed_dim,)
        self._allocate(bias, device, dtype, linear_bias=row, ln_scale=row, ln_bias=row)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return ops.fused_bias_dropout_residual_layer_norm(
            x,
            residual,
            self.linear_bias,
            self.ln_scale,
            self.ln_bias,
            self.dropout_rate,
            self.epsilon,
            self.training,
        )


class FusedMultiHeadAttention(_Block):
    """Self-attention with its projections, dropout, residual and LayerNorm: `fused_attention`."""

    qkv_weight: Parameter
    qkv_bias: Parameter | None
    linear_weight: Parameter
    linear_bias: Parameter | None
    _shown = (
        "embed_dim",
        "num_heads",
        "dropout_rate",
        "attn_dropout_rate",
        "normalize_before",
        "epsilon",
        "batch_first",
    )

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout_rate: float = 0.5,
        attn_dropout_rate: float = 0.5,
        *,
        normalize_before: bool = False,
        epsilon: float = 1e-5,
        bias: bool = True,
        batch_first: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim = width = self._size("embed_dim", embed_dim)
        self.num_heads = heads = self._size("num_heads", num_heads)
        if width % heads:
            raise ValueError(
                f"{type(self).__name__}: `num_heads` = {heads} must divide `embed_dim` = {width}"
            )
        self.dropout_rate = self._rate("dropout_rate", dropout_rate)
        self.attn_dropout_rate = self._rate("attn_dropout_rate", attn_dropout_rate)
        self.normalize_before = normalize_before
        self.epsilon = self._epsilon(epsilon)
        self.batch_first = batch_first
        self._allocate(
            bias,
            device,
            dtype,
            qkv_weight=(3, heads, width // heads, width),
            qkv_bias=(3, heads, width // heads),
            linear_weight=(width, width),
            linear_bias=(width,),
            ln_scale=(width,),
            ln_bias=(width,),
        )

    def forward(
        self,
        query: Tensor,
        *,
        attn_mask: Tensor | None = None,
        cache: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        """The output, or with a `cache` [2, B, H, C, D] the output and the longer cache.

        `attn_mask` broadcasts to [B, H, L, C + L]. True keeps, and a float is added to the scores.
        """
        before = self.normalize_before
        result: Any = ops.fused_attention(
            query if self.batch_first else query.transpose(0, 1),
            self.qkv_weight,
            self.linear_weight,
            pre_layer_norm=before,
            pre_ln_scale=self.ln_scale if before else None,
            pre_ln_bias=self.ln_bias if before else None,
            ln_scale=None if before else self.ln_scale,
            ln_bias=None if before else self.ln_bias,
            pre_ln_epsilon=self.epsilon,
            qkv_bias=self.qkv_bias,
            linear_bias=self.linear_bias,
            cache_kv=cache,
            attn_mask=attn_mask,
            dropout_rate=self.dropout_rate,
            attn_dropout_rate=self.attn_dropout_rate,
            ln_epsilon=self.epsilon,
            training=self.training,
            is_causal=is_causal,
        )
        if self.batch_first:
            return result
        return result.transpose(0, 1) if cache is None else (result[0].transpose(0, 1), result[1])


class FusedFeedForward(_Block):
    """Two products with an activation, dropout, residual and LayerNorm: `fused_feedforward`."""

    linear1_weight: Parameter
    linear1_bias: Parameter | None
    linear2_weight: Parameter
    linear2_bias: Parameter | None
    _shown = (
        "d_model",
        "dim_feedforward",
        "dropout_rate",
        "epsilon",
        "activation",
        "act_dropout_rate",
        "normalize_before",
    )

    def __init__(
        self,
        d_model: int,
        dim_feedforward: int,
        dropout_rate: float = 0.1,
        epsilon: float = 1e-5,
        activation: Activation = "relu",
        act_dropout_rate: float | None = None,
        normalize_before: bool = False,
        *,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = width = self._size("d_model", d_model)
        self.dim_feedforward = hidden = self._size("dim_feedforward", dim_feedforward)
        self.dropout_rate = self._rate("dropout_rate", dropout_rate)
        self.epsilon = self._epsilon(epsilon)
        cast.to_enum(type(self).__name__, "activation", activation, _ACTIVATIONS)
        self.activation = activation
        self.act_dropout_rate = self._rate(
            "act_dropout_rate", dropout_rate if act_dropout_rate is None else act_dropout_rate
        )
        self.normalize_before = normalize_before
        self._allocate(
            bias,
            device,
            dtype,
            linear1_weight=(width, hidden),
            linear1_bias=(hidden,),
            linear2_weight=(hidden, width),
            linear2_bias=(width,),
            ln_scale=(width,),
            ln_bias=(width,),
        )

    def forward(self, src: Tensor) -> Tensor:
        before = self.normalize_before
        return ops.fused_feedforward(
            src,
            self.linear1_weight,
            self.linear2_weight,
            self.linear1_bias,
            self.linear2_bias,
            ln1_scale=self.ln_scale if before else None,
            ln1_bias=self.ln_bias if before else None,
            ln2_scale=None if before else self.ln_scale,
            ln2_bias=None if before else self.ln_bias,
            dropout1_rate=self.act_dropout_rate,
            dropout2_rate=self.dropout_rate,
            activation=self.activation,
            ln1_epsilon=self.epsilon,
            ln2_epsilon=self.epsilon,
            pre_layer_norm=before,
            training=self.training,
        )
