"""Attention's inputs, and its oracle: a plain composition of PyTorch's own functions."""

import math

import numpy as np
import torch

import opweld
from opweld.kernels.ops.attention.dropout import keep_mask

from . import backends
from .cases import STATE, epsilon

OP = opweld.scaled_dot_product_attention
INPUTS = ("query", "key", "value", "attn_mask")

_HOST = backends.get("torch-cpu")


def arguments(heads=(2, 2), L=40, S=56, D=16, dtype="float16", *, Dv=None, key_heads=None, **more):
    """Random inputs. `mask=(kind, shape)` adds one that hides about a third of the scores."""
    rng = np.random.default_rng(more.pop("seed", 0))
    key_heads = heads if key_heads is None else key_heads
    shapes = {"query": (*heads, L, D), "key": (*key_heads, S, D), "value": (*key_heads, S, Dv or D)}
    found = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    if mask := more.pop("mask", None):
        kind, shape = mask
        visible = np.asarray(rng.random(shape) < 0.7)
        additive = np.where(visible, rng.standard_normal(shape), -np.inf)
        found["attn_mask"] = visible if kind == "bool" else additive.astype(kind)
    if more.get("dropout_p"):
        found["generator"] = STATE
    return found | more


def plain(query, key, value, attn_mask=None, dropout_p=0, is_causal=False, **options):
    """Every step is rounded to the inputs' dtype."""
    if options.get("enable_gqa") and query.ndim > 2:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = options.get("scale")
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    heads = torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2])
    L, S = scores.shape[-2:]
    hidden = torch.zeros(*heads, L, S, dtype=torch.bool)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        hidden |= ~attn_mask
    elif attn_mask is not None:
        hidden |= attn_mask == -math.inf
        scores = scores + attn_mask.to(scores.dtype)
    if is_causal:
        diagonal = S - L if options.get("causal_align") == "bottom_right" else 0
        hidden |= ~torch.ones(L, S, dtype=torch.bool).tril(diagonal)
    blind = hidden.all(-1, keepdim=True)
    weights = torch.where(blind, 0, torch.where(hidden, -math.inf, scores)).softmax(-1) * ~blind
    if dropout_p:
        keep = keep_mask(options["generator"], dropout_p, range(heads.numel()), range(L), L, S)
        weights = weights * torch.tensor(keep).reshape(weights.shape)
        weights = weights / (1 - dropout_p) if dropout_p < 1 else weights * 0
    return weights @ value


def output_grad(given):
    metas = {k: opweld.Meta(v.shape, v.dtype) if k in INPUTS else v for k, v in given.items()}
    metas.pop("generator", None)
    out = opweld.infer_meta.scaled_dot_product_attention(**metas).out
    return np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)


def _plain_results(given, dy, dtype=None):
    def tensor(array):
        return _HOST.array(array.astype(dtype) if dtype and array.dtype != bool else array)

    tensors = {name: tensor(given[name]) for name in INPUTS if name in given}
    (out,), grads = _HOST.differentiate(plain, given | tensors, [tensor(dy)])
    return {"out": out, **grads}


def run(backend, given, dy=None, arrange=None):
    """The output and the gradients, on the host. `arrange` may lay the arrays out anew."""
    dy = output_grad(given) if dy is None else dy
    arrays = backend.arrays(given | {"out_grad": dy})
    arrays = arrange(arrays) if arrange else arrays
    dy = arrays.pop("out_grad")
    (out,), grads = backend.differentiate(OP, arrays, [dy])
    return {"out": out, **grads}


def check(backend, given, dy=None, arrange=None):
    """Hold the error of each result to twice that of the plain composition. Returns the results.

    Two units of rounding are allowed beside that: the plain error can be nothing by luck.
    """
    dy = output_grad(given) if dy is None else dy
    results = run(backend, given, dy, arrange)
    exact, rounded = _plain_results(given, dy, np.float64), _plain_results(given, dy)
    assert results.keys() == exact.keys()
    dtype = given["query"].dtype
    for name, got in results.items():
        want = exact[name]
        assert (got.shape, got.dtype) == (want.shape, rounded[name].dtype), name
        error, plain_error = (
            np.abs(array.astype(np.float64) - want).max(initial=0) for array in (got, rounded[name])
        )
        unit = max(epsilon(dtype), epsilon(got.dtype)) / 2 * (16 if dtype == np.float64 else 1)
        allowed = 2 * plain_error + 2 * unit * np.abs(want).max(initial=1)
        assert error <= allowed, f"{name} is off by {error:.3g}; plain by {plain_error:.3g}"
    return results
