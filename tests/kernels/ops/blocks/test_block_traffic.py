"""The blocks move no data but through products and fused ops, and keep little alive."""

import gc
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import opweld
from opweld.runtime.frameworks.numpy.primitives import NumpyPrimitives
from support import backends, blocks

TORCH = backends.get("torch-cpu")
MOVES = {"add", "add_", "addmm", "addmm_", "cat", "clone", "copy_", "fill_", "mm", "mul", "sum"}
PRODUCTS_AND_SUMS = {"addmm", "addmm_", "mm", "sum"}


def passes(op, arguments):
    """What torch itself runs over memory in a training step, down to each leaf's `grad`."""
    arguments = TORCH.arrays(arguments) | {"generator": blocks.STATE}
    for name, argument in arguments.items():
        if isinstance(argument, torch.Tensor) and name != "attn_mask":
            argument.requires_grad_()
    dy = torch.randn_like(arguments["x"])
    # A dispatch mode would send the ops and their gradients down another path.
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        op(**arguments).backward(dy)

    def is_inner(event):
        parent = event.cpu_parent
        return parent and (parent.name[6:] in PRODUCTS_AND_SUMS or is_inner(parent))

    names = (
        event.name.removeprefix("aten::") for event in recorded.events() if not is_inner(event)
    )
    return Counter(name for name in names if name in MOVES)


@pytest.mark.parametrize("transposed", [False, True])
def test_attention_copies_joins_and_adds_nothing(transposed):
    found = passes(opweld.fused_attention, blocks.attention_arguments(transposed=transposed))
    # Forward, two products. Back: two for the second, and three times three for q, k and v.
    assert found == {"addmm": 4, "mm": 6, "sum": 3}


def test_feedforward_is_six_products():
    found = passes(opweld.fused_feedforward, blocks.feedforward_arguments())
    assert found == {"mm": 5, "addmm": 1}


def test_pre_norm_adds_the_residuals_gradient_once():
    found = passes(opweld.fused_feedforward, blocks.feedforward_arguments() | {"pre_layer_norm": 1})
    assert (found.pop("mm"), found.pop("add", 0) + found.pop("add_", 0), found) == (6, 1, {})


def test_the_tape_copies_joins_and_adds_nothing(monkeypatch):
    def reshape(self, x, shape):
        view = x.reshape(shape)
        assert np.shares_memory(x, view)
        return view

    monkeypatch.setattr(NumpyPrimitives, "reshape", reshape)
    monkeypatch.setattr(NumpyPrimitives, "rows", lambda s, x: reshape(s, x, (-1, x.shape[-1])))
    for name in ("add", "concatenate"):
        monkeypatch.setattr(NumpyPrimitives, name, None)
    arguments = blocks.attention_arguments()
    out, pullback = opweld.vjp(opweld.fused_attention, **arguments)
    assert all(grad.flags.c_contiguous for grad in pullback(out).values())


@pytest.mark.parametrize("op", [opweld.fused_attention, opweld.fused_feedforward])
@pytest.mark.parametrize("options", [{}, {"pre_layer_norm": True}, {"training": False}])
def test_no_input_or_output_gradient_is_written_to(backend, op, options):
    make = (
        blocks.attention_arguments if op is opweld.fused_attention else blocks.feedforward_arguments
    )
    host = make() | options
    host["dy"] = np.cos(host["x"])
    arguments = backend.arrays(host)
    if isinstance(arguments["x"], torch.Tensor):
        op(**_without(arguments, "dy") | {"x": arguments["x"].requires_grad_()}).backward(
            arguments["dy"]
        )
    else:
        _, pullback = opweld.vjp(op, **_without(arguments, "dy"))
        first, again = (backend.host(pullback(arguments["dy"])["x"]).copy() for _ in range(2))
        np.testing.assert_allclose(first, again, rtol=1e-12)
    for name, value in host.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(backend.host(arguments[name]), value)


def _without(arguments, name):
    return {key: argument for key, argument in arguments.items() if key != name}


def test_the_tape_keeps_only_what_a_gradient_reads_and_needs_no_collector(monkeypatch):
    products, linear = [], NumpyPrimitives.linear

    def watched(*args):
        y = linear(*args).copy()
        products.append(weakref.ref(y))
        return y

    monkeypatch.setattr(NumpyPrimitives, "linear", watched)
    gc.disable()
    try:
        _, pullback = opweld.vjp(opweld.fused_feedforward, **blocks.feedforward_arguments())
        assert [product() is not None for product in products] == [True, False]
        del pullback
        assert [product() is not None for product in products] == [False, False]
    finally:
        gc.enable()


def test_a_gradient_that_is_not_needed_is_not_computed(monkeypatch):
    arguments = blocks.attention_arguments()
    out, pullback = opweld.vjp(opweld.fused_attention, **arguments)
    everything, asked = pullback(out), []
    attention_grad = vars(opweld.raw.scaled_dot_product_attention_grad)["op"]
    lookup = attention_grad.lookup
    monkeypatch.setattr(attention_grad, "lookup", lambda *a: asked.append(a[0][1]) or lookup(*a))
    for name in everything:
        (alone,) = pullback(out, needs=[name]).values()
        np.testing.assert_allclose(alone, everything[name], rtol=1e-12)
    assert asked == [(True, True, True, False, False)] * 3 + [(False, False, False, True, False)]


@pytest.mark.parametrize("needs", ["x", ["scale"], ["epsilon"]])
def test_needs_on_a_plain_op(needs):
    x = np.arange(6.0).reshape(2, 3)
    out, pullback = opweld.vjp(opweld.skip_layernorm, x, bias=x[0])
    assert [*pullback(out, needs=["bias"])] == ["bias"]
    with pytest.raises(ValueError, match=r"skip_layernorm: `needs` must .* \['x', 'bias'\]"):
        pullback(out, needs=needs)


def test_explain_lists_the_inner_steps():
    arguments = blocks.attention_arguments(cached=True)
    steps = opweld.explain(opweld.fused_attention, **arguments).steps
    assert [getattr(step, "op", step) for step in steps] == [
        "[2, 5, 12] @ [12, 72]: numpy.matmul, with the bias",
        "concatenate to [2, 2, 4, 5, 6]: a copy",
        "concatenate to [2, 2, 4, 8, 6]: a copy",
        "scaled_dot_product_attention",
        "[2, 5, 24] @ [24, 12]: numpy.matmul",
        "fused_bias_dropout_residual_layer_norm",
    ]


def test_the_epilogue_takes_the_activation_when_no_gradient_is_needed(backend):
    arguments = backend.arrays(blocks.normal({"input": (8, 8), "w": (8, 8)}, np.float16))
    explained = opweld.explain(opweld.fc, **arguments, activation_type="relu")
    assert ("with relu" in explained) != isinstance(arguments["w"], np.ndarray)
    assert "fused_dropout_act_bias" in opweld.explain(
        opweld.fc, **arguments, activation_type="gelu"
    )
    if isinstance(arguments["w"], torch.Tensor):
        arguments["w"].requires_grad_()
        explained = opweld.explain(opweld.fc, **arguments, activation_type="relu")
        assert "fused_dropout_act_bias" in explained
