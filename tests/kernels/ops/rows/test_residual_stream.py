"""A float32 residual stream beside half-precision branches."""

import numpy as np
import pytest
import torch

import opweld
from support import blocks
from support.cases import BY_NAME, assert_gradient, assert_output, expected, run

RESIDUALS = {
    "fused_residual_dropout_bias": "residual",
    "fused_bias_dropout_residual_layer_norm": "residual",
    "skip_layernorm": "y",
    "fused_rms_norm": "residual",
    "fused_dropout_add": "y",
}
STEPS = {
    "rms_norm": lambda x, h: opweld.fused_rms_norm(x, torch.ones_like(h[0]), h)[1],
    "residual": lambda x, h: opweld.fused_residual_dropout_bias(x, h, training=False),
    "add": lambda x, h: opweld.fused_dropout_add(x, h, training=False),
}


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 1024), ("float16", 37)])
@pytest.mark.parametrize("name", RESIDUALS)
def test_the_residual_has_a_dtype_of_its_own(backend, name, dtype, width):
    case = BY_NAME[name]
    arguments = case.arguments((3, 5, width), dtype)
    arguments[RESIDUALS[name]] = case.arguments((3, 5, width), seed=2)[RESIDUALS[name]]
    dtypes = [dtype, "float32"][-case.outputs :]
    dys = [case.output_grads((3, 5, width), dtype)[i] for i, dtype in enumerate(dtypes)]
    outputs, grads = run(backend, case, arguments, dys)
    want_outputs, want_grads = expected(case, arguments, dys)
    for got, want, expected_dtype in zip(outputs, want_outputs, dtypes, strict=True):
        assert_output(got, want, expected_dtype)
    for key, got in grads.items():
        assert got.dtype == arguments[key].dtype
        assert_gradient(got, want_grads[key], got.dtype, key)


def test_a_call_in_one_dtype_writes_one_gradient_for_both_terms():
    x = np.ones((2, 8), "bfloat16")
    for residual, written in ((x, 1), (x.astype("float32"), 2)):
        grads = opweld.raw.fused_rms_norm_grad(x=x, weight=x[0], residual=residual, y_grad=x)
        assert sum(grad is not None for grad in (grads.x_grad, grads.residual_grad)) == written


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_small_terms_add_up(torch_backend, step, autocast):
    h = torch.ones(2, 8, device=torch_backend.device)
    x = torch.full_like(h, 2**-9, dtype=torch.bfloat16)
    with torch.autocast(torch_backend.device, torch.bfloat16, enabled=autocast):
        for _ in range(100):
            h = step(x, h)
    assert torch.equal(h, torch.full_like(h, 1 + 100 * 2**-9, dtype=torch.float32))


def test_autocast_rounds_neither_term_of_a_layer_norm(torch_backend):
    h, x = torch.randn(2, 4, 64, device=torch_backend.device)
    x = x.bfloat16()
    with torch.autocast(torch_backend.device, torch.bfloat16):
        results = opweld.skip_layernorm(x, h), opweld.skip_layernorm(h, x)
    for result in results:
        torch.testing.assert_close(result, torch.nn.functional.layer_norm(x + h, [64]))


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("add_residual", [False, True])
@pytest.mark.parametrize("name", ["feedforward", "attention"])
def test_a_block_takes_a_float32_stream_with_half_weights(backend, name, pre_norm, add_residual):
    op, arguments = getattr(opweld, f"fused_{name}"), getattr(blocks, f"{name}_arguments")
    options = {"pre_layer_norm": pre_norm, "add_residual": add_residual, "generator": blocks.STATE}
    given = arguments(np.float16) | {"x": arguments(np.float32)["x"]} | options
    dys = [np.cos(given["x"])]
    (y,), grads = blocks.differentiate(backend, op, given, dys)
    (want,), want_grads = blocks.expected(op, given, dys)
    assert y.dtype == grads["x"].dtype == np.float32
    for got, exact in [(y, want), *((grads[key], want_grads[key]) for key in want_grads)]:
        np.testing.assert_allclose(got, exact, rtol=0, atol=0.005 * np.abs(exact).max())


def test_many_layers_lose_no_more_than_pytorchs(torch_backend):
    torch.manual_seed(0)
    device = torch_backend.device
    options = {"dropout": 0.0, "norm_first": True, "batch_first": True, "device": device}
    theirs = [torch.nn.TransformerEncoderLayer(32, 4, 64, **options) for _ in range(24)]
    ours = map(opweld.nn.FusedTransformerEncoderLayer.from_torch, theirs)
    theirs, ours = torch.nn.Sequential(*theirs), torch.nn.Sequential(*ours)
    x = 30 * torch.randn(2, 16, 32, device=device)
    exact = theirs(x)
    with torch.autocast(device, torch.bfloat16):
        their_error, our_error = ((model(x) - exact).norm() for model in (theirs, ours))
    assert our_error < 1.5 * their_error < 0.02 * (exact - x).norm()
