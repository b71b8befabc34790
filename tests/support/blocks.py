"""The Transformer blocks in plain PyTorch, and arguments for them."""

import inspect
import math

import numpy as np
import torch
from torch.nn import functional

import opweld
from opweld.kernels import dropout
from opweld.kernels.attention import dropout as attention_dropout
from opweld.runtime.random import fold

BATCH, LENGTH, WIDTH, HEADS, HEAD_WIDTH, HIDDEN, CACHED = 2, 5, 12, 4, 6, 20, 3
STATE = opweld.RandomState(7, 11)

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def normal(shapes, dtype=np.float64, seed=0):
    """Matrices are scaled so that the softmax does not saturate."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.standard_normal(shape) * (0.3 if "weight" in name else 1)).astype(dtype)
        for name, shape in shapes.items()
    }


def feedforward_arguments(dtype=np.float64):
    vectors = ("linear2_bias", "ln1_scale", "ln1_bias", "ln2_scale", "ln2_bias")
    shapes = {
        "x": (BATCH, LENGTH, WIDTH),
        "linear1_weight": (WIDTH, HIDDEN),
        "linear2_weight": (HIDDEN, WIDTH),
        "linear1_bias": (HIDDEN,),
        **dict.fromkeys(vectors, (WIDTH,)),
    }
    return normal(shapes, dtype) | {"dropout1_rate": 0.2, "dropout2_rate": 0.3}


def attention_arguments(dtype=np.float64, *, transposed=False, cached=False):
    vectors = ("pre_ln_scale", "pre_ln_bias", "ln_scale", "ln_bias", "linear_bias")
    shapes = {
        "x": (BATCH, LENGTH, WIDTH),
        "qkv_weight": (3, HEADS, HEAD_WIDTH, WIDTH),
        "linear_weight": (HEADS * HEAD_WIDTH, WIDTH),
        "qkv_bias": (3, HEADS, HEAD_WIDTH),
        "attn_mask": (BATCH, HEADS, LENGTH, LENGTH + CACHED * cached),
        **dict.fromkeys(vectors, (WIDTH,)),
        **({"cache_kv": (2, BATCH, HEADS, CACHED, HEAD_WIDTH)} if cached else {}),
    }
    arguments = normal(shapes, dtype) | {"attn_dropout_rate": 0.2, "dropout_rate": 0.3}
    if transposed:
        arguments |= {
            "qkv_weight": arguments["qkv_weight"].reshape(-1, WIDTH).T.copy(),
            "qkv_bias": arguments["qkv_bias"].ravel(),
            "transpose_qkv_wb": True,
            "num_heads": HEADS,
        }
    return arguments


def expected(op, arguments, output_grads):
    """The outputs and the gradients in float64, for a call with `generator=STATE`."""
    bound = inspect.signature(op).bind(**arguments)
    bound.apply_defaults()
    given = {
        name: torch.tensor(argument) if argument.dtype == bool else _leaf(argument)
        for name, argument in bound.arguments.items()
        if isinstance(argument, np.ndarray)
    }
    plain = globals()[f"_{op.__name__}"]
    outputs = plain(type("Arguments", (), bound.arguments | given))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
    weights = [torch.tensor(grad.astype(np.float64)) for grad in output_grads]
    grads = torch.autograd.grad(outputs, [*leaves.values()], weights, materialize_grads=True)
    return [output.detach().numpy() for output in outputs], {
        name: grad.numpy() for name, grad in zip(leaves, grads, strict=True)
    }


def _leaf(array):
    return torch.tensor(array.astype(np.float64), requires_grad=True)


def _plus(x, bias):
    return x if bias is None else x + bias


def _fc(a):
    y = a.input.flatten(a.in_num_col_dims) @ a.w
    return ACTIVATIONS[a.activation_type or "none"](_plus(y, a.bias))


def _fused_gemm_epilogue(a):
    y = (a.x.T if a.trans_x else a.x) @ (a.y.T if a.trans_y else a.y)
    return ACTIVATIONS[a.activation](_plus(y, a.bias))


def _norm(x, scale, bias, epsilon):
    return functional.layer_norm(x, x.shape[-1:], scale, bias, epsilon)


def _dropout(a, x, rate, index, keep_mask=dropout.keep_mask):
    upscale = a.mode == "upscale_in_train"
    if not a.training or rate == 0:
        return x if upscale else x * (1 - rate)
    keep = torch.tensor(keep_mask(fold(STATE, index, None), rate, x.shape))
    return x * keep / (1 - rate if upscale and rate < 1 else 1)


def _attention_mask(state, rate, shape):
    batch, heads, queries, keys = shape
    every = range(batch * heads), range(queries)
    return attention_dropout.keep_mask(state, rate, *every, queries, keys).reshape(shape)


def _fused_feedforward(a):
    u = _norm(a.x, a.ln1_scale, a.ln1_bias, a.ln1_epsilon) if a.pre_layer_norm else a.x
    h = ACTIVATIONS[a.activation](_plus(u @ a.linear1_weight, a.linear1_bias))
    h = _plus(_dropout(a, h, a.dropout1_rate, 1) @ a.linear2_weight, a.linear2_bias)
    h = _plus(_dropout(a, h, a.dropout2_rate, 2), a.x if a.add_residual else None)
    return h if a.pre_layer_norm else _norm(h, a.ln2_scale, a.ln2_bias, a.ln2_epsilon)


def _fused_attention(a):
    u = _norm(a.x, a.pre_ln_scale, a.pre_ln_bias, a.pre_ln_epsilon) if a.pre_layer_norm else a.x
    if a.transpose_qkv_wb:
        qkv = _plus(u @ a.qkv_weight, a.qkv_bias).unflatten(-1, (3, a.num_heads, -1))
    else:
        qkv = _plus(torch.einsum("ble,thde->blthd", u, a.qkv_weight), a.qkv_bias)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    if a.cache_kv is not None:
        k, v = cache = torch.cat([a.cache_kv, torch.stack([k, v])], 3)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    visible = torch.ones(scores.shape, dtype=torch.bool)
    if a.is_causal:
        visible = visible.tril(k.shape[2] - q.shape[2])
    if a.attn_mask is not None and a.attn_mask.dtype == torch.bool:
        visible = visible & a.attn_mask
    else:
        scores = _plus(scores, a.attn_mask)
    weights = scores.masked_fill(~visible, -1e300).softmax(-1) * visible
    weights = _dropout(a, weights, a.attn_dropout_rate, 1, _attention_mask)
    h = _plus((weights @ v).transpose(1, 2).flatten(2) @ a.linear_weight, a.linear_bias)
    h = _plus(_dropout(a, h, a.dropout_rate, 2), a.x if a.add_residual else None)
    out = h if a.pre_layer_norm else _norm(h, a.ln_scale, a.ln_bias, a.ln_epsilon)
    return out if a.cache_kv is None else (out, cache)


def differentiate(backend, op, arguments, output_grads):
    """As `backend.differentiate`, from NumPy arrays, with zeros for an input that goes unused."""
    arguments, output_grads = backend.arrays(arguments), [*map(backend.array, output_grads)]
    if not isinstance(output_grads[0], torch.Tensor):
        return backend.differentiate(op, arguments, output_grads)
    leaves = {
        name: argument.requires_grad_()
        for name, argument in arguments.items()
        if isinstance(argument, torch.Tensor) and argument.is_floating_point()
    }
    outputs = op(**arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = torch.autograd.grad(outputs, [*leaves.values()], output_grads, materialize_grads=True)
    return [*map(backend.host, outputs)], dict(zip(leaves, map(backend.host, grads), strict=True))
