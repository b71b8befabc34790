"""Attention's inputs, and its oracle: a plain composition of PyTorch's own functions."""

import math

import numpy as np
import torch

import opweld
from opweld.kernels.attention.dropout import keep_mask

from . import backends
from .cases import STATE, epsilon

OP = opweld.scaled_dot_product_attention
INPUTS = ("query", "key", "value", "attn_mask", "sinks")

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
    if kind := more.pop("sinks", None):
        found["sinks"] = (1 + rng.standard_normal(heads[-1])).astype(kind)
    if more.get("dropout_p"):
        found["generator"] = STATE
    return found | more


def plain(query, key, value, attn_mask=None, dropout_p=0, is_causal=False, **options):
    """Every step is rounded to the inputs' dtype. `score(s, b, h, i, j)` may change the scores."""
    if options.get("enable_gqa") and query.ndim > 2:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = options.get("scale")
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    heads = torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2])
    L, S = scores.shape[-2:]
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if score := options.get("score"):
        scores = score(scores, *places(scores.shape)).to(scores.dtype).expand(scores.shape)
    hidden = torch.zeros(*heads, L, S, dtype=torch.bool)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        hidden |= ~attn_mask
    elif attn_mask is not None:
        hidden |= attn_mask == -math.inf
        scores = scores + attn_mask.to(scores.dtype)
    i, j = places((L, S))
    ahead = j - i - (S - L if options.get("causal_align") == "bottom_right" else 0)
    left, right = options.get("window") or (-1, -1)
    hidden |= (is_causal & (ahead > 0)) | ((right >= 0) & (ahead > right))
    hidden |= (left >= 0) & (ahead < -left)
    scores = torch.where(hidden, -math.inf, scores)
    if (sinks := options.get("sinks")) is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*heads, L, 1).to(scores.dtype)], -1)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = torch.where(blind, 0, scores)
    weights = (scores.softmax(-1) * ~blind)[..., :S]
    if dropout_p:
        first, queries = options.get("packed_in", (0, L))
        spans = range(first, first + heads.numel()), range(L)
        keep = keep_mask(options["generator"], dropout_p, *spans, queries, S)
        weights = weights * torch.tensor(keep).reshape(weights.shape)
        weights = weights / (1 - dropout_p) if dropout_p < 1 else weights * 0
    if not options.get("return_lse"):
        return weights @ value
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    return weights @ value, torch.where(blind[..., 0], -math.inf, wide.logsumexp(-1))


def places(shape):
    """An index along each axis."""
    return map(torch.tensor, np.indices(shape, sparse=True))


def output_grads(given, op=OP):
    outputs = backends.as_tuple(op(**given | {"backend": "auto"}))
    rng = np.random.default_rng(1)
    return [rng.standard_normal(out.shape).astype(out.dtype) for out in outputs]


def output_grad(given):
    metas = {k: opweld.Meta(v.shape, v.dtype) if k in INPUTS else v for k, v in given.items()}
    metas.pop("generator", None)
    out = opweld.infer_meta.scaled_dot_product_attention(**metas).out
    return np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)


def _plain_results(oracle, given, dys, dtype=None):
    def tensor(array):
        is_float = array.dtype.kind not in "biu"
        return _HOST.array(array.astype(dtype) if dtype and is_float else array)

    tensors = {name: tensor(x) for name, x in given.items() if isinstance(x, np.ndarray)}
    grads = [None if dy is None else tensor(dy) for dy in dys]
    outputs, grads = _HOST.differentiate(oracle, given | tensors, grads)
    return dict(zip(("out", "lse"), outputs, strict=False)) | grads


def _as_list(dy, given, op):
    if dy is None:
        is_usual = op is OP and not given.get("return_lse")
        return [output_grad(given)] if is_usual else output_grads(given, op)
    return dy if isinstance(dy, list) else [dy]


def run(backend, given, dy=None, arrange=None, op=OP):
    """The outputs and the gradients, on the host. `arrange` may lay the arrays out anew."""
    dys = dict(zip(("out_grad", "lse_grad"), _as_list(dy, given, op), strict=False))
    arrays = backend.arrays(given | dys)
    arrays = arrange(arrays) if arrange else arrays
    dys = [arrays.pop(name) for name in dys]
    outputs, grads = backend.differentiate(op, arrays, dys)
    return dict(zip(("out", "lse"), outputs, strict=False)) | grads


def check(backend, given, dy=None, arrange=None, op=OP, oracle=plain):
    """Hold the error of each result to twice that of the plain composition. Returns the results.

    Two units of rounding are allowed beside that: the plain error can be nothing by luck.
    """
    dys = _as_list(dy, given, op)
    results = run(backend, given, dys, arrange, op)
    exact, rounded = (_plain_results(oracle, given, dys, dtype) for dtype in (np.float64, None))
    assert results.keys() == exact.keys()
    dtype = given["query"].dtype
    for name, got in results.items():
        want = exact[name]
        assert (got.shape, got.dtype) == (want.shape, rounded[name].dtype), name
        sees = (want != -np.inf) | (name != "lse")
        np.testing.assert_array_equal(got[~sees], want[~sees])
        error, plain_error = (
            np.abs(array[sees].astype(np.float64) - want[sees]).max(initial=0)
            for array in (got, rounded[name])
        )
        unit = max(epsilon(dtype), epsilon(got.dtype)) / 2 * (16 if dtype == np.float64 else 1)
        allowed = 2 * plain_error + 2 * unit * np.abs(want[sees]).max(initial=1)
        assert error <= allowed, f"{name} is off by {error:.3g}; plain by {plain_error:.3g}"
    return results
