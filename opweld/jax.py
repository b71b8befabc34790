"""The ops with the layouts and arguments that JAX's own functions have."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .generated.api import scaled_dot_product_attention

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
) -> Any:
    """`jax.nn.dot_product_attention`, on `[..., length, heads, width]`, and Flax's `attention_fn`.

    A mask of any dtype keeps where it is not 0. A query that sees no key gives zeros. The arguments
    from `dropout_rng` on are Flax's. `implementation` and `precision` choose nothing.
    """
    rate = 0.0 if deterministic else dropout_rate
    if rate and broadcast_dropout:
        raise ValueError(
            "dot_product_attention: each head draws its own mask, so pass `broadcast_dropout=False`"
        )
    if module is not None:
        raise ValueError(
            "dot_product_attention: no weights are stored, so `module` cannot sow them"
        )
    arrays = [jnp.asarray(x, dtype) for x in (query, key, value)]
    if min(x.ndim for x in arrays) < 3:
        shapes = [x.shape for x in arrays]
        raise ValueError(
            f"dot_product_attention: expected [..., length, heads, width], got {shapes}"
        )
    query, key, value = (x.astype(jnp.result_type(*arrays)).swapaxes(-2, -3) for x in arrays)
    keep = None if mask is None else jnp.asarray(mask) != 0
    if key_value_seq_lengths is not None:
        seen = _within(key_value_seq_lengths, key.shape[-2], query.ndim)[..., None, :]
        keep = seen if keep is None else keep & seen
    if bias is not None:
        bias = jnp.asarray(bias)
        bias = bias if bias.dtype == query.dtype else bias.astype(jnp.float32)
        keep = bias if keep is None else jnp.where(keep, bias, -jnp.inf)
    size = local_window_size
    if (window := (size, size) if isinstance(size, int) else size) and min(window) < 0:
        raise ValueError(
            f"dot_product_attention: `local_window_size` must not be negative, got {size}"
        )
    results = scaled_dot_product_attention(
        query,
        key,
        value,
        keep,
        rate,
        is_causal,
        scale=scale,
        enable_gqa=True,
        window=window,
        return_lse=return_residual,
        generator=dropout_rng if rate else None,
    )
    out, lse = results if return_residual else (results, None)
    if query_seq_lengths is not None:
        out = jnp.where(_within(query_seq_lengths, query.shape[-2], query.ndim)[..., None], out, 0)
    out = out.swapaxes(-2, -3)
    return out if lse is None else (out, jax.lax.stop_gradient(lse.mT.astype(out.dtype)))


def _within(lengths: ArrayLike, count: int, ndim: int) -> Array:
    """As [..., 1, count], with the leading axes of a query that has `ndim`."""
    lengths = jnp.asarray(lengths)
    return jnp.arange(count) < (lengths.reshape(()) if ndim == 3 else lengths)[..., None, None]
