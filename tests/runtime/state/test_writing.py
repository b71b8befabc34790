"""Writes in place: what they go through, what refuses them, and who sees them."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

import opweld
from support import backends
from support.state import assert_close, get, normal, put

X, W = normal((4, 6), (6,))


@pytest.fixture(params=backends.parameters([*backends.NAMES, "emulated"], quick=True))
def mutable(request):
    return backends.get(request.param)


@pytest.mark.parametrize(
    "part", [np.s_[:], np.s_[::2], np.s_[:, 1:7], np.s_[:, ::2], np.s_[1]], ids=str
)
def test_a_view_is_written_through_and_the_rest_is_kept(mutable, stateful, part):
    (whole,) = normal((4, 12))
    (w,) = normal(whole[part].shape[-1:])
    given = mutable.array(whole)
    view = given[part]
    assert stateful.gate_(view, mutable.array(w)) is view
    whole[part] *= whole[part] * w
    assert_close(mutable.host(given), whole)


def test_a_formula_reads_the_values_from_before_the_write(anywhere, stateful):
    (x,) = normal((2, 4100))
    got = stateful.swap_halves_(anywhere.array(x))
    assert_close(anywhere.host(got), np.roll(x, 2050, -1), 0)


def test_memory_that_overlaps_is_refused(mutable, stateful):
    x, w = put(mutable, [X, W])
    with pytest.raises(ValueError, match="cannot write `x` in place: it shares memory with `w`"):
        stateful.gate_(x, x[2])
    with pytest.raises(ValueError, match=r"cannot write `x` in place: it.* (overlap|read-only)"):
        stateful.gate_(mutable.broadcast(x[0], (4, 6)), w)
    with pytest.raises(ValueError, match=r"`xs\[\d\]` in place: it shares memory with `xs\[\d\]`"):
        stateful.add_to_each([w, x[0], w], mutable.array(np.ones((), np.float32)))
    assert_close(get(mutable, [x, w]), [X, W], 0)


def test_a_call_that_has_passed_is_checked_again_at_other_addresses(mutable, stateful):
    x = mutable.array(X)
    stateful.gate_(x[:2], x[3])
    with pytest.raises(ValueError, match="shares memory"):
        stateful.gate_(x[:2], x[1])


def test_arrays_that_interleave_do_not_overlap(mutable, stateful):
    x = mutable.array(X)
    stateful.gate_(x[0, ::2], x[0, 1::2])
    assert_close(mutable.host(x)[0, ::2], X[0, ::2] ** 2 * X[0, 1::2])


def test_one_read_only_array_keeps_the_others_from_being_written(stateful):
    xs = normal((3,), (3,))
    xs[1].flags.writeable = False
    with pytest.raises(ValueError, match=r"cannot write `xs\[1\]` in place: it is read-only"):
        stateful.add_to_each(xs, np.ones((), np.float32))
    assert_close(xs, normal((3,), (3,)), 0)


def test_a_composite_writes_through_its_ops(anywhere, stateful):
    xs, w = put(anywhere, [[X, X[0]], W])
    got = stateful.gate_twice_(xs, w)
    assert_close(get(anywhere, got), [X**4 * W**3, X[0] ** 4 * W**3])
    assert (got[0] is xs[0]) != isinstance(w, jax.Array)


@pytest.mark.parametrize(
    ("name", "words"),
    [("gate_undeclared", "does not list under `inplace`"), ("gate_stale_", "use what that op")],
)
def test_a_body_that_the_frameworks_would_disagree_on_is_refused(stateful, name, words):
    x = X.copy()
    with pytest.raises(ValueError, match=words):
        getattr(stateful, name)(x, W)
    assert_close(x, X, 0)


def test_a_pullback_has_the_values_from_before_the_write(kernels, stateful):
    backend = backends.get("cupy") if isinstance(kernels, backends.Torch) else kernels
    x, w, dy = put(backend, [X, W, np.ones_like(X)])
    y, pullback = opweld.vjp(stateful.gate_, x, w)
    assert y is x
    assert_close(get(backend, pullback(dy)), {"x": 2 * X * W, "w": (X * X).sum(0)})


def test_jax_differentiates_and_maps_it(stateful):
    x, w = jax.device_put((X, W))
    got = jax.jit(jax.grad(lambda x, w: stateful.gate_twice_([x], w)[0].sum(), (0, 1)))(x, w)
    assert_close(jax.device_get(got), (4 * X**3 * W**3, 3 * (X**4).sum(0) * W**2))
    assert_close(jax.device_get(jax.vmap(stateful.gate_, (0, None))(x, w)), X * X * W)
    assert_close(jax.device_get(x), X, 0)


class TestTorch:
    @pytest.fixture
    def given(self, torch_backend):
        return put(torch_backend, [X, W])

    def test_autograd_follows_a_write_to_a_view(self, stateful, given):
        def gradients(gate):
            x, w = (tensor.clone().requires_grad_() for tensor in given)
            h = x * 2
            gate(h[1:], w)
            return torch.autograd.grad(h.sin().sum(), (x, w))

        want = gradients(lambda h, w: h.copy_(h.clone().square() * w))
        torch.testing.assert_close(gradients(stateful.gate_), want)

    def test_what_autograd_forbids(self, stateful, given):
        x, w = given[0].clone().requires_grad_(), given[1]
        for target, words in [(x, "a leaf"), (x[0], "a view of"), ((x * 1).unbind()[0], "a view")]:
            with pytest.raises(RuntimeError, match=f"cannot write `x` in place: .*{words}"):
                stateful.gate_(target, w)
        with torch.inference_mode():
            frozen = x.clone()
        with pytest.raises((RuntimeError, ValueError), match="inference"):
            stateful.gate_(frozen, w)
        assert torch.equal(x, given[0]) and torch.equal(frozen, x)
        with torch.no_grad():
            assert stateful.gate_(x, w) is x

    @pytest.mark.usefixtures("fresh_compiler")
    @pytest.mark.parametrize(
        "transform",
        [
            torch.vmap,
            torch.func.functionalize,
            partial(torch.compile, backend="aot_eager"),
            partial(torch.compile, backend="aot_eager", dynamic=True),
        ],
        ids=["vmap", "functionalize", "compile", "dynamic"],
    )
    def test_overlap_is_refused_under_a_transform(self, stateful, given, transform):
        x = given[0].clone()
        with pytest.raises((ValueError, RuntimeError), match="shares memory with"):
            transform(stateful.average_)(x[:3], x[1:])
        assert torch.equal(x, given[0])
        transform(stateful.average_)(x[:2], x[2:])
        torch.testing.assert_close(x[2:], (given[0][:2] + given[0][2:]) / 2)

    def test_no_call_outside_autograd_writes_to_what_it_tracks(self, stateful, given):
        h = given[0].requires_grad_() * 1
        for call in (stateful.raw.gate_, partial(opweld.vjp, stateful.gate_)):
            with pytest.raises(RuntimeError, match="autograd does not see this call"):
                call(h, given[1])
        assert torch.equal(h, given[0])

    def test_a_running_average_stays_out_of_the_graph(self, stateful, given):
        x, average = given[1].requires_grad_(), torch.ones_like(given[1])
        for _ in range(2):
            stateful.average_(x, average)[0].sum().backward()
        assert not average.requires_grad
        torch.testing.assert_close(x.grad, 1.5 + x / 2)

    def test_a_saved_tensor_is_seen_to_change(self, stateful, given):
        x, w = given
        for _ in range(2):
            loss = (x * w.clone().requires_grad_()).sum()
            stateful.gate_(x, w)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    @pytest.mark.usefixtures("fresh_compiler")
    @pytest.mark.parametrize("how", ["compile", "export", "functionalize"])
    def test_a_graph_has_the_write(self, stateful, given, how):
        class Step(torch.nn.Module):
            def forward(self, x, w, v, lr):
                before = x + 1
                stateful.momentum_step([x[0], x[2:]], [w, before[2:]], [v[0], v[2:]], lr)
                return before, stateful.gate_twice_([x], w)[0] + v

        def arguments():
            return given[0].clone(), given[1], given[0].cos(), given[1][0].clone()

        step = {
            "compile": lambda: torch.compile(Step(), backend="aot_eager", fullgraph=True),
            "export": lambda: (
                torch.export.export(Step(), arguments()).run_decompositions().module()
            ),
            "functionalize": lambda: torch.func.functionalize(Step()),
        }[how]()
        got, want = arguments(), arguments()
        torch.testing.assert_close((step(*got), got), (Step()(*want), want))

    @pytest.mark.usefixtures("fresh_compiler")
    def test_a_compiled_graph_has_the_gradients(self, stateful, given):
        def loss(x, w):
            (h,) = stateful.normalize_each([stateful.gate_(x * 2, w)], [w], w[0])
            return h.sin().sum()

        leaves = [tensor.requires_grad_() for tensor in given]
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(step(*leaves), leaves) for step in (compiled, loss))
        )

    @pytest.mark.usefixtures("fresh_compiler")
    def test_the_registered_op_declares_its_writes(self, stateful, given):
        opweld.register_with_torch(stateful)
        x, w = given
        arguments = [x], [x.cos()], [x.sin()], w[0]
        checks = ("test_schema", "test_faketensor")
        torch.library.opcheck(torch.ops.stateful.momentum_step, arguments, test_utils=checks)

    def test_vmap_writes_each_sample(self, stateful, given):
        x, w = given
        want = x * x * w
        torch.testing.assert_close(torch.vmap(stateful.gate_, (0, None))(x, w), want)
        torch.testing.assert_close(x, want)
        with pytest.raises(RuntimeError, match="`vmap` maps its new values, but not it"):
            torch.vmap(stateful.gate_, (None, 0))(w, x)
