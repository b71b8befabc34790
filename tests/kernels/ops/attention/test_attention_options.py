"""Windows, soft caps, sinks, the log-sum-exp, and wide heads."""

import numpy as np
import pytest
import torch

from support.attention import OP, arguments, output_grads
from support.attention_targets import KERNELS, combinations, parameters, target_of

GROUPED = {"heads": (1, 4), "key_heads": (1, 2), "enable_gqa": True}
CORNER = {"is_causal": True, "causal_align": "bottom_right"}
ALL = {"window": (70, 9), "softcap": 1.5, "sinks": "float32", "return_lse": True}
CASES = {
    "window": {"heads": (1,), "L": 330, "S": 330, "is_causal": True, "window": (60, -1)},
    "window on both sides": {"heads": (1,), "L": 300, "S": 150, "window": (3, 20)},
    "window with no right": {"heads": (1,), "L": 140, "S": 300, "window": (0, -1)},
    "window at the corner": {"heads": (1,), "L": 70, "S": 400, "window": (130, 0), **CORNER},
    "window of any size": {"window": (2**62, 2**62)},
    "cap": {"softcap": 1.5},
    "cap and mask": {"softcap": 1.5, "mask": ("float16", (2, 40, 56)), "dropout_p": 0.2},
    "cap and repeatable mask": {"softcap": 2, "mask": ("float32", (56,)), "deterministic": True},
    "sinks": {"sinks": "float16", "L": 70, "S": 40, **CORNER},
    "lse": {"return_lse": True, "L": 70, "S": 40, **CORNER},
    "lse with every weight dropped": {"return_lse": True, "dropout_p": 1.0},
    "everything": {**GROUPED, "L": 140, "S": 200, "dropout_p": 0.2, "dtype": "bfloat16", **ALL},
    "decoding": {**GROUPED, "L": 2, "S": 1500, **ALL, **CORNER, "window": (900, 0)},
    "heads of 256": {"heads": (1,), "L": 140, "S": 150, "D": 256, "is_causal": True},
    "heads of 192 and 128": {"heads": (1,), "L": 140, "S": 150, "D": 192, "Dv": 128},
    "wide heads with everything": {
        **GROUPED,
        "L": 200,
        "S": 270,
        "D": 136,
        "dropout_p": 0.2,
        **ALL,
    },
    "wide heads and a bias": {"heads": (1,), "L": 140, "D": 160, "mask": ("float32", (140, 56))},
    "wide heads in parts": {"heads": (1, 8), "key_heads": (1, 1), "L": 130, "D": 136, "Dv": 72},
    "repeatable": {"heads": (1,), "L": 330, "S": 270, "D": 72, "deterministic": True, **CORNER},
    "values of 88": {"heads": (1,), "L": 140, "S": 150, "Dv": 88},
    "split float32 with everything": {
        **GROUPED,
        "L": 140,
        "dropout_p": 0.2,
        "dtype": "float32",
        **ALL,
    },
    "split float32 decoding": {**GROUPED, "L": 2, "S": 600, "D": 128, "dtype": "float32"},
    "split float32 heads of 256": {
        "heads": (1,),
        "D": 256,
        "dtype": "float32",
        "deterministic": True,
    },
    "split float32 in parts": {"heads": (1, 8), "key_heads": (1, 1), "L": 130, "dtype": "float32"},
    "values of 136": {"heads": (1,), "D": 72, "Dv": 136, "mask": ("bool", (56,)), "dropout_p": 0.1},
}
QUICK = {
    "everything on hopper",
    "everything on flash",
    "window on hopper",
    "heads of 256 on hopper",
    "split float32 with everything on flash",
}


@pytest.mark.parametrize(("where", "case"), combinations(CASES, QUICK))
def test_against_float64(where, case):
    target_of(where).check(arguments(**CASES[case]))


@pytest.mark.parametrize(("where", "case"), combinations(["out", "lse"], {"lse on flash"}))
def test_the_gradient_of_one_output(where, case):
    given = arguments(**ALL)
    out_grad, lse_grad = output_grads(given)
    target_of(where).check(given, [out_grad, None] if case == "out" else [None, lse_grad])


@pytest.mark.parametrize(("where", "case"), combinations(["window"], {}))
def test_a_window_is_no_key_too_wide(where, case):
    zeros, value = np.zeros((6, 8), np.float16), np.arange(6, dtype=np.float16).repeat(8)
    given = {"query": zeros, "key": zeros, "value": value.reshape(6, 8)}
    out = target_of(where).run(given | {"is_causal": True, "window": (2, 0)})["out"]
    assert out[:, 0].tolist() == [0, 0.5, 1, 2, 3, 4]


@pytest.mark.parametrize("where", ["numpy:auto", "emulated:math"])
def test_sinks_with_no_keys(where):
    results = target_of(where).check(arguments(S=0, dtype="float32", **ALL))
    assert results["sinks"].all()


def test_partial_attentions_merge_with_the_right_gradient():
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(2, n, 4, dtype=torch.float64).requires_grad_() for n in (3, 7, 7)
    )
    parts = [OP(query, key[:, at], value[:, at], return_lse=True) for at in (slice(4), slice(4, 7))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    merged, whole = (lses.softmax(0)[..., None] * outs).sum(0), OP(query, key, value)
    grads = [torch.autograd.grad(y.square().sum(), (query, key, value)) for y in (merged, whole)]
    torch.testing.assert_close((merged, grads[0]), (whole, grads[1]))


@pytest.mark.parametrize("where", parameters(KERNELS, quick=""))
def test_a_bias_for_each_query_has_no_gradient_unless_something_sees_the_shift(where):
    target, mask = target_of(where), ("float32", (40, 1))
    assert not target.check(arguments(mask=mask))["attn_mask"].any()
    for more in ({"sinks": "float32"}, {"return_lse": True}):
        assert target.check(arguments(mask=mask, **more))["attn_mask"].any()
