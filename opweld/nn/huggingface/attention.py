"""The function that a model's attention layers call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...generated.api import varlen_attention
from ..functional import scaled_dot_product_attention
from .keywords import check_keywords
from .masks import Mask
from .refusals import refusal


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """From [B, H, L, D] to [B, L, H, D]. No weights are returned, as none are stored."""
    check_keywords(module, more)
    mask, length, keys, causal = attention_mask, query.shape[2], key.shape[2], False
    if mask is None and length > 1:
        _check_not_causal(module, is_causal)
    known, window, starts = False, None, None
    if isinstance(mask, Mask):
        # Documents go to an op that takes no mask beside them.
        is_alone = mask.offsets is None or (indices is None and position_bias is None)
        known = is_alone and mask.describes(length, keys)
        if known and mask.causal_keys is not None:
            keys, causal, starts = mask.causal_keys, length > 1, mask.offsets
            window = mask.pattern.window and (mask.pattern.window - 1, -1)
        mask = mask.keep if known else mask.whole()
    options: dict[str, Any] = {
        "scale": None if scaling is None else float(scaling),
        "deterministic": bool(deterministic),
        "window": window,
        "softcap": softcap,
        "sinks": s_aux if s_aux is None or s_aux.dtype == query.dtype else s_aux.float(),
    }
    if mask is not None and mask.dtype not in (torch.bool, torch.float32):
        mask = mask.to(query.dtype)

    if indices is not None:
        mask = _narrowed(mask, _selected(indices, keys))
    query_starts = key_starts = [] if starts is None else [starts]
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        # Chunks and selected keys are counted from the start of the row, not of the document.
        chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None) or length
        plain = known and indices is None and chunk >= length
        if not plain or (len(query), keys) != (1, length):
            raise refusal(
                type(module),
                "`cu_seq_lens_q` is served only for plain self-attention, in a batch of one row "
                "with no earlier tokens",
            )
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise refusal(type(module), "it passes only one of `cu_seq_lens_q` and `cu_seq_lens_k`")
        if mask is None and position_bias is None:
            query_starts, key_starts = [*query_starts, cu_seq_lens_q], [*key_starts, cu_seq_lens_k]
        else:
            same = _documents(cu_seq_lens_q, query)[:, None] == _documents(cu_seq_lens_k, query)
            mask = _narrowed(mask, same)
    if keys != key.shape[2]:
        key, value = key[:, :, :keys], value[:, :, :keys]
    if query_starts:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        offsets = _offsets(query_starts, query), _offsets(key_starts, query)
        options |= {"dropout_p": dropout, "is_causal": causal}
        out = varlen_attention(q, k, v, *offsets, length, length, **options)
        return out.unflatten(0, (len(query), length)), None
    if position_bias is not None:
        mask = _narrowed(position_bias[..., :keys], mask)

    out = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        causal,
        enable_gqa=bool(1 < key.shape[1] < query.shape[1]),
        causal_align="bottom_right",
        **options,
    )
    return out.transpose(1, 2), None


def _check_not_causal(module: torch.nn.Module, is_causal: bool | None) -> None:
    if getattr(module, "is_causal", False) if is_causal is None else is_causal:
        raise refusal(
            type(module),
            'it sets `is_causal` but passes no mask, so "sdpa" would hide later tokens and "eager" '
            "would not",
        )


def _narrowed(mask: Tensor | None, by: Tensor | None) -> Tensor | None:
    """Two masks as one. `by` is additive only if `mask` is."""
    if mask is None or by is None:
        return by if mask is None else mask
    if by.dtype != torch.bool:
        return mask + by
    if mask.dtype == torch.bool:
        return mask & by
    return torch.where(by, mask, torch.finfo(mask.dtype).min)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The mask for a sparse indexer's choice [B, L, K] or [B, H, L, K], in which -1 is no key."""
    chosen = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    seen = chosen.new_zeros((*chosen.shape[:-1], keys + 1), dtype=torch.bool)
    seen = seen.scatter(-1, chosen, True)[..., :keys]
    return seen[:, None] if seen.ndim == 3 else seen


def _offsets(starts: list[Tensor], query: Tensor) -> Tensor:
    """A sequence ends wherever any of these says so. Every token is in one."""
    ends = torch.arange(2, dtype=torch.int32, device=query.device) * (len(query) * query.shape[2])
    return torch.cat([ends, *(given.flatten().to(ends) for given in starts)]).sort().values


def _documents(bounds: Tensor, query: Tensor) -> Tensor:
    """The number of the document that each token is in."""
    tokens = torch.arange(query.shape[2], device=query.device)
    return (tokens[:, None] >= bounds.to(query.device).flatten()).sum(-1)
