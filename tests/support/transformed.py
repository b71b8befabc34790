"""Calls to map over samples and to cut over devices, and a count of what then runs."""

import contextlib

import numpy as np

import opweld
from opweld.runtime.cpu import ReferenceRunner

from .model_ops import normal

ATTEND = opweld.scaled_dot_product_attention
_HEADS = {"query": (2, 4, 5, 8), "key": (2, 2, 6, 8), "value": (2, 2, 6, 8)}

# Each has the op, its inputs' shapes, its attributes, the mapped inputs, and if it is one call.
MAPPED = {
    "rows": (opweld.fused_rms_norm, {"x": (3, 8), "weight": (8,)}, {}, "x", True),
    "one row": (opweld.fused_rms_norm, {"x": (8,), "weight": (8,)}, {}, "x", True),
    "a shared residual": (opweld.fused_rms_norm, {"x": (3, 8), "residual": (3, 8)}, {}, "x", True),
    "an ensemble": (opweld.fused_rms_norm, {"x": (3, 8), "weight": (8,)}, {}, "weight", True),
    "an ensemble, by hand": (
        opweld.skip_layernorm,
        {"x": (3, 8), "scale": (8,)},
        {},
        "scale",
        False,
    ),
    "biases of a pointwise op": (
        opweld.fused_dropout_act_bias,
        {"x": (3, 8), "bias": (8,)},
        {"dropout_rate": 0.0},
        "bias",
        True,
    ),
    "tables": (
        opweld.rotary_embedding,
        {"x": (2, 3, 8), "cos": (8,), "sin": (3, 8)},
        {},
        "cos",
        True,
    ),
    "an axis from the end": (
        opweld.skip_layernorm,
        {"x": (3, 2, 4)},
        {"begin_norm_axis": -2},
        "x",
        True,
    ),
    "one from the start": (
        opweld.skip_layernorm,
        {"x": (3, 2, 4)},
        {"begin_norm_axis": 1},
        "x",
        True,
    ),
    "the first": (opweld.skip_layernorm, {"x": (3, 4)}, {"begin_norm_axis": 0}, "x", False),
    "attention": (
        ATTEND,
        _HEADS | {"attn_mask": (5, 6)},
        {"enable_gqa": True},
        "query key value",
        True,
    ),
    "masks": (ATTEND, _HEADS | {"attn_mask": (6,)}, {"enable_gqa": True}, "attn_mask", True),
    "sinks": (
        ATTEND,
        _HEADS | {"sinks": (4,)},
        {"enable_gqa": True, "return_lse": True},
        "sinks",
        True,
    ),
    "no heads": (ATTEND, {"query": (5, 8), "key": (6, 8), "value": (6, 4)}, {}, "key", True),
}
SAMPLES = 3


def mapped_call(name):
    """A function of the mapped inputs, which have their samples last; those; and the others."""
    op, shapes, attributes, mapped, _ = MAPPED[name]
    arrays = normal(
        "float32", **{k: v + (SAMPLES,) * (k in mapped.split()) for k, v in shapes.items()}
    )
    own = {k: arrays.pop(k) for k in mapped.split()}

    def function(own, shared):
        result = op(**own, **shared, **attributes)
        return result if isinstance(result, tuple) else (result,)

    return function, own, arrays


@contextlib.contextmanager
def references_run():
    """The name of each op whose reference runs, and the shape of its first input."""
    calls, run = [], ReferenceRunner.run

    def noted(runner, tensors, *others):
        calls.append((runner._op.name, tuple(np.shape(tensors[0]))))
        return run(runner, tensors, *others)

    ReferenceRunner.run = noted
    try:
        yield calls
    finally:
        ReferenceRunner.run = run


def block(x, weights, rotate):
    """A Llama layer over [B, L, 16], with 4 heads in 2 groups. `rotate` has the rotary tables."""
    h = opweld.fused_rms_norm(x, weights["norm"])
    query, key, value = ((h @ weights[name]).reshape(*x.shape[:2], -1, 4) for name in "qkv")
    query, key = (opweld.rotary_embedding(heads, *rotate) for heads in (query, key))
    heads = (each.swapaxes(1, 2) for each in (query, key, value))
    mixed = ATTEND(*heads, is_causal=True, enable_gqa=True).swapaxes(1, 2).reshape(x.shape)
    h, x = opweld.fused_rms_norm(weights["project"](mixed, weights["o"]), weights["norm"], x)
    hidden = opweld.fused_swiglu(h @ weights["gate"], h @ weights["up"])
    return x + weights["project"](hidden, weights["down"])


def block_arrays():
    shapes = {"q": (16, 16), "k": (16, 8), "v": (16, 8), "o": (16, 16), "norm": (16,)}
    shapes |= {"gate": (16, 12), "up": (16, 12), "down": (12, 16)}
    weights = {name: array / 4 for name, array in normal("float32", **shapes).items()}
    return *normal("float32", 1, x=(2, 6, 16), cos=(6, 1, 4), sin=(6, 1, 4)).values(), weights


TENSOR_PARALLEL = dict.fromkeys(("q", "k", "v", "gate", "up"), 1) | {"o": 0, "down": 0}
"""The axis along which each weight is cut."""
