"""One random state for a call, and an independent mask for each dropout within it."""

import itertools

import numpy as np
import pytest
import torch

import opweld
from opweld.kernels.dropout import keep_mask
from opweld.runtime.frameworks.torch.primitives import TorchPrimitives
from opweld.runtime.random import DeviceState, fold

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
    steps = list(itertools.product([1, 2], [None, 0, 1]))
    states = [opweld.RandomState(0, offset) for offset in (0, 1)]
    children = [fold(state, *step) for state in states for step in steps]
    states += children + [fold(state, *step) for state in children for step in steps]
    signs = np.array([2.0 * keep_mask(state, 0.5, (4096,)) - 1 for state in states])
    correlations = signs @ signs.T / 4096 - np.eye(len(states))
    assert np.abs(correlations).max() < 5 / 64  # Five standard deviations.


def test_a_state_on_the_device_folds_as_one_on_the_host():
    words = torch.tensor([-(2**63) + 5, 2**62 + 9])
    for index in range(4):
        folded = TorchPrimitives().fold(DeviceState(words.data_ptr(), words), index, None)
        on_host = fold(opweld.RandomState(*words.tolist()), index, None)
        assert folded == on_host
