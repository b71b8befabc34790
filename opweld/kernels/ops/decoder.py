"""The body of `fused_multi_transformer`.

Each sublayer's bias and residual are added by the norm that follows it, so that a layer of a Llama
takes four products and five other launches. A decoding step's products are our own. One applies the
gate as well, and the others leave partial sums for the next launch to add.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...generated import api as ops
from ...primitives import all_reduce, linear, permute, reshape, split
from ...runtime.symbolic import concrete
from .paddle_rows import GATES
from .partials_norm import MAX_WIDTH
from .skinny_product import MAX_TOKENS, SPLITS, VECTOR

_SWAP_HEADS_AND_ROWS = (0, 2, 1, 3)


class _Affine(NamedTuple):
    weight: Any
    bias: Any


class _Slots(NamedTuple):
    positions: Any = None
    lengths: Any = None
    is_real: Any = None


@dataclass
class _Stream:
    """The residual stream, which is `residual + branch + bias` with the sum not yet taken."""

    norm_type: Any
    epsilon: float
    branch: Any
    bias: Any = None
    residual: Any = None
    is_split: bool = False
    """The branch is itself a sum not yet taken, from `decoder_partials`."""

    def normalize(self, norm: _Affine | None, keeps_sum: bool, is_real: Any = None) -> Any:
        """Take the sum and normalise it. The stream goes on from the sum, or from the result."""
        scale, shift = norm or (None, None)
        options: Any = {"norm_type": self.norm_type if norm else "none", "epsilon": self.epsilon}
        is_plain = self.bias is None and is_real is None and shift is None
        if self.is_split:
            batch, tokens, width = shape = self.residual.shape
            residual = reshape(self.residual, (batch * tokens, width))
            is_real = None if is_real is None else reshape(is_real, (batch * tokens,))
            both = ops.decoder_norm_partials(
                residual, self.branch, self.bias, scale, shift, is_real, **options
            )
            y, total = (reshape(part, shape) for part in both)
        elif is_plain and options["norm_type"] == "rmsnorm" and keeps_sum:
            found = ops.fused_rms_norm(self.branch, scale, self.residual, epsilon=self.epsilon)
            y, total = (found, self.branch) if self.residual is None else found
        else:
            terms = self.branch, self.residual, self.bias
            found = ops.decoder_norm(*terms, scale, shift, is_real, **options, return_sum=keeps_sum)
            y, total = found if keeps_sum else (found, found)
        self.branch, self.bias, self.residual = None, None, total if keeps_sum else y
        return y


def multi_transformer(
    x: Any,
    ln_scales: Sequence[Any],
    ln_biases: Sequence[Any] | None,
    qkv_weights: Sequence[Any],
    qkv_biases: Sequence[Any] | None,
    linear_weights: Sequence[Any],
    linear_biases: Sequence[Any] | None,
    ffn_ln_scales: Sequence[Any],
    ffn_ln_biases: Sequence[Any] | None,
    ffn1_weights: Sequence[Any],
    ffn1_biases: Sequence[Any] | None,
    ffn2_weights: Sequence[Any],
    ffn2_biases: Sequence[Any] | None,
    pre_layer_norm: bool,
    epsilon: float,
    cache_kvs: Sequence[Any] | None,
    seq_lens: Any,
    time_step: Any,
    activation: Any,
    norm_type: Any,
    group: Any,
    **attending: Any,
) -> tuple[Any, list[Any] | None]:
    slots = _Slots()
    if seq_lens is not None or time_step is not None:
        # On a CPU this raises for a position out of range, before any cache is written to.
        limits = [cache.shape[3] for cache in cache_kvs or ()]
        limits += [] if attending["attn_mask"] is None else [attending["attn_mask"].shape[-1]]
        most = x.shape[1] if time_step is None else min(limits, default=2**31 - 1)
        slots = _Slots(*ops.token_slots(x, most, time_step, seq_lens))
    is_real = None if seq_lens is None else slots.is_real
    decodes = time_step is not None
    head_sizes = [w.shape[-2 if attending["trans_qkvw"] else -1] for w in qkv_weights]
    inner_sizes = [weight.shape[0] for weight in ffn2_weights]
    is_skinny = decodes and _suits_skinny_products(x, *head_sizes, *inner_sizes)
    multiply = _skinny_product if is_skinny else _product
    attention = _Attention(is_skinny, slots, decodes, seq_lens is not None, **attending)

    def each(weights: Sequence[Any], biases: Sequence[Any] | None) -> list[_Affine]:
        return [*map(_Affine, weights, biases or [None] * len(weights))]

    first_norms, second_norms = each(ln_scales, ln_biases), each(ffn_ln_scales, ffn_ln_biases)
    qkvs, projections = each(qkv_weights, qkv_biases), each(linear_weights, linear_biases)
    ups, downs = each(ffn1_weights, ffn1_biases), each(ffn2_weights, ffn2_biases)
    norms: list[_Affine | None] = [
        n for pair in zip(first_norms, second_norms, strict=True) for n in pair
    ]
    norms = [*norms, None] if pre_layer_norm else [None, *norms]
    stream, caches = _Stream(norm_type, epsilon, x), [*(cache_kvs or [None] * len(qkvs))]

    def leave(h: Any, product: _Affine, step: int) -> Any:
        stream.bias, stream.is_split = product.bias, is_skinny and group is None
        if stream.is_split:
            stream.branch = _partials(h, product.weight)
        else:
            stream.branch = all_reduce(multiply(h, product.weight), group)
        is_last = step == len(norms) - 1
        return stream.normalize(
            norms[step], pre_layer_norm and not is_last, is_real if is_last else None
        )

    # Padding becomes zeros, so that a NaN in it cannot reach a real token through attention.
    if norms[0] or is_real is not None:
        h = stream.normalize(norms[0], norms[0] is not None, is_real)
    else:
        h = stream.residual = x
    for i, up in enumerate(ups):
        h, caches[i] = attention(h, qkvs[i], caches[i])
        h = leave(h, projections[i], 2 * i + 1)
        h = leave(multiply(h, *up, activation), downs[i], 2 * i + 2)
    return h, None if cache_kvs is None else caches


def _suits_skinny_products(x: Any, *sizes: Any) -> bool:
    batch, tokens, width = x.shape
    # A framework's symbolic size must stay free, so that one graph serves any batch.
    if x.dtype.itemsize != 2 or any(type(concrete(n)) is not int for n in (batch * tokens, width)):
        return False
    is_in_vectors = all(size % VECTOR == 0 for size in (width, *sizes))
    return is_in_vectors and batch * tokens <= MAX_TOKENS and width <= MAX_WIDTH


def _product(
    x: Any, weight: Any, bias: Any = None, activation: Any = "none", transposed: bool = False
) -> Any:
    weight = permute(weight, (1, 0)) if transposed else weight
    if activation in GATES:
        return ops.fused_glu(linear(x, weight), bias, activation=GATES[activation])
    return linear(x, weight, bias, activation)


def _skinny_product(x: Any, weight: Any, bias: Any = None, activation: Any = "none") -> Any:
    batch, tokens, depth = x.shape
    out = ops.decoder_linear(
        reshape(x, (batch * tokens, depth)),
        weight,
        bias,
        activation=GATES.get(activation, activation),
        gated=activation in GATES,
    )
    return reshape(out, (batch, tokens, out.shape[1]))


def _partials(x: Any, weight: Any, transposed: bool = False) -> Any:
    batch, tokens, depth = x.shape
    return ops.decoder_partials(reshape(x, (batch * tokens, depth)), weight, transposed=transposed)


@dataclass
class _Attention:
    is_skinny: bool
    slots: _Slots
    decodes: bool
    is_ragged: bool
    rotary_embs: Any
    attn_mask: Any
    is_causal: bool
    rotary_emb_dims: int
    trans_qkvw: bool
    use_neox_rotary_style: bool
    gqa_group_size: int

    def __call__(self, x: Any, qkv: _Affine, cache: Any) -> tuple[Any, Any]:
        """The heads' results side by side, and the cache with the new tokens in it."""
        batch, tokens, width = x.shape
        *heads, size = qkv.weight.shape[:-1] if self.trans_qkvw else qkv.weight.shape[1:]
        count = math.prod(heads)
        weight = reshape(
            qkv.weight, (count * size, width) if self.trans_qkvw else (width, count * size)
        )
        if self.is_skinny:
            projected, terms = _partials(x, weight, self.trans_qkvw), SPLITS
            bias = None if qkv.bias is None else reshape(qkv.bias, (count, size))
        else:
            flat = None if qkv.bias is None else reshape(qkv.bias, (count * size,))
            projected, terms, bias = _product(x, weight, flat, transposed=self.trans_qkvw), 1, None
        query, kv, cache = ops.rotate_and_cache(
            reshape(projected, (batch, tokens, terms, count, size)),
            self.gqa_group_size if self.gqa_group_size > 0 else heads[1],
            bias,
            self.rotary_embs if self.rotary_emb_dims else None,
            cache,
            *self.slots[:2],
            rotary_emb_dims=self.rotary_emb_dims,
            use_neox_rotary_style=self.use_neox_rotary_style,
            return_kv=not self.decodes,
        )
        out = self._attend(query, cache if self.decodes else kv)
        return reshape(out, (batch, tokens, query.shape[2] * size)), cache

    def _attend(self, query: Any, kv: Any) -> Any:
        # Under a causal mask no real token sees the padding after it, so lengths are not needed.
        if self.decodes or (self.is_ragged and not self.is_causal):
            return ops.decoder_attention(
                query, kv, self.slots.lengths, self.attn_mask, is_causal=self.is_causal
            )
        key, value = (reshape(part, kv.shape[1:]) for part in split(kv, 2, 0))
        out = ops.scaled_dot_product_attention(
            permute(query, _SWAP_HEADS_AND_ROWS),
            key,
            value,
            self.attn_mask,
            is_causal=self.is_causal,
            enable_gqa=True,
        )
        return permute(out, _SWAP_HEADS_AND_ROWS)
