"""The twins of attention, which give its forward-mode and higher derivatives.

They take a few queries at a time, and make those scores again for each derivative. So their memory
is linear in the length.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...generated import api as ops
from .arithmetic import Arithmetic
from .attention import settings_of

_SCORES_AT_ONCE = 1 << 24
_LEAST_ROWS = 16


def dense(query: Any, key: Any, value: Any, attn_mask: Any, sinks: Any, **options: Any) -> Any:
    f, leading = Arithmetic(query), [x.shape[:-2] for x in (query, key, value)]
    if options["enable_gqa"] and all(leading):
        leading[1:] = [(*shape[:-1], 1) for shape in leading[1:]]
    spread = f.xp.broadcast_to(query, (*np.broadcast_shapes(*leading), *query.shape[-2:]))
    zeros = f.arrays.arange(query, query.shape[-2]) * 0
    sequences = [zeros, zeros, zeros + query.shape[-2], zeros, zeros + key.shape[-2]]
    out, lse = _attend(spread, key, value, attn_mask, sinks, sequences, options)
    return out, lse if options["return_lse"] else None


def packed(
    query: Any,
    key: Any,
    value: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    sinks: Any,
    **options: Any,
) -> Any:
    """The tokens before the first offset, and those after the last, are sequences with no keys."""
    f = Arithmetic(query)
    tokens, last = f.arrays.arange(query, len(query)), len(cu_seqlens_q) - 1
    index = f.arrays.cast(f.xp.searchsorted(cu_seqlens_q, tokens, side="right"), np.dtype("int32"))
    before, after = f.xp.clip(index - 1, 0, last), f.xp.clip(index, 0, last)
    starts = f.xp.where(index == 0, 0, cu_seqlens_q[before])
    sequences = [index, starts, cu_seqlens_q[after], cu_seqlens_k[before], cu_seqlens_k[after]]
    heads = (x.swapaxes(0, 1) for x in (query, key, value))
    out, lse = _attend(*heads, None, sinks, sequences, options)  # type: ignore[call-arg]
    return out.swapaxes(0, 1), lse if options["return_lse"] else None


def _attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    sinks: Any,
    sequences: list[Any],
    options: Mapping[str, Any],
) -> tuple[Any, Any]:
    """`sequences` has each query's sequence: its index, and the ends of its queries and keys."""
    f, settings, rate = Arithmetic(query), settings_of(options), options["dropout_p"]
    (*leading, queries, width), keys, xp = query.shape, key.shape[-2], f.xp
    heads, band = math.prod(leading), settings.band

    def times(rows: Any, matrices: Any) -> Any:
        """The heads that share a matrix become its rows."""
        if not (
            settings.grouped and rows.ndim > 2 and matrices.ndim > 2 and matrices.shape[-3] > 1
        ):
            return f.arrays.matmul(rows, matrices)
        groups = matrices.shape[-3]
        joined = *rows.shape[:-3], groups, rows.shape[-3] // groups * rows.shape[-2], rows.shape[-1]
        product = f.arrays.matmul(rows.reshape(joined), matrices)
        return product.reshape((*rows.shape[:-1], matrices.shape[-1]))

    def some_rows(state: Any, key: Any, value: Any, spoilt: Any, sinks: Any, *rows: Any) -> Any:
        common, part, bias, token, index, start, stop, first, end = rows
        bias = common if bias is None else f.moved(bias, 0, -2)
        part, own = _finite(f, f.moved(part, 0, -2))
        scores = times(part, key.swapaxes(-1, -2)) * settings.scale_for(width)
        if settings.softcap:
            scores = settings.softcap * xp.tanh(scores / settings.softcap)
        scores = scores + (own + spoilt)
        columns = f.arrays.arange(part, keys)
        visible = (first[:, None] <= columns) & (columns < end[:, None])
        diagonal = columns - (token + (end - stop if band.bottom_right else first - start))[:, None]
        if band.left is not None:
            visible = visible & (diagonal >= -min(band.left, queries + keys))
        if band.right is not None:
            visible = visible & (diagonal <= min(band.right, queries + keys))
        if bias is not None and is_keeping:
            visible = visible & bias
        elif bias is not None:
            bias = f.wide(bias)
            visible, scores = visible & (bias != -math.inf), scores + bias
        scores = xp.where(visible, scores, -math.inf)
        if sinks is not None:
            sink = xp.broadcast_to(f.wide(sinks)[:, None, None], (*scores.shape[:-1], 1))
            scores = f.arrays.concatenate([scores, sink], scores.ndim - 1)
        weights, lse = f.softmax(scores, True)
        weights = weights[..., :keys]
        if state is not None:
            head = index * heads + f.arrays.arange(part, heads)[:, None]
            places = (
                xp.broadcast_to(x, head.shape).reshape(-1) for x in (head, token - start, first)
            )
            keep = ops.attention_keep_mask(*places, queries, keys, rate, generator=state)  # type: ignore[call-arg, misc]
            weights = xp.where(keep.reshape(weights.shape), weights / (1 - rate or 1), 0)
        return [f.moved(times(weights, value), -2, 0), f.moved(lse, -1, 0)]

    is_keeping = mask is not None and "bool" in str(mask.dtype)
    is_by_row = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
    common, mask = (None, f.moved(mask, -2, 0)) if is_by_row else (mask, None)
    (key, in_key), (value, in_value) = _finite(f, key), _finite(f, value)
    ones = xp.ones_like(f.wide(query[..., :1, :].sum(-1, keepdims=True)))
    shared = [key, value, times(ones, (in_key + in_value).swapaxes(-1, -2)), sinks, common]
    _, (out, lse) = f.arrays.scan_rows(
        lambda totals, rows: (
            totals,
            f.arrays.recomputed(some_rows, [*shared, *rows], options["generator"]),
        ),
        [],
        [f.moved(query, -2, 0), mask, f.arrays.arange(query, queries), *sequences],
        max(_SCORES_AT_ONCE // max(heads * keys, 1), _LEAST_ROWS),
    )
    return f.rounded(f.moved(out, 0, -2), query), f.moved(lse, 0, -1)


def _finite(f: Arithmetic, x: Any) -> tuple[Any, Any]:
    """x with zeros for what is not finite, and NaN for each row that had any, or else 0.

    The NaN goes into that row's scores, where a mask can hide it. In a product, 0 * NaN is not 0.
    """
    x = f.wide(x)
    is_finite = f.xp.isfinite(x)
    zeros = f.wide(is_finite.sum(-1, keepdims=True)) * 0
    return f.xp.where(is_finite, x, 0), f.xp.where(is_finite.all(-1)[..., None], zeros, math.nan)
