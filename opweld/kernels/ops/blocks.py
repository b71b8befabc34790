"""The bodies of the Transformer blocks.

Each is a residual branch. Between its two products, hidden units or heads are split over `group`;
everything else is replicated.
"""

from __future__ import annotations

from typing import Any, Literal

from ...generated import api as ops
from ...primitives import (
    Activation,
    RandomSource,
    all_reduce,
    all_reduce_gradient,
    cast,
    concatenate,
    draw,
    fan_out,
    linear,
    permute,
    refuse_gradient,
    reshape,
    split,
)
from ...runtime.meta import as_dtype

Mode = Literal["upscale_in_train", "downscale_in_infer"]
_Norm = tuple[Any, Any, float]
"""Scale, bias and epsilon."""

_SWAP_HEADS_AND_ROWS = (0, 2, 1, 3)
_AMBIGUOUS_MASK = (
    "fused_attention: `attn_mask` needs a gradient, and with one head on each rank its shape does "
    "not show whether the ranks share it. Pass `shared_mask=True` if they do, or `False` if each "
    "has its own head's; `opweld.shard` adds that when it is given the mask"
)


def feedforward(
    x: Any,
    linear1_weight: Any,
    linear2_weight: Any,
    linear1_bias: Any,
    linear2_bias: Any,
    ln1_scale: Any,
    ln1_bias: Any,
    ln2_scale: Any,
    ln2_bias: Any,
    dropout1_rate: float,
    dropout2_rate: float,
    activation: Activation,
    ln1_epsilon: float,
    ln2_epsilon: float,
    pre_layer_norm: bool,
    training: bool,
    mode: Mode,
    add_residual: bool,
    group: Any,
    rng: RandomSource,
) -> Any:
    before = (ln1_scale, ln1_bias, ln1_epsilon) if pre_layer_norm else None
    after = None if pre_layer_norm else (ln2_scale, ln2_bias, ln2_epsilon)
    hidden_rng = draw(rng, group)
    if dropout1_rate == 0 or (not training and mode == "upscale_in_train"):
        (h,) = _enter(x, before, group, linear1_weight, linear1_bias, activation)
    else:
        (h,) = _enter(x, before, group, linear1_weight, None)
        h = ops.fused_dropout_act_bias(
            h,
            linear1_bias,
            activation=activation,
            dropout_rate=dropout1_rate,
            training=training,
            mode=mode,
            generator=hidden_rng,
        )
    h = all_reduce(linear(h, linear2_weight), group)
    return _leave(h, linear2_bias, x, add_residual, after, dropout2_rate, training, mode, draw(rng))


def attention(
    x: Any,
    qkv_weight: Any,
    linear_weight: Any,
    pre_layer_norm: bool,
    pre_ln_scale: Any,
    pre_ln_bias: Any,
    ln_scale: Any,
    ln_bias: Any,
    pre_ln_epsilon: float,
    qkv_bias: Any,
    linear_bias: Any,
    cache_kv: Any,
    attn_mask: Any,
    dropout_rate: float,
    attn_dropout_rate: float,
    ln_epsilon: float,
    training: bool,
    mode: Mode,
    add_residual: bool,
    num_heads: int,
    transpose_qkv_wb: bool,
    is_causal: bool,
    group: Any,
    shared_mask: bool | None,
    rng: RandomSource,
) -> tuple[Any, Any]:
    before = (pre_ln_scale, pre_ln_bias, pre_ln_epsilon) if pre_layer_norm else None
    after = None if pre_layer_norm else (ln_scale, ln_bias, ln_epsilon)
    batch, length, width = x.shape
    inner = linear_weight.shape[0]
    if not transpose_qkv_wb:
        num_heads = qkv_weight.shape[1]
        qkv_weight = permute(reshape(qkv_weight, (3 * inner, width)), (1, 0))
        qkv_bias = None if qkv_bias is None else reshape(qkv_bias, (3 * inner,))
    qkv = _enter(x, before, group, qkv_weight, qkv_bias, parts=3)
    by_head = (batch, length, num_heads, inner // num_heads)
    qkv = [permute(reshape(part, by_head), _SWAP_HEADS_AND_ROWS) for part in qkv]
    if cache_kv is not None:
        cache_kv, qkv[1], qkv[2] = _append(cache_kv, qkv[1], qkv[2])
    if group is not None and attn_mask is not None:
        attn_mask = _summed_if_shared(attn_mask, num_heads, shared_mask, group)
    h = ops.scaled_dot_product_attention(
        qkv[0],
        qkv[1],
        qkv[2],
        attn_mask,
        attn_dropout_rate if training else 0.0,
        is_causal,
        causal_align="bottom_right",
        generator=draw(rng, group),
    )
    h = reshape(permute(h, _SWAP_HEADS_AND_ROWS), (batch, length, inner))
    if mode == "downscale_in_infer" and attn_dropout_rate > 0:
        # Times 1 - rate. That is this mode's rule in evaluation; in training it undoes attention's.
        h = ops.fused_residual_dropout_bias(
            h, dropout_rate=attn_dropout_rate, training=False, mode=mode
        )
    h = all_reduce(linear(h, linear_weight), group)
    out = _leave(h, linear_bias, x, add_residual, after, dropout_rate, training, mode, draw(rng))
    return out, cache_kv


def _enter(
    x: Any,
    norm: _Norm | None,
    group: Any,
    weight: Any,
    bias: Any,
    activation: Activation = "none",
    parts: int = 1,
) -> list[Any]:
    """The branch's first product, in parts."""
    u = cast(x if norm is None else _layer_norm(x, norm), weight.dtype)
    return list(fan_out(all_reduce_gradient(u, group), weight, bias, activation, parts)[0])


def _layer_norm(x: Any, norm: _Norm) -> Any:
    """A float32 stream needs float32 weights, where the block's own may be narrower."""
    *weights, epsilon = norm
    if as_dtype(x.dtype) == "float32":
        weights = [None if weight is None else cast(weight, x.dtype) for weight in weights]
    return ops.skip_layernorm(x, None, weights[0], weights[1], epsilon)


def _leave(
    h: Any,
    bias: Any,
    x: Any,
    add_residual: bool,
    norm: _Norm | None,
    rate: float,
    training: bool,
    mode: Mode,
    generator: Any,
) -> Any:
    """norm(x + dropout(h + bias)), in the dtype of `x`."""
    residual = x if add_residual else None
    if norm is not None and add_residual:
        scale, shift, epsilon = norm
        return ops.fused_bias_dropout_residual_layer_norm(
            h, residual, bias, scale, shift, rate, epsilon, training, mode, generator=generator
        )
    h = ops.fused_residual_dropout_bias(
        h, residual, bias, dropout_rate=rate, training=training, mode=mode, generator=generator
    )
    h = cast(h, x.dtype)
    return h if norm is None else _layer_norm(h, norm)


def _summed_if_shared(mask: Any, heads: int, shared: bool | None, group: Any) -> Any:
    """Each rank has only a part of the gradient of an additive mask that all ranks share."""
    if as_dtype(mask.dtype) == "bool":
        return mask
    if shared is None and mask.ndim >= 3 and mask.shape[-3] == heads == 1:
        return refuse_gradient(mask, group, _AMBIGUOUS_MASK)
    if shared is None:
        shared = mask.ndim < 3 or mask.shape[-3] != heads
    return all_reduce_gradient(mask, group) if shared else mask


def _append(cache: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    """The longer cache, and its keys and values. The old cache is copied once."""
    new = concatenate([reshape(tensor, (1, *tensor.shape)) for tensor in (key, value)], 0)
    cache = concatenate([cache, new], 3)
    key, value = (reshape(part, cache.shape[1:]) for part in split(cache, 2, 0))
    return cache, key, value
