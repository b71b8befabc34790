"""LayerNorm with what comes before it fused in: launch plans and references."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ...runtime.plan import Call, NeedsCopy, Plan
from ...runtime.random import RandomState
from .. import rows
from ..arrays import Floats, as_rows, column_sum, plus, row_mean, times
from ..dropout import dropout

SOURCE = Path(__file__).with_suffix(".cu")


def forward(call: Call) -> Plan | NeedsCopy:
    return rows.plan(call, SOURCE, like="y")


def backward(call: Call) -> Plan | NeedsCopy:
    return rows.plan(call, SOURCE, like="y_grad", held=2)


def skip_forward(call: Call) -> Plan | NeedsCopy:
    axis = call.attributes["begin_norm_axis"]
    return rows.plan(call, SOURCE, like="out", axis=axis, weights=["scale", "bias"])


def skip_backward(call: Call) -> Plan | NeedsCopy:
    return rows.plan(
        call,
        SOURCE,
        like="out_grad",
        axis=call.attributes["begin_norm_axis"],
        weights=["scale"],
        per_row=["mean", "inv_std"],
        sums=["scale_grad", "bias_grad"],
        held=2,
    )


def reference(
    x: Floats,
    residual: Floats,
    bias: Floats | None,
    ln_scale: Floats | None,
    ln_bias: Floats | None,
    dropout_rate: float,
    ln_epsilon: float,
    mode: str,
    rng: RandomState | None,
) -> dict[str, Floats]:
    h = residual + dropout(plus(x, bias), rng, dropout_rate, mode)
    normalized, _, inv_std = _normalize(h, ln_epsilon)
    return {
        "y": plus(times(normalized, ln_scale), ln_bias),
        "normalized": normalized,
        "inv_std": inv_std[..., 0],
    }


def reference_grad(
    normalized: Floats,
    inv_std: Floats,
    ln_scale: Floats | None,
    y_grad: Floats,
    dropout_rate: float,
    mode: str,
    rng: RandomState | None,
) -> dict[str, Floats]:
    h_grad = _normalize_grad(normalized, inv_std[..., None], times(y_grad, ln_scale))
    x_grad = dropout(h_grad, rng, dropout_rate, mode)
    return {
        "x_grad": x_grad,
        "residual_grad": h_grad,
        "bias_grad": column_sum(x_grad),
        "ln_scale_grad": column_sum(y_grad * normalized),
        "ln_bias_grad": column_sum(y_grad),
    }


def skip_reference(
    x: Floats,
    y: Floats | None,
    scale: Floats | None,
    bias: Floats | None,
    epsilon: float,
    begin_norm_axis: int,
) -> dict[str, Floats]:
    normalized, mean, inv_std = _normalize(as_rows(plus(x, y), begin_norm_axis), epsilon)
    return {
        "out": plus(times(normalized, scale), bias).reshape(x.shape),
        "normalized": normalized.reshape(x.shape),
        "mean": mean.reshape(x.shape[:begin_norm_axis]),
        "inv_std": inv_std.reshape(x.shape[:begin_norm_axis]),
    }


def skip_reference_grad(
    x: Floats,
    scale: Floats | None,
    normalized: Floats | None,
    mean: Floats,
    inv_std: Floats,
    out_grad: Floats,
    begin_norm_axis: int,
) -> dict[str, Floats]:
    inv_std = inv_std.reshape(-1, 1)
    if normalized is None:
        normalized = (as_rows(x, begin_norm_axis) - mean.reshape(-1, 1)) * inv_std
    else:
        normalized = as_rows(normalized, begin_norm_axis)
    dy = as_rows(out_grad, begin_norm_axis)
    sum_grad = _normalize_grad(normalized, inv_std, times(dy, scale)).reshape(out_grad.shape)
    return {
        "sum_grad": sum_grad,
        "y_grad": sum_grad,
        "scale_grad": column_sum(dy * normalized),
        "bias_grad": column_sum(dy),
    }


def _normalize(h: Floats, epsilon: float) -> tuple[Floats, Floats, Floats]:
    """The normalised rows, their means, and the inverses of their standard deviations."""
    rough_mean = row_mean(h)
    centred = h - rough_mean
    rest = row_mean(centred)  # What rounding left. It matters when the mean dwarfs the spread.
    centred -= rest
    inv_std = 1 / np.sqrt(row_mean(centred * centred) + epsilon)
    return centred * inv_std, rough_mean + rest, inv_std


def _normalize_grad(normalized: Floats, inv_std: Floats, grad: Floats) -> Floats:
    return (grad - row_mean(grad) - normalized * row_mean(grad * normalized)) * inv_std
