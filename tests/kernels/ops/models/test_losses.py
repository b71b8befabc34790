"""Cross entropy, alone and behind a linear layer."""

import math
import tracemalloc

import jax
import numpy as np
import pytest
import torch

import opweld
from opweld.primitives import linear_loss
from support import backends, model_ops
from support.libraries import on_gpu
from support.model_ops import check, normal, targets

OPTIONS = [
    {},
    {"reduction": "sum", "label_smoothing": 0.2, "ignore_index": 3},
    {"reduction": "none", "softcap": 2.0, "z_loss": 0.1},
]


def call(shape, dtype, options, index="int64"):
    target = targets(shape[:-1], shape[-1], index)
    target[target < 0] = options.get("ignore_index", -100)
    return normal(dtype, logits=shape) | {"target": target} | options


def gradient(backend, logits, target, **options):
    arguments = {"logits": logits, "target": np.array(target), "reduction": "none", **options}
    ones = backend.array(np.ones(len(target), np.float32))
    (loss,), grads = backend.differentiate(opweld.cross_entropy, backend.arrays(arguments), [ones])
    return loss, grads["logits"].astype(np.float64)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_cross_entropy(framework, options):
    check(framework, "cross_entropy", call((2, 7, 19), "bfloat16", options, "int32"))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((5, 1000), "float32", OPTIONS[1]),
        ((2, 50257), "bfloat16", OPTIONS[0]),
        ((2, 32776), "float16", OPTIONS[2]),
        ((9, 1), "float64", OPTIONS[0]),
    ],
)
def test_the_kernels_at_each_kind_of_width(kernels, shape, dtype, options):
    check(kernels, "cross_entropy", call(shape, dtype, options))


def test_a_wide_row_is_read_once_in_each_direction():
    logits, target = opweld.Meta((8, 128256), "bfloat16"), opweld.Meta((8,), "int64")
    arguments = {"logits": logits, "target": target}
    device = opweld.testing.planning.ARCHITECTURES["sm_90"]
    forward, backward = opweld.testing.planning.plans(opweld.cross_entropy_rows, arguments, device)
    assert forward.plan.notes[0].startswith("a row is read once")
    assert backward.plan.notes[0].startswith("a row is split")


def test_the_true_class_keeps_a_small_gradient(kernels):
    loss, grad = gradient(kernels, np.array([[8, 0]], "bfloat16"), [0])
    np.testing.assert_allclose(loss, [3.354e-4], rtol=5e-4)
    np.testing.assert_allclose(grad, [[-3.354e-4, 3.354e-4]], rtol=4e-3)


@pytest.mark.parametrize("width", [5002, 20002])
def test_masked_ignored_and_out_of_range_rows(kernels, width):
    logits = np.zeros((5, width), np.float32)
    logits[0, :-2], logits[1] = -math.inf, math.nan
    loss, grad = gradient(kernels, logits, [width - 1, -100, width, -1, 2**40])
    np.testing.assert_allclose(loss, [math.log(2), 0, math.nan, math.nan, math.nan], rtol=1e-6)
    assert grad[0, -2:].tolist() == [0.5, -0.5]
    assert not grad[0, :-2].any()
    assert not grad[1:].any()


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_with_no_target_that_counts_the_loss_and_gradients_are_zero(framework, name, rows):
    shapes = (
        {"logits": (rows, 5)} if name == "cross_entropy" else {"x": (rows, 4), "weight": (5, 4)}
    )
    arguments = normal("float32", **shapes) | {"target": np.full(rows, -100, np.int32)}
    one = framework.array(np.ones((), np.float32))
    (loss,), grads = framework.differentiate(
        getattr(opweld, name), framework.arrays(arguments), [one]
    )
    assert (loss.shape, loss.item(), math.copysign(1, loss)) == ((), 0, 1)
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_backward_twice_changes_nothing(torch_backend, name):
    arguments = torch_backend.arrays(model_ops.COMPOSITES[name](3, 5, "float32"))
    first = next(iter(arguments.values())).requires_grad_()
    before, loss = first.detach().clone(), getattr(opweld, name)(**arguments)
    (once,) = torch.autograd.grad(loss, first, retain_graph=True)
    kept = once.clone()
    once.zero_()
    assert torch.equal(torch.autograd.grad(loss, first)[0], kept)
    assert torch.equal(first, before)


@on_gpu
@pytest.mark.huge
def test_offsets_past_32_bits():
    logits = torch.randn(17000, 128256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(128256, (17000,), device="cuda")
    last = logits[-1:].detach().clone().requires_grad_()
    losses, alone = (
        opweld.cross_entropy_rows(logits, target),
        opweld.cross_entropy_rows(last, target[-1:]),
    )
    (losses.sum() + alone.sum()).backward()
    assert torch.equal(losses[-1:], alone)
    assert torch.equal(logits.grad[-1:], last.grad)


def head(rows, dtype, options, classes=19):
    found = normal(dtype, x=(*rows, 8), weight=(classes, 8), bias=classes)
    found["weight"] = (found["weight"] / 4).astype(dtype)
    return found | {
        k: v for k, v in call((*rows, classes), dtype, options, "int32").items() if k != "logits"
    }


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_linear_cross_entropy(framework, dtype, options):
    check(framework, "linear_cross_entropy", head((2, 7), dtype, options), steps=3)


@pytest.mark.parametrize("name", backends.parameters(["emulated", "cupy"], quick=True))
def test_the_sums_are_scaled_before_they_are_rounded(name):
    """Each row adds half of x to the weight's gradient, whose sum float16 could not hold."""
    backend, x = backends.get(name), np.full((8, 1), 2.0**15, np.float16)
    given = {"x": x, "weight": np.zeros((2, 1), x.dtype), "target": np.zeros(8, np.int32)}
    given = backend.arrays(given | {"reduction": "sum"})
    cotangent = backend.array(np.array(2.0**-10, np.float32))
    _, grads = backend.differentiate(opweld.linear_cross_entropy, given, [cotangent])
    assert grads["weight"].tolist() == [[-128], [128]]


def test_a_loss_weighted_by_row(framework):
    arguments = {"x": np.float32([[1], [2], [5]]), "weight": np.zeros((2, 1), np.float32)}
    arguments |= {"target": np.int32([0, 1, -100]), "reduction": "none"}
    (loss,), grads = framework.differentiate(
        opweld.linear_cross_entropy,
        framework.arrays(arguments),
        [framework.array(np.float32([0, 3, 7]))],
    )
    np.testing.assert_allclose(loss, [math.log(2), math.log(2), 0], rtol=1e-6)
    assert grads["weight"].tolist() == [[3], [-3]]


@pytest.mark.parametrize("options", OPTIONS[::2], ids=str)
def test_several_chunks(options, monkeypatch, framework):
    monkeypatch.setattr(opweld.runtime.linear_loss, "_NARROW_ROWS", 256)
    monkeypatch.setattr(opweld.runtime.linear_loss, "_SMALL_BYTES", 0)
    check(framework, "linear_cross_entropy", head((3, 201), "float32", options), steps=3)


def test_the_weights_gradient_is_summed_in_float32(torch_backend):
    """Each of 600 chunks adds 1/2. In bfloat16 the sum would stop at 128."""
    x = torch.ones(600, 1, dtype=torch.bfloat16, device=torch_backend.device)
    weight, bias = x.new_zeros(2, 1).requires_grad_(), x.new_zeros(2).requires_grad_()
    target = torch.zeros(600, dtype=torch.int32, device=x.device)
    linear_loss(
        opweld.cross_entropy_rows, x, weight, bias, rows_at_once=1, target=target
    ).backward()
    assert weight.grad.flatten().tolist() == bias.grad.tolist() == [-300, 300]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_all_the_logits_never_exist(monkeypatch, reduction):
    monkeypatch.setattr(opweld.runtime.linear_loss, "_NARROW_ROWS", 256)
    monkeypatch.setattr(opweld.runtime.linear_loss, "_SMALL_BYTES", 0)
    arguments = head((8192,), "float32", {"reduction": reduction}, classes=500)
    all_logits = 8192 * 500 * 4
    tracemalloc.start()
    loss, pullback = opweld.vjp(opweld.linear_cross_entropy, **arguments)
    pullback(np.ones_like(loss))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < all_logits / 2

    def total(x, weight):
        return opweld.linear_cross_entropy(**given | {"x": x, "weight": weight}).sum()

    given = {k: jax.numpy.asarray(v) if k != "reduction" else v for k, v in arguments.items()}
    step = jax.jit(jax.value_and_grad(total, (0, 1))).lower(given["x"], given["weight"])
    assert step.compile().memory_analysis().temp_size_in_bytes < all_logits / 2

    given, sizes = backends.get("torch-cpu").arrays(arguments), []
    x, weight = (given[name].requires_grad_() for name in ("x", "weight"))
    compiled = torch.compile(total, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        compiled(x, weight)
    assert 0 < sum(sizes) < all_logits / 2


X, WEIGHT, TARGET = np.ones((4, 3)), np.ones((5, 3)), np.zeros(4, np.int64)


@pytest.mark.parametrize(
    ("args", "keywords", "error", "message"),
    [
        ((opweld.cross_entropy, X, WEIGHT), {}, TypeError, "which a composite has not"),
        ((np.sum, X, WEIGHT), {}, TypeError, "expected an op's generated function"),
        ((opweld.cross_entropy_rows, X, WEIGHT.T), {}, ValueError, r"\[..., E\] and \[V, E\]"),
        ((opweld.cross_entropy_rows, X, WEIGHT, X[0]), {}, ValueError, "`bias` must have shape"),
        ((opweld.cross_entropy_rows, X, WEIGHT), {"reduction": "mean"}, ValueError, "'sum' or"),
        ((opweld.cross_entropy_rows, X, WEIGHT), {"rows_at_once": 0}, ValueError, "at least 1"),
        ((opweld.cross_entropy_rows, X[:3], WEIGHT), {}, ValueError, "`target` must start with"),
        ((opweld.cross_entropy_rows, X, WEIGHT), {"softcap": 0}, ValueError, "0 < softcap"),
    ],
)
def test_what_linear_loss_refuses(args, keywords, error, message):
    with pytest.raises(error, match=message):
        linear_loss(*args, target=TARGET, **keywords)


def test_linear_loss_needs_one_value_for_each_row():
    with pytest.raises(
        ValueError, match=r"one float for each of the 4 rows, but gives float64\[4, 5"
    ):
        linear_loss(opweld.fused_swiglu, X, WEIGHT, up=np.ones((4, 5)))
