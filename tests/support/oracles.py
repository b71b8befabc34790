"""Each op as a float64 composition of PyTorch's own functions. It shares no code with opweld.

`keep` is the dropout mask.
"""

import math

import torch
from torch.nn import functional


def gelu_tanh(x):
    """PyTorch's own gradient of this loses two digits in 1 - tanh^2; through logsigmoid, none."""
    gate = functional.logsigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).exp()
    torch.testing.assert_close(x * gate, functional.gelu(x, approximate="tanh"), rtol=0, atol=1e-14)
    return x * gate


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": gelu_tanh,
    "silu": functional.silu,
}


def dropout(x, keep, rate, training, mode="upscale_in_train"):
    if not training:
        return x if mode == "upscale_in_train" else x * (1 - rate)
    if rate == 1:
        return x * 0
    return x * keep / (1 - rate) if mode == "upscale_in_train" else x * keep


def add(x, other):
    return x if other is None else x + other


def softmax(x, mask, fill, scale):
    scores = torch.where(mask, x * scale, fill)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return torch.softmax(scores.masked_fill(empty, 0), -1).masked_fill(empty, 0)


def fused_scale_mask_softmax(keep, x, mask, fill_value, scale):
    return softmax(x, mask, fill_value, scale)


def fused_scale_mask_softmax_dropout(keep, x, mask, fill_value, scale, p, training):
    y = softmax(x, mask, fill_value, scale)
    return dropout(y, keep, p, training), y


def fused_scale_tril_softmax_mask_scale(
    keep, a, p, diagonal, tril_scale_value, tril_fill_value, training
):
    mask = torch.ones(a.shape[-2:], dtype=torch.bool).tril(diagonal)
    y = softmax(a, mask, tril_fill_value, tril_scale_value)
    return dropout(y, keep, p, training), y


def fused_dropout_act_bias(keep, x, bias, activation, dropout_rate, training, mode):
    return dropout(ACTIVATIONS[activation](add(x, bias)), keep, dropout_rate, training, mode)


def fused_residual_dropout_bias(keep, x, residual, bias, dropout_rate, training, mode):
    return add(dropout(add(x, bias), keep, dropout_rate, training, mode), residual)


def fused_bias_dropout_residual_layer_norm(
    keep, x, residual, bias, ln_scale, ln_bias, dropout_rate, ln_epsilon, training, mode
):
    h = residual + dropout(add(x, bias), keep, dropout_rate, training, mode)
    return functional.layer_norm(h, h.shape[-1:], ln_scale, ln_bias, ln_epsilon)


def skip_layernorm(keep, x, y, scale, bias, epsilon, begin_norm_axis):
    rows = add(x, y).flatten(begin_norm_axis)
    return functional.layer_norm(rows, rows.shape[-1:], scale, bias, epsilon).reshape(x.shape)


def fused_rms_norm(keep, x, weight, residual, epsilon, unit_offset):
    h = add(x, residual)
    weight = 1 + weight if unit_offset and weight is not None else weight
    y = functional.rms_norm(h, h.shape[-1:], weight, epsilon)
    return y if residual is None else (y, h)


def fused_swiglu(keep, gate, up):
    return functional.silu(gate) * up


def fused_geglu(keep, gate, up, approximate):
    return (gelu_tanh if approximate == "tanh" else functional.gelu)(gate) * up


def fused_dropout_add(keep, x, y, p, training):
    return dropout(x, keep, p, training) + y
