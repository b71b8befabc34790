import numpy as np
import pytest
import torch

import opweld
from support.backends import as_tuple
from support.cases import CASES, assert_gradient, assert_identical, expected, name_of, run

every_op = pytest.mark.parametrize("case", CASES, ids=name_of)


@every_op
def test_finite_differences(backend, case):
    shape, step = (2, 3, 11), 1e-6
    arguments = case.arguments(shape, "float64")
    output_grads = case.output_grads(shape, "float64")
    _, grads = run(backend, case, arguments, output_grads)
    rng = np.random.default_rng(2)

    def loss(name, change):
        outputs = as_tuple(backend.call(case.op, **arguments | {name: arguments[name] + change}))
        return sum((y * dy).sum() for y, dy in zip(outputs, output_grads, strict=True))

    assert set(grads) == {*case.full, *case.weights}
    for name, grad in grads.items():
        direction = rng.standard_normal(grad.shape)
        slope = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
        assert abs(slope) > 1e-3
        assert (grad * direction).sum() == pytest.approx(slope, rel=1e-6), name


@pytest.mark.parametrize(
    ("case", "name"),
    [(case, name) for case in CASES for name in (*case.full, *case.weights)],
    ids=name_of,
)
def test_one_input_alone_needs_a_gradient(torch_backend, case, name):
    arguments = case.arguments((4, 6, 40))
    output_grads = case.output_grads((4, 6, 40), "float32")
    tensors = torch_backend.arrays(arguments)
    tensors[name].requires_grad_()
    torch.autograd.backward(as_tuple(case.op(**tensors)), [*map(torch_backend.array, output_grads)])
    want = expected(case, arguments, output_grads)[1][name]
    assert_gradient(torch_backend.host(tensors[name].grad), want, "float32")


@pytest.mark.parametrize(
    "case", [case for case in CASES if "bias" in case.weights and case.rate], ids=name_of
)
def test_the_bias_gradient_follows_the_mask(backend, case):
    arguments = case.arguments((64, 40), "float64", dropout_rate=0.3)
    _, grads = run(backend, case, arguments, case.output_grads((64, 40), "float64"))
    assert 0.25 < (grads["x"] == 0).mean() < 0.35
    np.testing.assert_allclose(grads["bias"], grads["x"].sum(0), rtol=1e-11)


@pytest.mark.parametrize("case", [case for case in CASES if case.weights], ids=name_of)
@pytest.mark.parametrize("shape", [(9001, 197), (2000, 1024)])
def test_weight_gradients_repeat_bit_for_bit(card, case, shape):
    arguments, output_grads = case.arguments(shape), case.output_grads(shape, "float32")
    first = run(card, case, arguments, output_grads)
    for _ in range(3):
        assert_identical(run(card, case, arguments, output_grads), first)


def test_a_pullback_can_be_called_again(backend):
    x = backend.array(np.ones((4, 64), np.float32))
    y, pullback = opweld.vjp(opweld.fused_residual_dropout_bias, x)
    for _ in range(2):
        np.testing.assert_array_equal(backend.host(pullback(x)["x"]), backend.host(y))


def test_a_pullback_checks_its_gradients():
    x = np.ones((4, 8), np.float32)
    _, pullback = opweld.vjp(opweld.skip_layernorm, x)
    with pytest.raises(
        ValueError, match=r"`out_grad` must have shape like `out` = \[4, 8\], got \[8\]"
    ):
        pullback(x[0])
    with pytest.raises(
        TypeError, match=r"`out_grad` must have dtype float32 \(from `out`\), got float64"
    ):
        pullback(x.astype(np.float64))
    with pytest.raises(TypeError, match=r"the gradients of \['out'\]"):
        pullback(x, x)


def test_vjp_takes_only_generated_functions():
    with pytest.raises(TypeError, match="expected an op's generated function"):
        opweld.vjp(np.exp, np.ones(3))
