"""Activations for the references: the twins of those in `opweld/math.cuh`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import Floats

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_LARGEST_SQUARE = 1e4  # The gate is 0 or 1 long before; inf * 0 is not.


class Activation(NamedTuple):
    value: Callable[[Floats], Floats]
    gradient: Callable[[Floats, Floats], Floats]
    """Takes x and the gradient of the value."""


def sigmoid(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Floats) -> Floats:
    from scipy.special import ndtr  # Slow to import, and no GPU call needs it.

    cdf: Floats = ndtr(x)
    return cdf


def _gelu_gradient(x: Floats, dy: Floats) -> Floats:
    return dy * (_normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))


def _gelu_tanh_gradient(x: Floats, dy: Floats) -> Floats:
    square = np.minimum(x * x, _LARGEST_SQUARE)
    u = x * (_LINEAR + _CUBIC * square)
    return dy * sigmoid(u) * (1 + x * sigmoid(-u) * (_LINEAR + 3 * _CUBIC * square))


def _silu_gradient(x: Floats, dy: Floats) -> Floats:
    return dy * sigmoid(x) * (1 + x * sigmoid(-x))


ACTIVATIONS = {
    "none": Activation(lambda x: x, lambda x, dy: dy),
    "relu": Activation(lambda x: np.maximum(x, 0), lambda x, dy: np.where(x <= 0, 0, dy)),
    "gelu": Activation(lambda x: x * _normal_cdf(x), _gelu_gradient),
    "gelu_tanh": Activation(
        lambda x: x * sigmoid(x * (_LINEAR + _CUBIC * x * x)), _gelu_tanh_gradient
    ),
    "silu": Activation(lambda x: x * sigmoid(x), _silu_gradient),
}
