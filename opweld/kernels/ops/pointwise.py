"""Bias, activation and dropout: launch plans and references."""

from __future__ import annotations

from pathlib import Path

from ...runtime.plan import Call, NeedsCopy, Plan
from ...runtime.random import RandomState
from .. import rows
from ..activations import ACTIVATIONS
from ..arrays import Floats, column_sum, plus
from ..dropout import dropout

SOURCE = Path(__file__).with_suffix(".cu")


def forward(call: Call) -> Plan | NeedsCopy:
    return rows.plan(call, SOURCE, like="out", held=0)


def backward(call: Call) -> Plan | NeedsCopy:
    return rows.plan(call, SOURCE, like="out_grad", held=0)


def activation_reference(
    x: Floats,
    bias: Floats | None,
    activation: str,
    dropout_rate: float,
    mode: str,
    rng: RandomState | None,
) -> Floats:
    return dropout(ACTIVATIONS[activation].value(plus(x, bias)), rng, dropout_rate, mode)


def activation_reference_grad(
    x: Floats,
    bias: Floats | None,
    out_grad: Floats,
    activation: str,
    dropout_rate: float,
    mode: str,
    rng: RandomState | None,
) -> dict[str, Floats]:
    x_grad = dropout(
        ACTIVATIONS[activation].gradient(plus(x, bias), out_grad), rng, dropout_rate, mode
    )
    return {"x_grad": x_grad, "bias_grad": column_sum(x_grad)}
