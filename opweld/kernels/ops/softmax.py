"""Scaled, masked softmax with dropout: launch plans and references."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...runtime.plan import Call, NeedsCopy, Plan
from ...runtime.random import RandomState
from .. import rows
from ..arrays import Floats, plus
from ..dropout import dropout

SOURCE = Path(__file__).with_suffix(".cu")

Mask = NDArray[np.bool_]


def forward(call: Call) -> Plan | NeedsCopy:
    return rows.plan(call, SOURCE, like="y")


def backward(call: Call) -> Plan | NeedsCopy:
    like = "y" if "y" in call.inputs else "softmax_y"
    return rows.plan(call, SOURCE, like=like, held=2)


def reference(x: Floats, mask: Mask, fill_value: float, scale: float) -> Floats:
    if math.isfinite(fill_value):  # It stays finite in the arithmetic's dtype.
        largest_value = float(np.finfo(x.dtype).max)
        fill_value = max(-largest_value, min(fill_value, largest_value))
    scores = np.where(mask, x * scale, fill_value)
    largest = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    # A row with nothing visible has weights of exp(-inf - 0), and a total of 0.
    weights = np.exp(scores - np.where(largest == -np.inf, 0, largest))
    total = weights.sum(axis=-1, keepdims=True)
    y: Floats = weights / np.where(total == 0, 1, total)
    return y


def reference_grad(mask: Mask, y: Floats, y_grad: Floats, scale: float) -> Floats:
    mean = (y * y_grad).sum(axis=-1, keepdims=True)
    return np.where(mask, y * (y_grad - mean) * scale, 0)


def dropout_reference(
    x: Floats, mask: Mask, fill_value: float, scale: float, p: float, rng: RandomState | None
) -> dict[str, Floats]:
    softmax_y = reference(x, mask, fill_value, scale)
    return {"y": dropout(softmax_y, rng, p), "softmax_y": softmax_y}


def dropout_reference_grad(
    mask: Mask,
    softmax_y: Floats,
    y_grad: Floats | None,
    softmax_y_grad: Floats | None,
    scale: float,
    p: float,
    rng: RandomState | None,
) -> Floats:
    dropped = np.zeros_like(softmax_y) if y_grad is None else dropout(y_grad, rng, p)
    return reference_grad(mask, softmax_y, plus(dropped, softmax_y_grad), scale)


def tril_reference(
    a: Floats,
    p: float,
    diagonal: int,
    tril_scale_value: float,
    tril_fill_value: float,
    rng: RandomState | None,
) -> dict[str, Floats]:
    return dropout_reference(a, _triangle(a, diagonal), tril_fill_value, tril_scale_value, p, rng)


def tril_reference_grad(
    softmax_y: Floats,
    y_grad: Floats | None,
    softmax_y_grad: Floats | None,
    p: float,
    diagonal: int,
    tril_scale_value: float,
    rng: RandomState | None,
) -> Floats:
    mask = _triangle(softmax_y, diagonal)
    return dropout_reference_grad(mask, softmax_y, y_grad, softmax_y_grad, tril_scale_value, p, rng)


def _triangle(like: Floats, diagonal: int) -> Mask:
    height, width = like.shape[-2:]
    return np.tri(height, width, max(-height, min(diagonal, width)), np.bool_)
