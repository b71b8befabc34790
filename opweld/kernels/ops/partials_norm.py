"""The plan and the reference of `decoder_norm_partials`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ...runtime.plan import Call, Launch, NeedsCopy, Plan, Unsupported, is_dense
from ...runtime.rules import cdiv
from ..arrays import Floats
from ..tiles import WARP

MAX_WIDTH = 16384

_SOURCE = Path(__file__).with_suffix(".cu")
_MAX_THREADS = 1024
_CHUNK = 4


def plan(call: Call) -> Plan | NeedsCopy | Unsupported:
    tokens, width = call.inputs["residual"].shape
    if not tokens * width:
        return Plan(_SOURCE, ())
    if width > MAX_WIDTH:
        return Unsupported(f"it takes a width of up to {MAX_WIDTH}")
    if copies := {name: x.shape for name, x in call.inputs.items() if not is_dense(x)}:
        return NeedsCopy(copies)
    chunks = cdiv(width, _CHUNK * _MAX_THREADS)
    threads = cdiv(width, _CHUNK * chunks * WARP) * WARP
    return Plan(
        _SOURCE,
        (Launch(call.op, tokens, threads, waits_itself=True),),
        declarations=(f"static constexpr int kThreads = {threads}, kChunks = {chunks};",),
    )


def reference(
    partials: Floats,
    residual: Floats,
    bias: Floats | None,
    scale: Floats | None,
    shift: Floats | None,
    is_real: Floats | None,
    norm_type: str,
    epsilon: float,
) -> tuple[Floats, Floats]:
    y = h = partials.sum(1) + (0 if bias is None else bias) + residual
    if norm_type == "layernorm" and h.size:
        y = y - y.mean(1, keepdims=True)
    if norm_type != "none" and h.size:
        y = y / np.sqrt((y * y).mean(1, keepdims=True) + epsilon)
    y = y * (1 if scale is None else scale) + (0 if shift is None else shift)
    factor = 1 if is_real is None else is_real[:, None]
    return np.where(factor == 0, 0, y * factor), np.where(factor == 0, 0, h * factor)
