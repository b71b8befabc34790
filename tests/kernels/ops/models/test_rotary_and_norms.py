"""Rotary embeddings, adaLN, gated activations, and the norm that quantises."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import opweld
from support import backends, model_ops, oracles
from support.model_ops import check, normal


@pytest.mark.parametrize("name", [*model_ops.KERNELS, *model_ops.COMPOSITES])
def test_each_op_from_each_framework(framework, name):
    arguments = (model_ops.KERNELS | model_ops.COMPOSITES)[name](3, 5, "float32")
    check(framework, name, arguments, steps=1 if name in model_ops.KERNELS else 3)


@pytest.mark.parametrize(
    ("x", "table", "dtype", "interleaved"),
    [
        ((2, 9, 3, 128), (9, 1, 128), "bfloat16", False),
        ((2, 9, 3, 64), (2, 9, 1, 32), "float32", True),
        ((40, 72), (72,), "bfloat16", False),
        ((3, 5, 11), (3, 5, 6), "bfloat16", True),
    ],
)
def test_rotary(kernels, x, table, dtype, interleaved):
    arguments = normal("bfloat16", x=x) | normal(dtype, 1, cos=table, sin=table)
    check(kernels, "rotary_embedding", arguments | {"interleaved": interleaved})


def test_positions_that_differ_by_sample(framework):
    q, ids = np.float32([1, 2]) * np.ones((2, 1, 1, 1), np.float32), np.int32([[0], [1]])
    angles = np.float32([[0, 0], [1, 1]])
    for tables in ({}, {"cos": np.cos(angles), "sin": np.sin(angles)}):
        arguments = framework.arrays({"q": q, "position_ids": ids, **tables})
        y, k, v = opweld.fused_rotary_position_embedding(**arguments)
        assert k is v is None
        np.testing.assert_allclose(framework.host(y)[:, 0, 0], [[1, 2], [-1.14264, 1.92208]], 1e-5)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize("tables", [None, (5, 8), (1, 5, 1, 8)])
def test_paddles_rotary(backend, tables, neox, time_major):
    leading = (5, 2) if time_major else (2, 5)
    arguments = normal("float64", q=(*leading, 4, 8), k=(*leading, 2, 8), v=(*leading, 2, 8))
    arguments |= normal("float64", 1, sin=tables, cos=tables) if tables else {"rotary_emb_base": 50}
    arguments |= {"use_neox_rotary_style": neox, "time_major": time_major}
    check(backend, "fused_rotary_position_embedding", arguments, steps=3)


def test_a_position_outside_the_tables_gives_nan_and_touches_no_other_row(framework):
    arguments = normal(
        "float32", q=(1, 4, 1, 2), k=(1, 4, 1, 2), v=(1, 4, 1, 2), sin=(3, 2), cos=(3, 2)
    )
    arguments["position_ids"] = np.int32([[3, -1, 0, 0]])
    ones = framework.array(np.ones((1, 4, 1, 2), np.float32))
    (y, _, _), grads = framework.differentiate(
        opweld.fused_rotary_position_embedding, framework.arrays(arguments), [ones, None, None]
    )
    assert np.isnan(y).all(-1).flatten().tolist() == [True, True, False, False]
    np.testing.assert_allclose(
        grads["cos"], [arguments["q"][0, 2:, 0].sum(0), [0, 0], [0, 0]], 1e-6
    )


def test_an_absent_output_keeps_its_place_under_vjp_and_compile():
    q = np.ones((1, 2, 1, 2), np.float32)
    (y, k, v), pullback = opweld.vjp(opweld.fused_rotary_position_embedding, q, v=q)
    assert k is None
    assert not pullback(None, None, v)["q"].any()
    with pytest.raises(TypeError, match="`out_k` is absent"):
        pullback(y, y)
    compiled = torch.compile(
        opweld.fused_rotary_position_embedding, backend="aot_eager", fullgraph=True
    )
    got = compiled(torch.tensor(q))
    assert got[1:] == (None, None)
    np.testing.assert_array_equal(got[0], y)


@pytest.mark.parametrize(
    ("x", "scale", "shift", "dtype"),
    [
        ((2, 40, 1152), (2, 1, 1152), (2, 1, 1152), "bfloat16"),
        ((70, 3, 24), (70, 1, 24), (3, 24), "float32"),
        ((2, 33, 37), (2, 33, 37), (37,), "float16"),
        ((2, 9, 16400), (2, 1, 16400), (2, 1, 16400), "float64"),
    ],
)
def test_adaptive_layer_norm(kernels, x, scale, shift, dtype):
    check(kernels, "adaptive_layer_norm", normal(dtype, x=x, scale=scale, shift=shift))


@pytest.mark.parametrize("method", ["none", "relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu"])
def test_fused_bias_act(backend, method):
    check(
        backend, "fused_bias_act", normal("float32", x=(3, 5, 14), bias=14) | {"act_method": method}
    )


@pytest.mark.parametrize(("width", "activation"), [(4096, "silu"), (26, "gelu_tanh")])
def test_fused_glu(kernels, width, activation):
    arguments = normal("bfloat16", x=(7, width), bias=width)
    check(kernels, "fused_glu", arguments | {"activation": activation})


def test_odd_widths_are_refused():
    x = np.ones((1, 1, 1, 3), np.float32)
    with pytest.raises(ValueError, match="an even width for a gated activation"):
        opweld.fused_bias_act(x, act_method="swiglu")
    with pytest.raises(ValueError, match="tables of an even width, no wider than `x`"):
        opweld.rotary_embedding(x, x, x)


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("int8", 127)])
def test_rms_norm_quantize(kernels, dtype, largest):
    arguments = normal("bfloat16", x=(5, 200), weight=200) | normal("float32", 1, residual=(5, 200))
    arguments["x"][0], arguments["residual"][0] = 0, 0
    q, scale, h = kernels.call(opweld.rms_norm_quantize, **arguments, dtype=dtype)
    x, weight, residual = (array.astype(np.float64) for array in arguments.values())
    y = (x + residual) / np.sqrt(((x + residual) ** 2).mean(-1, keepdims=True) + 1e-6) * weight
    assert (q.dtype, scale.dtype) == (dtype, np.float32)
    np.testing.assert_array_equal(h, (x + residual).astype(np.float32))
    np.testing.assert_allclose(scale, np.maximum(np.abs(y).max(-1) / largest, 1e-12), rtol=1e-6)
    exact = y / scale[:, None]
    half_step = 0.5 if dtype == "int8" else np.maximum(2.0**-10, np.abs(exact) / 16)
    assert (np.abs(q.astype(np.float64) - exact) <= half_step * (1 + 1e-4)).all()
    assert np.abs(q.astype(np.float64)).max(-1).tolist() == [0, *[largest] * 4]


def test_fp8_comes_back_in_each_frameworks_own_dtype(framework):
    x = np.float32([[4, -2, 1, 0]])
    q, scale = framework.call(opweld.rms_norm_quantize, x=x, weight=np.ones(4, np.float32))
    assert (q.dtype, q.tolist()) == (ml_dtypes.float8_e4m3fn, [[448, -224, 112, 0]])
    np.testing.assert_allclose(scale, 4 / math.sqrt(21 / 4) / 448, rtol=1e-6)


@pytest.mark.parametrize("name", model_ops.WITHOUT_GRADIENT)
def test_ops_with_no_gradient_compile(torch_backend, name):
    arguments = normal("float32", x=(3, 8), weight=8)
    if name == "rotary_tables":
        arguments = {"positions": np.arange(3)[:, None], "width": 8}
    elif name == "glu_with_gradients":
        arguments = normal("float32", gate=(3, 8), up=(3, 8), cotangent=(3, 8))
    elif name == "scale_and_round":
        arguments = {"x": arguments["x"], "factor": np.array(3, np.float32)}
    op, arguments = getattr(opweld, name), torch_backend.arrays(arguments)
    got = torch.compile(op, backend="aot_eager", fullgraph=True)(**arguments)
    for mine, want in zip(got, op(**arguments), strict=True):
        assert torch.equal(mine.float(), want.float())


@pytest.mark.parametrize("name", backends.parameters(["emulated", "cupy"], quick=True))
def test_rotary_tables(name):
    positions = np.int32([[0], [3], [1000]])
    cos, sin = backends.get(name).call(opweld.rotary_tables, positions=positions, width=6, base=8)
    angles = positions * np.array([1, 0.5, 0.25] * 2)
    np.testing.assert_allclose([cos, sin], [np.cos(angles), np.sin(angles)], atol=1e-4)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("name", backends.parameters(["numpy", "emulated", "cupy"], quick=True))
def test_glu_with_gradients(name, activation):
    arguments = normal("float32", gate=(3, 16), up=(3, 16), cotangent=(3, 16))
    arguments["gate"][0, :4] = -1e20, -30, 30, 1e20
    got = backends.get(name).call(opweld.glu_with_gradients, **arguments, activation=activation)
    gate, up, cotangent = (torch.tensor(x).double().requires_grad_() for x in arguments.values())
    out = oracles.ACTIVATIONS[activation](gate) * up
    for mine, want in zip(
        got, (out, *torch.autograd.grad(out, (gate, up), cotangent)), strict=True
    ):
        np.testing.assert_allclose(mine, want.detach(), rtol=1e-5, atol=1e-6)
