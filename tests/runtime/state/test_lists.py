"""Ops over lists of tensors, from every framework."""

import jax
import numpy as np
import pytest
import torch

import opweld
from support import backends
from support.recording import recording
from support.state import assert_close, get, normal, put

SHAPES = (3, 8), (), (0, 2), (1031,), (2, 3, 5), (24,)
LR = np.array(0.25, np.float32)


def step_arguments(shapes=SHAPES):
    return [*(normal(*shapes, seed=i) for i in range(3)), LR]


def test_a_formula_applies_at_each_position(anywhere, stateful):
    params, grads, velocities, _ = arguments = step_arguments()
    moved = [np.asarray(0.9 * v + g) for v, g in zip(velocities, grads, strict=True)]
    want = [np.asarray(p - LR * v) for p, v in zip(params, moved, strict=True)], moved
    given = put(anywhere, arguments)
    got = stateful.momentum_step(*given)
    assert_close(get(anywhere, got), want)
    if isinstance(given[3], jax.Array):
        assert_close(get(anywhere, given), arguments, 0)
    else:
        assert [*map(id, got[0] + got[1])] == [*map(id, given[0] + given[2])]


def test_positions_may_differ_in_dtype(kernels, stateful):
    def ones():
        return [kernels.array(np.ones(9, dtype)) for dtype in ("float16", "float32", "float16")]

    params, _ = stateful.momentum_step(ones(), ones(), ones(), kernels.array(LR))
    assert [x.dtype for x in get(kernels, params)] == ["float16", "float32", "float16"]
    assert_close(get(kernels, params), [np.full(9, 0.525)] * 3, 1e-3)


def test_lists_may_be_empty(framework, stateful):
    assert stateful.momentum_step([], (), [], framework.array(LR)) == ([], [])


@pytest.mark.parametrize("length", [1, 40, 700])
def test_a_long_list_takes_a_few_launches(stateful, length):
    params, grads, velocities = ([torch.zeros(8 * i + 8) for i in range(length)] for _ in range(3))
    with recording() as card:
        stateful.momentum_step(params, grads, velocities, torch.tensor(0.5))
    assert len(card.launches) == 1 + length // 400
    assert len(card.units) == 1


def test_a_kernel_written_by_hand_takes_a_list(anywhere, stateful):
    xs = normal((70,), (0,), (3,))
    got = stateful.add_to_each(*put(anywhere, [xs, LR]))
    assert_close(get(anywhere, got), [x + LR for x in xs], 0)


def normalize_each(xs, shifts, gain):
    ys = [gain * x * (x.square().mean(-1, keepdim=True) + 1).rsqrt() for x in xs]
    return [y + shift for y, shift in zip(ys, shifts, strict=True)] if shifts else ys


def torch_gradients(function, arguments, cotangents):
    leaves = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), arguments)
    outputs = function(**leaves)
    sum((y * torch.tensor(dy)).sum() for y, dy in zip(outputs, cotangents, strict=True)).backward()
    return jax.tree.map(lambda x: x.grad.numpy(), leaves)


@pytest.mark.parametrize("shifts", [normal((8,), (5,)), None], ids=["shifted", "absent"])
def test_lists_have_gradients(anywhere, stateful, shifts):
    arguments = {"xs": normal((3, 8), (5,)), "shifts": shifts, "gain": LR}
    cotangents = normal((3, 8), (5,), seed=1)
    want = torch_gradients(normalize_each, arguments, cotangents)
    given, dys = put(anywhere, (arguments, cotangents))
    if isinstance(dys[0], jax.Array):
        (got,) = jax.vjp(lambda given: stateful.normalize_each(**given), given)[1](dys)
    elif isinstance(dys[0], torch.Tensor):
        leaves, tree = jax.tree.flatten(jax.tree.map(torch.Tensor.requires_grad_, given))
        got = tree.unflatten(torch.autograd.grad(stateful.normalize_each(**given), leaves, dys))
    else:
        got = {"shifts": None} | opweld.vjp(stateful.normalize_each, **given)[1](dys)
    assert_close(get(anywhere, got), want)


def test_the_gradients_of_empty_lists(stateful):
    _, pullback = opweld.vjp(stateful.normalize_each, [], None, LR)
    assert pullback([]) == {"xs": [], "gain": 0}


def test_an_output_that_is_not_used_adds_no_gradient(stateful):
    xs, gain = [torch.ones(2, requires_grad=True) for _ in "ab"], torch.tensor(1.0).requires_grad_()
    stateful.normalize_each(xs, None, gain)[1].sum().backward()
    assert not xs[0].grad.any()
    assert gain.grad.item() == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda grads: grads[:-1], ValueError, "`grads` must have 6 tensors"),
        (lambda grads: [*grads[:3], grads[5], *grads[4:]], ValueError, r"`grads\[3\]` must have"),
        (lambda grads: [*grads[:5], grads[5].astype(float)], TypeError, r"`grads\[5\]`"),
        (lambda grads: [*grads[:5], None], TypeError, r"`grads\[5\]`"),
        (lambda grads: [*grads[:5], torch.zeros(24)], TypeError, r"`grads\[5\]`"),
        (lambda grads: grads[0], TypeError, "`grads` must be a list"),
    ],
)
def test_an_error_names_the_position_and_nothing_is_written(stateful, change, kind, words):
    params, grads, velocities, _ = step_arguments()
    with pytest.raises(kind, match=words):
        stateful.momentum_step(params, change(grads), velocities, LR)
    assert_close([params, velocities], step_arguments()[:3:2], 0)


def test_infer_meta_and_explain_take_lists(stateful):
    metas = [opweld.Meta(shape, "float32") for shape in SHAPES]
    found = stateful.infer_meta.momentum_step(metas, metas, metas, metas[1])
    assert found.params_out == found.velocities_out == metas
    with recording():
        words = opweld.explain(
            stateful.momentum_step, *put(backends.get("torch-cpu"), step_arguments())
        )
    assert "in place" in words


@pytest.mark.parametrize("name", ["momentum_step", "normalize_each", "add_to_each", "gate_twice_"])
@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_opweld_test_passes_them(stateful, name, kernels):
    assert opweld.testing.check_op(stateful, name, calls=6, kernels=kernels).calls >= 6
