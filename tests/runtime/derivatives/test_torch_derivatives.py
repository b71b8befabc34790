"""Forward mode and higher derivatives under PyTorch, held to finite differences in float64."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import opweld
from support import decoding, state
from support.backends import as_tuple
from support.cases import STATE
from support.torch_calls import NAMES, every_op, make

TRANSFORMED = [
    "fused_rms_norm",
    "skip_layernorm",
    "scaled_dot_product_attention",
    "fused_feedforward",
    "linear_cross_entropy",
]


def function_of(name, device, batch=2, length=3):
    """A function of the call's floats, with one mask in every call, and those floats."""
    call = make(name, device, batch, length, "float64")
    leaves = {key: tensor for key, tensor in call.tensors.items() if tensor.requires_grad}
    options = {"generator": STATE} if vars(call.op)["op"].random else {}

    def function(*values):
        given = call.tensors | dict(zip(leaves, values, strict=True))
        outputs = as_tuple(call.op(**given, **call.options | options))
        return tuple(output for output in outputs if output is not None)

    return function, tuple(leaves.values())


@every_op
def test_forward_mode_and_second_derivatives(device, name):
    torch.manual_seed(0)
    function, leaves = function_of(name, device)
    options = {"fast_mode": True, "check_undefined_grad": False, "nondet_tol": 1e-12}
    assert gradcheck(function, leaves, check_forward_ad=True, check_backward_ad=False, **options)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)


@every_op
def test_a_gradient_that_keeps_its_graph_has_the_same_values(device, name):
    function, leaves = function_of(name, device)
    loss = sum(output.sin().sum() for output in function(*leaves))
    plain, kept = (
        torch.autograd.grad(loss, leaves, retain_graph=True, create_graph=keeps, allow_unused=True)
        for keeps in (False, True)
    )
    torch.testing.assert_close(kept, plain, rtol=1e-12, atol=1e-12)


def along_a_line(name, device):
    """A function of one number, which moves every input."""
    torch.manual_seed(0)
    function, leaves = function_of(name, device)
    lines = [(leaf.detach(), torch.randn_like(leaf) / 4) for leaf in leaves]
    return lambda t: sum(y.sin().sum() for y in function(*(x + t * step for x, step in lines)))


def forwards(f):
    return lambda t: func.jvp(f, (t,), (torch.ones_like(t),))[1]


def eagerly(f):
    def derivative(t):
        t = t if t.requires_grad else t.clone().requires_grad_()
        return torch.autograd.grad(f(t), t, create_graph=True)[0]

    return derivative


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in TRANSFORMED else pytest.mark.slow) for n in NAMES]
)
def test_third_derivatives_in_each_order_of_modes(device, name):
    f, t = along_a_line(name, device), torch.zeros((), dtype=torch.float64, device=device)
    second = eagerly(eagerly(f))
    want = (second(t + 1e-5) - second(t - 1e-5)).item() / 2e-5
    for outer, middle, inner in [
        (eagerly, eagerly, eagerly),
        (forwards, forwards, forwards),
        (forwards, forwards, func.grad),
        (func.grad, forwards, func.grad),
        (eagerly, func.grad, func.grad),
    ]:
        assert outer(middle(inner(f)))(t).item() == pytest.approx(want, 1e-5, 1e-7)


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_hessian_under_vmap(device, name):
    function, (x, *others) = function_of(name, device, 1, 2)

    def loss(x):
        return function(x, *(other.detach() for other in others))[0].sin().sum()

    want = torch.autograd.functional.hessian(loss, x)
    torch.testing.assert_close(func.hessian(loss)(x.detach()), want)
    mapped = torch.vmap(func.jacrev(func.jacrev(loss)))(torch.stack([x.cos(), x]).detach())
    torch.testing.assert_close(mapped[1], want)


@pytest.mark.parametrize("name", ["fused_scale_mask_softmax", "fused_feedforward"])
def test_a_penalty_through_a_checkpoint_and_twice_over(device, name):
    function, leaves = function_of(name, device)

    def penalty(run):
        (slope,) = torch.autograd.grad(run(*leaves)[0].sin().sum(), leaves[0], create_graph=True)
        return slope.square().sum()

    total = penalty(lambda *leaves: checkpoint(function, *leaves, use_reentrant=False))
    want = torch.autograd.grad(penalty(function), leaves[0])
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, leaves[0], retain_graph=True), want)


@pytest.mark.parametrize("name", ["fused_swiglu", "skip_layernorm", "fused_feedforward"])
def test_a_cotangent_may_carry_a_tangent(device, name):
    function, leaves = function_of(name, device)
    y = function(*leaves)[0]
    want = torch.autograd.grad(y, leaves[0], y.detach().cos(), retain_graph=True)[0]
    with forward_ad.dual_level():
        (got,) = torch.autograd.grad(
            y, leaves[0], forward_ad.make_dual(y.detach(), y.detach().cos())
        )
        torch.testing.assert_close(forward_ad.unpack_dual(got).tangent, want)


def test_dropout_from_the_default_generator_has_one_mask_for_values_and_tangents(device):
    x = torch.ones(4, 64, device=device)
    for drop in (opweld.fused_dropout_add, opweld.fused_residual_dropout_bias):
        y, tangent = func.jvp(lambda x, drop=drop: drop(x, 0 * x), (x,), (x,))
        assert torch.equal(y, tangent) and 0.3 < (y == 0).float().mean() < 0.7


def test_a_cotangent_may_be_a_zero_with_no_memory(device):
    x = torch.ones(2, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(opweld.fused_swiglu(x, x).sgn().sum(), x)
    assert gradient.tolist() == [0, 0]


def test_lists_and_writes_in_place(device, stateful):
    def function(a, b, shift):
        written = stateful.gate_twice_([a * 1], shift)[0]
        return *stateful.normalize_each([written, b], [shift, shift], gain), written

    leaves = [
        torch.tensor(x, device=device, requires_grad=True)
        for x in state.normal((2, 3), 3, 3, dtype="float64")
    ]
    gain = torch.tensor(0.5, device=device)
    assert gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


def test_attention_keeps_no_matrix_of_scores(monkeypatch):
    monkeypatch.setattr("opweld.kernels.ops.attention_twins._SCORES_AT_ONCE", 1)
    q, k, v = (torch.randn(1, 200, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))

    def third(attend, log):
        def keep(tensor):
            log.append(tensor.untyped_storage().nbytes())
            return tensor

        value = attend(q, k, v, is_causal=True).sin().sum()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            (slope,) = torch.autograd.grad(value, q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (q, k, v))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = third(torch.nn.functional.scaled_dot_product_attention, theirs := [])
    with torch.profiler.profile(profile_memory=True) as profile:
        got = third(opweld.scaled_dot_product_attention, [])
    torch.testing.assert_close(got, want)
    assert (
        max(event.cpu_memory_usage for event in profile.events() if not event.cpu_children)
        < max(theirs) / 10
    )


def test_what_is_hidden_from_attention_reaches_no_derivative(device):
    q, k, v = torch.randn(3, 6, 1, 4, dtype=torch.float64, device=device)
    offsets = torch.tensor([0, 3, 6], dtype=torch.int32, device=device)

    def hessian(q, k, v):
        def loss(x):
            return (
                opweld.varlen_attention(q + x, k + x, v + x, offsets, offsets, 0, 0)[:3].sin().sum()
            )

        return func.jvp(func.grad(loss), (0 * q.nan_to_num(),), (torch.ones_like(q),))[1][:3]

    want = hessian(q, k, v)
    q[3:] = k[3:] = v[3:] = torch.nan
    torch.testing.assert_close(hessian(q, k, v), want)


def test_an_op_with_no_gradient_refuses_a_tangent():
    layers = {name: [*map(torch.tensor, arrays)] for name, arrays in decoding.layers().items()}
    x = torch.ones(1, 2, 16)
    with pytest.raises(NotImplementedError, match="forward-mode derivatives need"):
        func.jvp(lambda x: opweld.fused_multi_transformer(x, **layers), (x,), (x,))
