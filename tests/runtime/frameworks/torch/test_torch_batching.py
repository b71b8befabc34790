"""`torch.vmap` gives what a loop does, in one call where the declaration allows."""

import pytest
import torch

import opweld
from support.transformed import MAPPED, SAMPLES, mapped_call, references_run


def _call(name, backend):
    function, *arrays = mapped_call(name)
    return function, *map(backend.arrays, arrays)


def _looped(function, own, shared):
    samples = [function({k: v[..., i] for k, v in own.items()}, shared) for i in range(SAMPLES)]
    return torch.utils._pytree.tree_map(lambda *leaves: torch.stack(leaves), *samples)


@pytest.mark.parametrize("name", MAPPED)
def test_values_and_the_number_of_calls(torch_backend, name):
    function, own, shared = _call(name, torch_backend)
    with references_run() as calls:
        got = torch.vmap(function, (-1, None))(own, shared)
    assert len(calls) == (0 if torch_backend.on_gpu else 1 if MAPPED[name][-1] else SAMPLES)
    torch.testing.assert_close(got, _looped(function, own, shared))


@pytest.mark.parametrize("name", MAPPED)
@pytest.mark.parametrize("argnums", [0, (0, 1)])
def test_the_gradient_for_each_sample(torch_backend, name, argnums):
    function, own, shared = _call(name, torch_backend)
    grad = torch.func.grad(lambda *args: sum(y.sin().sum() for y in function(*args)), argnums)
    torch.testing.assert_close(
        torch.vmap(grad, (-1, None))(own, shared), _looped(grad, own, shared)
    )


def test_a_jacobian_takes_one_call_of_the_gradient_op():
    x = torch.randn(2, 4)
    with references_run() as calls:
        got = torch.func.jacrev(opweld.fused_rms_norm)(x)
    assert calls == [("fused_rms_norm", (2, 4)), ("fused_rms_norm_grad", (8, 2, 4))]
    want = torch.func.jacrev(lambda x: torch.nn.functional.rms_norm(x, (4,), eps=1e-6))(x)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("weights", [None, 0], ids=["shared", "mapped"])
def test_a_formulas_weights_have_each_samples_gradient_from_one_call(device, weights):
    x, weight = torch.randn(3, 2, 4, device=device), torch.randn(3, 4, device=device)
    weight = weight[0] if weights is None else weight

    def gradients(norm):
        grad = torch.func.grad(lambda x, weight: norm(x, weight).sin().sum(), (0, 1))
        return torch.vmap(grad, (0, weights))(x, weight)

    with references_run() as calls:
        got = gradients(opweld.fused_rms_norm)
    assert [shape for _, shape in calls] == [(3, 2, 4)] * 2 * (device == "cpu")
    want = gradients(lambda x, weight: weight * (x.square().mean(-1, True) + 1e-6).rsqrt() * x)
    torch.testing.assert_close(got, want)


def test_it_compiles_and_takes_no_samples():
    mapped, x = torch.vmap(opweld.fused_rms_norm), torch.randn(3, 2, 4)
    compiled = torch.compile(mapped, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), opweld.fused_rms_norm(x))
    assert mapped(x[:0]).shape == (0, 2, 4)


def test_explain_says_when_it_is_a_loop():
    x = torch.ones(2, 4)
    assert "`vmap` would be a loop: a mask" in opweld.explain(opweld.fused_dropout_add, x, x)
    assert "no independent axes" in opweld.explain(opweld.reduce_losses, x[0], x[0].long())
    assert "vmap" not in opweld.explain(opweld.fused_swiglu, x, x)
