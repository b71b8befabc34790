"""The twins of the hand-written row ops, which give their forward-mode and higher derivatives.

With `saved`, the inputs that the gradient does not read are zeros. Each twin is linear in those up
to some step, so it adds there the value that the saved outputs tell.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...generated import api as ops
from .arithmetic import Arithmetic

Saved = Mapping[str, Any] | None


def _dropout(f: Arithmetic, x: Any, rate: float, training: bool, mode: str, generator: Any) -> Any:
    if mode == "downscale_in_infer":
        x = x * (1 - rate)
    if generator is None or not training:
        return x
    return ops.fused_dropout_add(x, f.xp.zeros_like(x), rate, generator=generator)


def _softmax(x: Any, mask: Any, fill_value: float, scale: float, known: Any) -> Any:
    f = Arithmetic(x)
    if known is not None:
        weights = f.wide(known) * f.xp.exp(f.xp.where(mask, f.wide(x) * scale, 0))
        total = weights.sum(-1, keepdims=True)
        return weights / f.xp.where(total == 0, 1, total)
    largest = float(np.finfo(f.dtype).max) if math.isfinite(fill_value) else math.inf
    fill_value = max(-largest, min(fill_value, largest))
    return f.softmax(f.xp.where(mask, f.wide(x) * scale, fill_value), True)[0]


def softmax(x: Any, mask: Any, fill_value: float, scale: float, saved: Saved = None) -> Any:
    return Arithmetic(x).rounded(_softmax(x, mask, fill_value, scale, saved and saved["y"]), x)


def softmax_dropout(
    x: Any,
    mask: Any,
    fill_value: float,
    scale: float,
    p: float,
    training: bool,
    generator: Any,
    saved: Saved = None,
) -> tuple[Any, Any]:
    f, weights = Arithmetic(x), _softmax(x, mask, fill_value, scale, saved and saved["softmax_y"])
    return f.rounded(_dropout(f, weights, p, training, "", generator), x), f.rounded(weights, x)


def tril_softmax(
    a: Any,
    diagonal: int,
    tril_scale_value: float,
    tril_fill_value: float,
    saved: Saved = None,
    **dropping: Any,
) -> tuple[Any, Any]:
    (height, width), arrays = a.shape[-2:], Arithmetic(a).arrays
    last = arrays.arange(a, height)[:, None] + max(-height, min(diagonal, width))
    mask = arrays.arange(a, width) <= last
    return softmax_dropout(a, mask, tril_fill_value, tril_scale_value, saved=saved, **dropping)


def activation(
    x: Any,
    bias: Any,
    activation: str,
    dropout_rate: float,
    training: bool,
    mode: str,
    generator: Any,
) -> Any:
    f = Arithmetic(x)
    y = f.wide(x) + f.wide(bias, 0)
    if activation == "relu":
        y = f.xp.where(y <= 0, 0, y)
    elif activation == "silu":
        y = ops.fused_swiglu(y, f.xp.ones_like(y))
    elif activation != "none":
        y = ops.fused_geglu(
            y, f.xp.ones_like(y), approximate="none" if activation == "gelu" else "tanh"
        )
    return f.rounded(_dropout(f, y, dropout_rate, training, mode, generator), x)


def _stream(
    x: Any, residual: Any, bias: Any, dropout_rate: float, training: bool, mode: str, generator: Any
) -> Any:
    f = Arithmetic(x)
    branch = _dropout(f, f.wide(x) + f.wide(bias, 0), dropout_rate, training, mode, generator)
    return branch + f.wide(residual, 0)


def _layer_norm(h: Any, scale: Any, shift: Any, epsilon: float, saved: Saved) -> Any:
    f = Arithmetic(h)
    if saved and "normalized" in saved:
        h = h + f.wide(saved["normalized"]).reshape(h.shape) / saved["inv_std"][..., None]
    centred = h - h.mean(-1, keepdims=True)
    unit = centred / f.xp.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
    return unit * f.wide(scale, 1) + f.wide(shift, 0)


def residual_layer_norm(
    x: Any,
    residual: Any,
    ln_scale: Any,
    ln_bias: Any,
    ln_epsilon: float,
    saved: Saved = None,
    **others: Any,
) -> Any:
    y = _layer_norm(_stream(x, residual, **others), ln_scale, ln_bias, ln_epsilon, saved)
    return Arithmetic(x).rounded(y, residual)


def skip_layer_norm(
    x: Any, y: Any, scale: Any, bias: Any, epsilon: float, begin_norm_axis: int, saved: Saved = None
) -> Any:
    f, rows = Arithmetic(x), (*x.shape[:begin_norm_axis], math.prod(x.shape[begin_norm_axis:]))
    out = _layer_norm((f.wide(x) + f.wide(y, 0)).reshape(rows), scale, bias, epsilon, saved)
    return f.rounded(out.reshape(x.shape), x if y is None else y)
