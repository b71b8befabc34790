"""Inputs whose arithmetic has broken other kernels, with the right values."""

import math

import ml_dtypes
import numpy as np
import pytest
from scipy.special import ndtr

import opweld
from support import backends
from support.cases import BY_NAME, DTYPES, RANDOM_CASES, check, name_of, run

SOFTMAX = BY_NAME["fused_scale_mask_softmax"]
SKIP = BY_NAME["skip_layernorm"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fully_masked_row_is_zero_and_so_is_its_gradient(backend, dtype):
    mask = np.arange(8)[:, None] < 4
    (y,), grads = check(backend, SOFTMAX, SOFTMAX.arguments((8, 8), dtype, mask=mask))
    assert y[:4].all()
    assert not y[4:].any()
    assert not grads["x"][4:].any()


@pytest.mark.parametrize("fill", [-10000.0, float(np.finfo(np.float32).min), -1e300])
def test_with_a_finite_fill_it_is_uniform(backend, fill):
    arguments = SOFTMAX.arguments((2, 8), "float16", mask=np.zeros(8, bool), fill_value=fill)
    (y,), grads = check(backend, SOFTMAX, arguments)
    assert (y == 0.125).all()
    assert not grads["x"].any()


def test_a_very_low_score_is_not_a_masked_one(backend):
    y = backend.call(SOFTMAX.op, x=np.full((1, 8), -20000, np.float16), mask=np.arange(8) < 4)
    assert y.tolist() == [[0.25] * 4 + [0] * 4]


@pytest.mark.parametrize("width", [512, 131072])
def test_a_row_that_starts_with_hidden_positions(body, width):
    mask = np.arange(width) >= width * 3 // 4
    check(body, SOFTMAX, SOFTMAX.arguments((2, width), mask=mask))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [math.nan, math.inf])
def test_what_a_hidden_position_holds_goes_no_further(backend, dtype, hidden):
    x = np.array([[0, hidden]], dtype)
    (y,), grads = run(
        backend, SOFTMAX, {"x": x, "mask": np.array([True, False])}, [np.ones_like(x)]
    )
    assert y.astype(float).tolist() == [[1, 0]]
    assert grads["x"].astype(float).tolist() == [[0, 0]]
    y, _ = backend.call(opweld.fused_scale_tril_softmax_mask_scale, a=x, p=0.0)
    assert y.astype(float).tolist() == [[1, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_visible_nan_spreads_along_its_row_only(backend, dtype):
    x = np.array([[0, 0, 0], [0, math.nan, 0], [0, 0, 0]], dtype)
    for y in (backend.call(SOFTMAX.op, x=x, mask=np.array(True)), backend.call(SKIP.op, x=x)):
        assert np.isnan(y.astype(float)).tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_a_sum_that_overflows_half_precision(backend):
    x = np.tile(np.array([40000, -40000], np.float16), (3, 32))
    (out,), grads = run(backend, SKIP, {"x": x, "y": x}, SKIP.output_grads(x.shape, "float16"))
    np.testing.assert_array_equal(out, np.sign(x))
    assert np.isfinite(grads["x"]).all()
    out = backend.call(
        opweld.fused_bias_dropout_residual_layer_norm, x=x, residual=x, training=False
    )
    np.testing.assert_array_equal(out, np.sign(x))


@pytest.mark.parametrize("repeats", [1, 251, 30000])
def test_a_mean_that_dwarfs_the_spread(backend, repeats):
    x = np.tile(np.array([40000, 40001, 40002, 40003], np.float32), repeats)
    want = np.tile([-1.34164, -0.44721, 0.44721, 1.34164], repeats)
    np.testing.assert_allclose(backend.call(SKIP.op, x=x), want, atol=2e-5)


@pytest.mark.parametrize("width", [3, 197, 1000])
def test_a_constant_row_normalises_to_zero(backend, width):
    out = backend.call(SKIP.op, x=np.full((2, width), 40000.1, np.float32))
    np.testing.assert_allclose(out, 0, atol=1e-5)


@pytest.mark.parametrize("name", ["skip_layernorm", "fused_bias_dropout_residual_layer_norm"])
def test_a_row_of_one_element_gets_no_gradient_through_its_norm(backend, name):
    case = BY_NAME[name]
    _, grads = check(backend, case, case.arguments((50, 1), "float32"))
    assert not any(grads[name].any() for name in case.full)


@pytest.mark.parametrize("case", RANDOM_CASES, ids=name_of)
def test_a_rate_of_one_drops_the_branch_whatever_it_holds(backend, case):
    arguments = case.arguments((2, 5, 24), **{case.rate: 1.0})
    output_grads = [*case.output_grads((2, 5, 24), "float32")[:1], None][: case.outputs]
    want, grads = check(backend, case, arguments, output_grads)
    assert not grads[case.full[0]].any()
    arguments[case.full[0]][:] = np.inf
    outputs, _ = run(backend, case, arguments, output_grads)
    np.testing.assert_array_equal(outputs[0], want[0])


@pytest.mark.parametrize("case", RANDOM_CASES, ids=name_of)
@pytest.mark.parametrize("rate", [-0.1, 1.1, math.nan])
def test_a_rate_outside_the_unit_interval_is_refused(backend, case, rate):
    arguments = case.arguments((2, 5, 24))
    backend.call(case.op, **arguments)  # The plan is cached, and the rate is still checked.
    with pytest.raises(
        ValueError, match=f"{case.name}: requires 0 <= {case.rate} <= 1, got `{case.rate}` = {rate}"
    ):
        backend.call(case.op, **arguments | {case.rate: rate})


@pytest.mark.parametrize(
    "scale", [2, np.int8(2), np.float16(2), np.float64(2), ml_dtypes.bfloat16(2)], ids=repr
)
def test_a_scalar_of_another_type_is_cast(backend, scale):
    arguments = SOFTMAX.arguments((3, 16), "float16")
    want = backend.call(SOFTMAX.op, **arguments, scale=2.0)
    np.testing.assert_array_equal(
        backend.call(SOFTMAX.op, **arguments, scale=scale), want, strict=True
    )


@pytest.mark.parametrize("diagonal", [2**63 - 1, -(2**63)])
def test_a_diagonal_at_the_ends_of_its_range(backend, diagonal):
    y, _ = backend.call(
        opweld.fused_scale_tril_softmax_mask_scale,
        a=np.zeros((3, 4), np.float32),
        p=0.0,
        diagonal=diagonal,
    )
    assert (y == (0.25 if diagonal > 0 else 0)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name", backends.parameters(["numpy", "torch-cuda", "emulated"], quick=True)
)
def test_gelu_is_within_a_rounding_for_every_half_precision_value(name, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        x = x[np.isfinite(x.astype(np.float32))]
    case, arguments = BY_NAME["fused_dropout_act_bias"], {"x": x, "training": False}
    (out,), grads = run(backends.get(name), case, arguments, [np.ones_like(x)])
    wide = x.astype(np.float64)
    got, exact = out.astype(np.float64), wide * ndtr(wide)
    limits = ml_dtypes.finfo(dtype)
    floor = max(float(limits.smallest_subnormal), 4e-11)  # The stated error of the far tail.
    np.testing.assert_allclose(got, exact, rtol=0.55 * float(limits.eps), atol=floor)
    slope = ndtr(wide) + wide * np.exp(-wide * wide / 2) / math.sqrt(2 * math.pi)
    # Near its zero the slope is the difference of two terms of 0.23, each rounded to float32.
    got = grads["x"].astype(np.float64)
    np.testing.assert_allclose(got, slope, rtol=0.6 * float(limits.eps), atol=2e-7)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_activations_far_from_zero(body, activation, dtype):
    x = np.array([[-1e30, 1e30, -200, 200]], dtype)
    arguments = {"x": x, "activation": activation, "training": False}
    (out,), grads = run(body, BY_NAME["fused_dropout_act_bias"], arguments, [np.ones_like(x)])
    np.testing.assert_array_equal(out.astype(float), np.maximum(x.astype(float), 0))
    assert grads["x"].astype(float).tolist() == [[0, 1, 0, 1]]
