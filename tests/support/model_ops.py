"""Calls to the ops of today's models, and each op in PyTorch's own functions over float64."""

import numpy as np
import torch
from torch.nn import functional

import opweld

from . import oracles
from .backends import as_tuple
from .cases import assert_gradient, assert_output


def normal(dtype, seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.standard_normal(size), dtype) for name, size in shapes.items()}


def targets(shape, classes, dtype="int64"):
    """About a fifth are ignored."""
    rng = np.random.default_rng(1)
    return np.where(rng.random(shape) < 0.2, -100, rng.integers(classes, size=shape)).astype(dtype)


def cross_entropy(
    logits, target, ignore_index=-100, reduction="mean", label_smoothing=0, softcap=None, z_loss=0
):
    scores = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    losses = functional.cross_entropy(
        scores.reshape(-1, scores.shape[-1]),
        target.flatten().long(),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(target.shape)
    counts = target != ignore_index
    losses = losses + z_loss * scores.logsumexp(-1) ** 2 * counts
    if reduction == "none":
        return losses
    return losses.sum() / (counts.sum().clamp(min=1) if reduction == "mean" else 1)


def cross_entropy_rows(logits, target, **options):
    return cross_entropy(logits, target, reduction="none", **options)


def linear_cross_entropy(x, weight, target, bias=None, **options):
    return cross_entropy(functional.linear(x, weight, bias), target, **options)


def reduce_losses(losses, target):
    return losses.sum() / (target != -100).sum()


def rotary_embedding(x, cos, sin, interleaved=False):
    head, tail = x.tensor_split([cos.shape[-1]], -1)
    if interleaved:
        turned = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-head.chunk(2, -1)[1], head.chunk(2, -1)[0]], -1)
    return torch.cat([head * cos + turned * sin, tail], -1)


def fused_rotary_position_embedding(
    q,
    k=None,
    v=None,
    sin=None,
    cos=None,
    position_ids=None,
    use_neox_rotary_style=True,
    time_major=False,
    rotary_emb_base=1e4,
):
    width = q.shape[-1]
    if position_ids is None:
        position_ids = torch.arange(q.shape[0 if time_major else 1])[None]
    if sin is None:
        rates = rotary_emb_base ** -(torch.arange(0, width, 2).double() / width)
        rates = rates.repeat_interleave(2) if use_neox_rotary_style else rates.repeat(2)
        cos, sin = (position_ids[..., None] * rates).cos(), (position_ids[..., None] * rates).sin()
    else:
        cos, sin = (table.reshape(-1, width)[position_ids] for table in (cos, sin))
    cos, sin = ((t.transpose(0, 1) if time_major else t)[:, :, None] for t in (cos, sin))
    return tuple(
        x if x is None else rotary_embedding(x, cos, sin, use_neox_rotary_style) for x in (q, k, v)
    )


def adaptive_layer_norm(x, scale, shift, epsilon=1e-6):
    return functional.layer_norm(x, x.shape[-1:], eps=epsilon) * (1 + scale) + shift


def fused_glu(x, bias=None, activation="silu"):
    gate, up = oracles.add(x, bias).chunk(2, -1)
    return oracles.ACTIVATIONS[activation](gate) * up


def fused_bias_act(x, bias=None, act_method="gelu"):
    if act_method.endswith("glu"):
        return fused_glu(x, bias, {"swiglu": "silu", "geglu": "gelu"}[act_method])
    return oracles.ACTIVATIONS[act_method](oracles.add(x, bias))


def _rotary(batch, length, dtype):
    return normal(dtype, x=(batch, length, 2, 12), cos=(length, 1, 8), sin=(length, 1, 8))


def _paddle_rotary(batch, length, dtype):
    found = normal(dtype, q=(batch, length, 2, 8), k=(batch, length, 1, 8), sin=(9, 8), cos=(9, 8))
    found |= normal(dtype, 1, v=(batch, length, 1, 8))
    return found | {"position_ids": np.arange(batch * length).reshape(batch, length) % 9}


def _loss(batch, length, dtype):
    found = normal(dtype, logits=(batch, length, 11))
    return found | {"target": targets((batch, length), 11), "label_smoothing": 0.1, "softcap": 3.0}


def _head(batch, length, dtype):
    found = normal(dtype, x=(batch, length, 8), weight=(11, 8), bias=11)
    return found | {"target": targets((batch, length), 11), "z_loss": 0.01}


def _reduced(batch, length, dtype):
    found = normal("float64" if dtype == "float64" else "float32", losses=batch * length)
    return found | {"target": targets(batch * length, 11)}


def _modulated(batch, length, dtype):
    return normal(dtype, x=(batch, length, 8), scale=(batch, 1, 8), shift=(length, 8))


def _gated(batch, length, dtype):
    return normal(dtype, x=(batch, length, 16), bias=16)


KERNELS = {
    "adaptive_layer_norm": _modulated,
    "cross_entropy_rows": _loss,
    "fused_glu": _gated,
    "reduce_losses": _reduced,
    "rotary_embedding": _rotary,
}
COMPOSITES = {
    "cross_entropy": _loss,
    "fused_bias_act": lambda *sizes: _gated(*sizes) | {"act_method": "geglu"},
    "fused_rotary_position_embedding": _paddle_rotary,
    "linear_cross_entropy": _head,
}
"""Each makes the arguments of a call, from a batch, a length and a dtype."""
WITHOUT_GRADIENT = ("glu_with_gradients", "rms_norm_quantize", "rotary_tables", "scale_and_round")


def check(backend, name, arguments, steps=1):
    """Hold a call's outputs and gradients to the oracle's. Each of its `steps` may round once."""
    op, dtype = getattr(opweld, name), next(iter(arguments.values())).dtype
    tensors = {
        key: torch.tensor(value.astype(np.float64), requires_grad=True)
        if value.dtype.kind not in "bi"
        else torch.tensor(value)
        for key, value in arguments.items()
        if isinstance(value, np.ndarray)
    }
    leaves = {key: tensor for key, tensor in tensors.items() if tensor.requires_grad}
    exact = as_tuple(globals()[name](**arguments | tensors))
    plain = as_tuple(op(**arguments))
    rng = np.random.default_rng(2)
    dys = [np.asarray(rng.standard_normal(y.shape), y.dtype) for y in plain]
    pairs = [*zip(exact, dys, strict=True)]
    loss = sum((y * torch.tensor(dy.astype(np.float64))).sum() for y, dy in pairs)
    wanted = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)

    given = [backend.array(dy) for _, dy in pairs]
    outputs, grads = backend.differentiate(op, backend.arrays(arguments), given)
    for got, (want, dy) in zip(outputs, pairs, strict=True):
        if steps == 1:
            assert_output(got, want.detach().numpy(), dy.dtype)
        else:
            want = want.detach().numpy()
            assert_gradient(got, want, dtype, cancels=steps * np.abs(want).max(initial=0))
    for key, want in zip(leaves, wanted, strict=True):
        assert grads[key].dtype == arguments[key].dtype
        largest = steps * want.abs().max().item() if want.numel() else 0
        assert_gradient(grads[key], want.numpy(), dtype, key, largest)
    return outputs, grads
