"""One random state for a call, and an independent mask for each dropout within it."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opweld
from opweld.kernels.dropout import keep_mask
from opweld.runtime.primitives import base
from opweld.runtime.primitives.torch import PRIMITIVES
from opweld.runtime.random import DeviceState
from support import backends, blocks

SIZE = 128
ONES, IDENTITY = np.ones((SIZE, SIZE), np.float32), np.eye(SIZE, dtype=np.float32)


def both_masks(x, weight, **options):
    """Ones where both dropouts keep an element."""
    shift = {"linear1_bias": x[0], "pre_layer_norm": True, "add_residual": False}
    return opweld.fused_feedforward(x, weight, weight, mode="downscale_in_infer", **shift | options)


def kept(backend, **options):
    return backend.call(both_masks, x=ONES, weight=IDENTITY, **options) != 0


def test_masks_are_independent_and_repeat_with_their_source(backend):
    sources = [
        lambda: backend.seed(3) and None,
        lambda: opweld.Generator(3),
        lambda: opweld.RandomState(3),
    ]
    for advances, source in zip([True, True, False], sources, strict=True):
        generator = source()
        first, second = kept(backend, generator=generator), kept(backend, generator=generator)
        assert first.mean() == pytest.approx(1 / 4, abs=0.02)  # One mask twice would keep half.
        assert (first & second).mean() == pytest.approx(1 / 16 if advances else 1 / 4, abs=0.02)
        assert np.array_equal(kept(backend, generator=source()), first)


def test_a_call_takes_one_state_or_none(backend):
    generator = opweld.Generator(0)
    kept(backend, generator=generator, training=False)
    kept(backend, generator=generator, dropout1_rate=0, dropout2_rate=0)
    with pytest.raises(ValueError, match="linear2_bias"):
        kept(backend, generator=generator, linear2_bias=ONES)
    assert generator.state.offset == 0
    kept(backend, generator=generator)
    assert generator.state.offset == 1


def test_no_two_paths_through_nested_blocks_and_ranks_share_a_mask(monkeypatch):
    monkeypatch.setattr(type(PRIMITIVES), "rank", lambda self, group: group)
    steps = list(itertools.product([1, 2], [None, 0, 1]))
    states = [opweld.RandomState(0, offset) for offset in (0, 1)]
    children = [PRIMITIVES.fold(state, *step) for state in states for step in steps]
    states += children + [PRIMITIVES.fold(state, *step) for state in children for step in steps]
    signs = np.array([2.0 * keep_mask(state, 0.5, (4096,)) - 1 for state in states])
    correlations = signs @ signs.T / 4096 - np.eye(len(states))
    assert np.abs(correlations).max() < 5 / 64  # Five standard deviations.


def test_a_state_on_the_device_folds_as_one_on_the_host():
    words = torch.tensor([-(2**63) + 5, 2**62 + 9])
    for index in range(4):
        folded = base.Primitives.fold(PRIMITIVES, DeviceState(words.data_ptr(), words), index, None)
        on_host = PRIMITIVES.fold(opweld.RandomState(*words.tolist()), index, None)
        assert opweld.RandomState(*folded.owner.tolist()) == on_host
        assert folded.pointer == folded.owner.data_ptr()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("generator", [None, blocks.STATE])
def test_checkpointing_draws_the_same_masks(torch_backend, reentrant, generator):
    arguments = torch_backend.arrays(blocks.attention_arguments())
    x = arguments.pop("x").requires_grad_()

    def gradient(run):
        torch.manual_seed(0)
        x.grad = None
        run(
            lambda x: opweld.fused_attention(x, **arguments, generator=generator)
        ).sin().sum().backward()
        return x.grad

    recomputed = gradient(lambda block: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, gradient(lambda block: block(x)), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_refuses_a_generator_that_it_cannot_rewind(torch_backend, reentrant):
    x, weight = torch_backend.array(ONES).requires_grad_(), torch_backend.array(IDENTITY)
    generator = opweld.Generator(0)
    y = checkpoint(lambda x: both_masks(x, weight, generator=generator), x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="fused_feedforward: checkpointing does not rewind"):
        y.sum().backward()


@pytest.mark.parametrize("name", backends.parameters(["torch-cuda"]))
def test_each_replay_of_a_graph_draws_new_masks_that_its_gradient_shares(name):
    x, weight = map(backends.get(name).array, (ONES, IDENTITY))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def step():
        bias = torch.ones(SIZE, device="cuda", requires_grad=True)
        y = both_masks(x, weight, linear1_bias=bias)
        return y.detach(), torch.autograd.grad(y, bias, x)[0]

    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        y, bias_grad = step()
    masks = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(y.sum(0), bias_grad)
        assert y.mean().item() == pytest.approx(1 / 4, abs=0.02)
        masks.append(y.clone())
    assert (masks[0] * masks[1]).mean().item() == pytest.approx(1 / 16, abs=0.02)
