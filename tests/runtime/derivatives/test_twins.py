"""A hand-written op's `twin`, and the tangents of formulas."""

from importlib import import_module

import jax
import pytest
import torch
import yaml
from torch import func
from torch.autograd import gradcheck, gradgradcheck

import opweld
from opweld import on_demand
from opweld.testing import Fault
from support import formulas, jax_backend, state
from support.backends import needs_nvrtc
from support.declarations import edit, only
from support.libraries import change

EXPONENTIAL = """
- op: {name}
  dtypes: {{T: [float32, float64]}}
  args: {{x: "T[*B, H]", rate: float = 2}}
  output: {{y: "T[*B, H]"}}
  {body}
"""
BY_HAND = """reference: bodies.value
  backward: {name}_grad
  {twin}
- backward_op: {name}_grad
  forward: {name}
  saves: [y]
  grads: [x]
  reference: bodies.gradient"""
BODIES = """
import numpy as np
from .generated import api

def value(x, rate):
    return np.exp(rate * x)

def gradient(y, y_grad, rate):
    return rate * y * y_grad

def composed(x, rate):
    return api.formula(x, rate)

def wrong(x, rate):
    return api.formula(x, rate + 1)
"""


def by_hand(name, twin):
    return EXPONENTIAL.format(name=name, body=BY_HAND.format(name=name, twin=twin))


def formula(name, text):
    return EXPONENTIAL.format(name=name, body=f"compute: {text}\n  backward: auto")


ENTRIES = "".join(
    [
        formula("formula", "y = exp(rate * x)"),
        formula("root", "y = rate * sqrt(relu(x)) + where(x > 0, log(x), 0)"),
        EXPONENTIAL.format(name="composite", body="composite: bodies.composed"),
        by_hand("alone", ""),
        by_hand("with_formula", "twin: formula"),
        by_hand("with_composite", "twin: composite"),
        by_hand("with_function", "twin: bodies.composed"),
        by_hand("with_wrong", "twin: bodies.wrong"),
    ]
)


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins") / "twinned"
    return formulas.build(folder, yaml.safe_load(ENTRIES), {"bodies.py": BODIES})


@pytest.mark.parametrize("name", ["with_formula", "with_composite", "with_function"])
def test_a_twin_gives_every_derivative(ops, name):
    op, x = getattr(ops, name), torch.linspace(-1, 1, 3, dtype=torch.float64).requires_grad_()
    assert gradcheck(op, x, check_forward_ad=True)
    assert gradgradcheck(op, x, check_fwd_over_rev=True)
    with jax_backend.running_on("cpu"):
        assert jax.hessian(lambda x: op(x).sum())(jax.numpy.zeros(1)).item() == 4
    assert opweld.testing.check_op(ops, name, calls=3, kernels=False).gradients == ("x",)


def test_with_no_twin_they_raise_and_are_not_zero(ops):
    x = torch.ones(2, requires_grad=True)

    def loss(x):
        return ops.alone(x).sum()

    with pytest.raises(NotImplementedError, match="alone: forward-mode derivatives need"):
        func.jacfwd(loss)(x)
    with pytest.raises(NotImplementedError, match="second derivatives need"):
        func.jacrev(func.grad(loss))(x)
    (gradient,) = torch.autograd.grad(loss(x), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="alone: second derivatives need"):
        gradient.sum().backward()
    with jax_backend.running_on("cpu"):
        for derivative in (jax.jacfwd(loss), jax.hessian(loss)):
            with pytest.raises(NotImplementedError, match=r"alone: .* need a formula, or a `twin`"):
                derivative(jax.numpy.ones(2))


def test_opweld_test_finds_a_wrong_twin(ops):
    with pytest.raises(Fault, match=r"`y` of `bodies\.wrong` differs"):
        opweld.testing.check_op(ops, "with_wrong", calls=3, kernels=False)


def test_a_branch_that_is_not_chosen_has_no_tangent(ops):
    x = torch.tensor([-1.0, 0.0, 4.0])
    slope = func.jvp(ops.root, (x,), (torch.ones(3),))[1]
    assert slope.tolist() == [0, 0, 0.75]
    assert func.hessian(lambda x: ops.root(x).sum())(x).diag().tolist() == [0, 0, -0.125]


@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (lambda path: change(path, "exp", "sin"), ImportError, "has changed since it was imported"),
        (lambda path: path.unlink(), NotImplementedError, "was installed without"),
    ],
)
def test_tangents_come_only_from_the_formula_that_runs(tmp_path, spoil, kind, words):
    folder = tmp_path / f"edited_{kind.__name__.lower()}"
    ops = formulas.build(folder, yaml.safe_load(formula("grow", "y = exp(rate * x)")))
    spoil(folder / "ops.yaml")
    with pytest.raises(kind, match=words):
        func.jacfwd(ops.grow)(torch.ones(1))


@needs_nvrtc
@pytest.mark.parametrize("name", ["fused_rms_norm", "fused_glu"])
def test_the_kernels_of_the_tangents(name):
    """They and their gradient are held to their own reference, which the tests above check."""
    made = on_demand.tangents_of(vars(getattr(opweld, name))["op"], frozenset(["x"]))
    function = getattr(import_module(f"{made.package}.api"), made.name)
    x, direction = state.normal((3, 40), (3, 40))
    result = opweld.testing.check_call(function, x=x, x_tangent=direction)
    assert result.gradients == ("x", "x_tangent")
    assert result.kernels in ("emulated", "run")


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("twin: formula", "twin: formul", "unknown-name", "an op of this library"),
        ("twin: formula", "twin: alone", "wrong-type", "neither a composite nor a formula"),
        (
            "  compute: y = exp(rate * x)",
            "  compute: y = exp(rate * x)\n  twin: root",
            "wrong-form",
            "cannot go with",
        ),
    ],
)
def test_a_fault_in_the_declaration(old, new, code, words):
    fault = only(edit(f"format: 1\nlibrary: mine\nops:{ENTRIES}", old, new))
    assert (fault.code, words in fault.message) == (code, True)
