"""The bodies of Paddle's rotary embedding and biased activation."""

from __future__ import annotations

from typing import Any

from ...generated.api import fused_dropout_act_bias, fused_glu, rotary_embedding, rotary_tables
from ...primitives import arange, permute, reshape, take
from ...runtime.meta import acc

GATES: dict[str, Any] = {"swiglu": "silu", "geglu": "gelu"}


def bias_act(x: Any, bias: Any, act_method: Any) -> Any:
    if act_method in GATES:
        return fused_glu(x, bias, activation=GATES[act_method])
    return fused_dropout_act_bias(x, bias, activation=act_method, dropout_rate=0.0)


def rotary(
    q: Any,
    k: Any,
    v: Any,
    sin: Any,
    cos: Any,
    position_ids: Any,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
) -> tuple[Any, ...]:
    interleaved, length, width = use_neox_rotary_style, q.shape[0 if time_major else 1], q.shape[3]
    if sin is None:
        positions = arange(q, length) if position_ids is None else position_ids
        positions = reshape(positions, (*positions.shape, 1))
        tables = rotary_tables(
            positions, width, base=rotary_emb_base, interleaved=interleaved, dtype=acc(q.dtype)
        )
    else:
        rows = cos.shape[0 if cos.ndim == 2 else 1]
        tables = reshape(cos, (rows, width)), reshape(sin, (rows, width))
        if position_ids is not None:
            tables = take(tables[0], position_ids), take(tables[1], position_ids)
    samples = 1 if position_ids is None else position_ids.shape[0]
    cos, sin = (reshape(table, (samples, length, 1, width)) for table in tables)
    if time_major:
        cos, sin = (permute(table, (1, 0, 2, 3)) for table in (cos, sin))
    return tuple(
        None if x is None else rotary_embedding(x, cos, sin, interleaved=interleaved)
        for x in (q, k, v)
    )
