"""Inputs that have broken other attention kernels."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import opweld
from opweld.kernels.attention import dropout
from support import attention, backends
from support.attention import OP, arguments
from support.attention_targets import parameters, target_of
from support.cases import STATE

on_cuda = pytest.mark.parametrize(
    "where", parameters(["torch-cuda:hopper", "torch-cuda:flash", "torch-cuda:math"])
)


def as_mask(kind, visible):
    return visible if kind == "bool" else np.where(visible, 0, -np.inf).astype(kind)


def flat_scores(heads, L, S, **more):
    given = arguments(heads, L, S, **more)
    given["query"][:], given["key"][:] = 0, 0
    return given


@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_a_row_that_sees_nothing(target, kind):
    given = arguments((1, 1), 40, 8)
    visible = np.broadcast_to(np.arange(40)[:, None] < 36, (40, 8))
    given["attn_mask"] = as_mask(kind, visible)
    dy = attention.output_grad(given)
    results = target.check(given, dy)
    assert not results["out"][..., 36:, :].any()
    assert not results["query"][..., 36:, :].any()
    dy[..., 36:, :] = 1000
    again = target.run(given, dy)
    assert all(np.array_equal(again[name], results[name]) for name in ("key", "value"))


@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_the_first_tiles_are_hidden_from_some_rows(target, kind):
    visible = (np.arange(512) >= 384) | (np.arange(40)[:, None] == 39)
    target.check(arguments((1,), 40, 512, attn_mask=as_mask(kind, visible)))


@pytest.mark.parametrize("lowest", [np.finfo("float32").min, -1e9, 1e9])
def test_a_huge_finite_mask_on_a_whole_row(target, lowest):
    given = flat_scores((1,), 40, 192, attn_mask=np.zeros((40, 192), "float32"))
    given["attn_mask"][1] = lowest
    dy = np.zeros_like(given["query"])
    dy[:, 1] = 3
    results = target.run(given, dy)
    mean = given["value"].astype(float).mean(-2)
    np.testing.assert_allclose(results["out"][:, 1], mean, rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(results["value"], 1 / 64)


@pytest.mark.parametrize("where", parameters(["numpy:auto", "emulated:math", "cupy:math"]))
def test_the_gradient_keeps_the_maximum_and_the_sum_apart(where):
    given = flat_scores((1,), 1, 64, dtype="float32", attn_mask=np.full(64, -1e9, "float32"))
    results = target_of(where).run(given, np.ones((1, 1, 16), "float32"))
    np.testing.assert_array_equal(results["value"], 1 / 64)


def test_scores_far_beyond_the_range_of_the_dtype(target):
    given = arguments((1,), 40, 200)
    given["query"] *= 1e4
    given["key"] *= 1e4
    scores = given["query"].astype(float) @ given["key"].astype(float).mT
    results = target.run(given, np.ones_like(given["query"]))
    chosen = scores[0].argmax(-1)
    np.testing.assert_array_equal(results["out"][0], given["value"][0, chosen])
    np.testing.assert_array_equal(results["value"][0, :, 0], np.bincount(chosen, minlength=200))


def test_scores_that_keep_rising(target):
    given = arguments((1,), 40, 700)
    given["query"][..., 0], given["key"][..., 0] = 4, np.linspace(-20, 20, 700)
    target.check(given)


def test_padding_may_hold_anything(target):
    visible = np.arange(200) < np.array([150, 37])[:, None, None]
    given = arguments((2,), 40, 200, attn_mask=visible)
    clean = target.check(given)
    given["key"][~visible[:, 0]], given["value"][~visible[:, 0]] = np.nan, np.inf
    dirty = target.run(given)
    for name in ("out", "key", "value"):
        np.testing.assert_array_equal(dirty[name], clean[name])
    np.testing.assert_allclose(dirty["query"], clean["query"], rtol=2e-3)  # Summed in any order.


@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_a_nan_score_spreads_only_where_it_is_visible(target, kind):
    visible = np.ones((40, 56), bool)
    visible[:20, 3] = False
    given = arguments((1,), attn_mask=as_mask(kind, visible))
    clean = target.run(given)["out"]
    given["key"][:, 3] = np.nan
    out = target.run(given)["out"]
    np.testing.assert_array_equal(out[:, :20], clean[:, :20])
    assert np.isnan(out[:, 20:]).all()


@pytest.mark.parametrize(("align", "want"), [("top_left", [0, 0.5]), ("bottom_right", [1.5, 2])])
def test_causal_with_unequal_lengths(target, align, want):
    given = flat_scores((1,), 2, 5, is_causal=True, causal_align=align, backend=target.name)
    given["value"][:] = np.arange(5)[:, None]
    assert target.backend.call(OP, **given)[0, :, 0].tolist() == want


def test_everything_dropped(target):
    assert not any(array.any() for array in target.run(arguments(dropout_p=1.0)).values())


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_mask_is_the_reference_mask_forward_and_backward(target, rate):
    given = flat_scores((2,), 48, 40, dropout_p=rate)
    keep = dropout.keep_mask(STATE, rate, range(2), range(48), 48, 40)
    for first in range(0, 48, 16):
        given["value"][:] = np.eye(40, 16, -first)
        results = target.run(given, np.tile(np.eye(48, 16, -first, "float16"), (2, 1, 1)))
        np.testing.assert_array_equal(
            results["out"][..., : 40 - first] != 0, keep[..., first:][..., :16]
        )
        np.testing.assert_array_equal(results["value"].mT != 0, keep[:, first : first + 16])


@pytest.mark.parametrize("rate", [1e-9, 0.01, 0.1, 0.484, 0.4845, 0.5, 0.51, 0.9, 1.0])
def test_the_bound_keeps_its_share_of_all_bit_patterns(rate):
    bound, drops = dropout.threshold(rate)
    kept = (np.arange(2**16, dtype=np.uint16).view(np.float16) < bound) != drops
    assert abs(kept.sum() - (1 - rate) * 2**16) <= 1.5


def test_the_mask_is_uncorrelated():
    keep = dropout.keep_mask(STATE, 0.5, range(4), range(256), 256, 256)
    assert abs(keep.mean() - 0.5) < 0.005
    for axis, lag in [(0, 1), *((axis, lag) for axis in (1, 2) for lag in (1, 2, 4, 8, 16))]:
        assert abs((keep == np.roll(keep, lag, axis)).mean() - 0.5) < 0.005


@pytest.mark.parametrize("rate", [-0.1, 1.1, np.nan])
def test_a_rate_that_is_no_probability(rate):
    with pytest.raises(ValueError, match="0 <= dropout_p <= 1"):
        OP(**arguments(dropout_p=rate))


@pytest.mark.parametrize("empty", [{"heads": (0, 2)}, {"L": 0}, {"S": 0}], ids=str)
def test_empty_inputs(target, empty):
    assert not any(array.any() for array in target.check(arguments(**empty)).values())


def test_views_of_a_packed_projection(target):
    given, backend = arguments((2, 3), 40, 40), target.backend
    names = ["query", "key", "value"]
    packed = backend.array(np.stack([given[name] for name in names]).transpose(1, 3, 0, 2, 4))
    views = {name: backend.permute(packed[:, :, i], (0, 2, 1, 3)) for i, name in enumerate(names)}
    got, want = target.run(given, arrange=lambda arrays: arrays | views), target.run(given)
    assert all(np.array_equal(got[name], want[name]) for name in want)
    assert "copied" not in opweld.explain(OP, **views, backend=target.name)
    out = backend.permute(OP(**views, backend=target.name), (0, 2, 1, 3))
    strides = out.stride() if isinstance(out, torch.Tensor) else out.strides
    assert sorted(strides, reverse=True) == list(strides)


@pytest.mark.parametrize("name", ["query", "key", "value", "out_grad"])
def test_an_input_that_is_misaligned_strided_or_expanded(target, name):
    given, backend = arguments((2,)), target.backend
    dy = attention.output_grad(given)
    host = (given | {"out_grad": dy})[name]
    host[:] = host[:1, :1]
    want = target.run(given, dy)
    for view in (
        backend.array(np.append(host.ravel()[:1], host))[1:].reshape(host.shape),
        backend.array(np.repeat(host, 2, -1))[..., ::2],
        backend.broadcast(backend.array(host[:1, :1]), host.shape),
    ):
        got = target.run(given, dy, lambda arrays, view=view: arrays | {name: view})
        assert all(np.array_equal(got[key], want[key]) for key in want)


@pytest.mark.parametrize("where", parameters(["numpy:auto", "emulated:hopper", "cupy:auto"]))
@pytest.mark.parametrize("name", attention.INPUTS)
def test_one_gradient_alone(where, name):
    target = target_of(where)
    given = arguments((2,), mask=("float32", (40, 56)), sinks="float32", backend=target.name)
    _, pullback = opweld.vjp(OP, **target.backend.arrays(given))
    grads = pullback(target.backend.array(attention.output_grad(given)), needs=[name])
    assert list(grads) == [name]
    want = attention.check(backends.get("numpy"), given | {"backend": "auto"})[name]
    slack = 4 * float(ml_dtypes.finfo("float16").eps) * np.abs(want).max()
    np.testing.assert_allclose(target.backend.host(grads[name]), want, atol=slack)


def test_16384_tokens_make_no_matrix_of_scores_on_a_cpu():
    given = arguments((1,), 16384, 16384, 4, is_causal=True)
    given["attn_mask"] = np.broadcast_to(np.zeros(16384, "float16"), (16384, 16384))
    tracemalloc.start()
    out, pullback = opweld.vjp(OP, **given)
    pullback(out, needs=["query"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16384**2 / 8


@on_cuda
@pytest.mark.parametrize("heads", [(65536, 1), (1, 65536)], ids=str)
def test_more_heads_than_a_grid_axis_holds(where, heads):
    target = target_of(where)
    given = arguments(heads, 4, 4)
    dy = attention.output_grad(given)
    whole, axis = target.run(given, dy), heads.index(65536)
    for half in range(2):
        part = {name: np.split(array, 2, axis)[half] for name, array in given.items()}
        for name, got in target.run(part, np.split(dy, 2, axis)[half]).items():
            np.testing.assert_array_equal(got, np.split(whole[name], 2, axis)[half])


@on_cuda
def test_a_deterministic_gradient_repeats(where):
    target = target_of(where)
    given = arguments((2, 8), 1500, 1500, 64, deterministic=True, dropout_p=0.1)
    first = target.run(given)
    for _ in range(3):
        assert all(np.array_equal(array, first[name]) for name, array in target.run(given).items())


@on_cuda
@pytest.mark.huge
def test_offsets_past_32_bits(where):
    name = target_of(where).name
    q = torch.randn(2**19 + 1, 1, 64, 64, dtype=torch.float16, device="cuda", requires_grad=True)
    out = OP(q, q, q, backend=name)
    (grad,) = torch.autograd.grad(out, q, q.detach())
    last = q[-1:].detach().clone().requires_grad_()
    alone = OP(last, last, last, backend=name)
    assert torch.equal(out[-1:], alone)
    assert torch.equal(grad[-1:], torch.autograd.grad(alone, last, last.detach())[0])


@on_cuda
def test_each_replay_draws_a_mask_that_its_backward_shares(where):
    name = target_of(where).name
    eye = torch.eye(64, dtype=torch.float16, device="cuda")
    value, zeros = eye.clone().requires_grad_(), torch.zeros_like(eye)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = OP(zeros, zeros, value, dropout_p=0.5, backend=name)
        (grad,) = torch.autograd.grad(out, value, eye)
    masks = set()
    for _ in range(3):
        graph.replay()
        assert torch.equal(out, grad.T)
        masks.add(out.detach().cpu().numpy().tobytes())
    assert len(masks) == 3


@pytest.mark.parametrize("where", parameters(["numpy:auto", "emulated:flash", "torch-cuda:flash"]))
def test_an_infinity_in_float32_stays_one(where):
    given = {name: np.ones((1, 2, 8), "float32") for name in ("query", "key", "value")}
    given["key"][0, 1, 0], given["value"][0, 0, 1], given["value"][0, 0, 2] = (
        -np.inf,
        np.inf,
        np.nan,
    )
    out = target_of(where).run(given, np.ones((1, 2, 8), "float32"))["out"]
    np.testing.assert_array_equal(out[0, 0], [1, np.inf, np.nan, 1, 1, 1, 1, 1])
