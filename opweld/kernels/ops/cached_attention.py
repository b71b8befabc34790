"""`paged_attention` and `decoder_attention`, on the kit's kernels and reference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...runtime.cpu import as_given
from ...runtime.plan import Call, NeedsCopy, Plan, Unsupported
from .. import attention
from ..arrays import Floats
from ..attention import Attention, Band, Settings
from .caches import Integers, places, slot_count


def _settings(attributes: Mapping[str, Any]) -> Settings:
    left, right = (None if side < 0 else side for side in attributes.get("window") or (-1, -1))
    band = Band(left, 0 if attributes["is_causal"] else right, bottom_right=True)
    return Settings(attributes.get("scale"), True, band, attributes.get("softcap"))


def plan(call: Call) -> Plan | NeedsCopy | Unsupported:
    return attention.plan(call, _settings(call.attributes))


@as_given("key_cache", "value_cache")
def paged_reference(**arguments: Any) -> dict[str, Floats]:
    return _attend("paged_attention", **arguments)


@as_given("cache_kv", "attn_mask")
def decoder_reference(cache_kv: Floats, **others: Any) -> Floats:
    keys, values = cache_kv.swapaxes(2, 3)
    return _attend("decoder_attention", key_cache=keys, value_cache=values, **others)["out"]


def _attend(
    op: str,
    query: Floats,
    key_cache: Floats,
    value_cache: Floats,
    lengths: Integers,
    block_table: Integers | None = None,
    attn_mask: Any = None,
    sinks: Floats | None = None,
    **attributes: Any,
) -> dict[str, Floats]:
    """It reads only the slots that some query may see."""
    (batch, tokens, heads, _), settings = query.shape, _settings(attributes)
    slots = slot_count(key_cache, block_table)
    if attn_mask is not None:
        slots = min(slots, attn_mask.shape[-1])
        attn_mask = np.broadcast_to(attn_mask, (batch, *attn_mask.shape[1:]))
    out = np.empty((batch, tokens, heads, value_cache.shape[-1]), query.dtype)
    lse = np.empty((batch, heads, tokens), query.dtype)
    for b, length in enumerate(lengths.tolist()):
        if not 0 <= length <= slots:
            raise ValueError(
                f"{op}: `lengths[{b}]` must be from 0 to a sequence's {slots} slots, got {length}"
            )
        left = settings.band.left
        first = 0 if left is None else max(length - tokens - left, 0)
        place = places(op, key_cache, block_table, b, range(first, length))
        tensors = query[b], key_cache[place], value_cache[place]
        q, k, v = (tensor.astype(query.dtype).swapaxes(0, 1) for tensor in tensors)
        mask = None if attn_mask is None else attn_mask[b, ..., first:length]
        found = Attention(q, k, v, settings, attn_mask=mask, sinks=sinks).forward()
        out[b], lse[b] = found["out"].swapaxes(0, 1), found["row_max"] + np.log(found["row_sum"])
    return {"out": out, "lse": lse}
