"""The fine-tuning example, on a tiny model."""

import runpy

import pytest
import torch

from support.acceleration import VOCABULARY, ops_called, tiny
from support.libraries import ROOT


def test_both_runs_learn_alike():
    compare = runpy.run_path(str(ROOT / "examples" / "fine_tune.py"))["compare"]
    model = tiny()
    batches = torch.randint(3, VOCABULARY, (2, 12)).expand(3, 2, 12)
    with ops_called() as called:
        plain, fast = compare(model, batches[0, :1, :4], batches).values()
    assert "linear_cross_entropy" in called
    assert fast.greedy_tokens == plain.greedy_tokens
    assert fast.losses == pytest.approx(plain.losses, 1e-5)
    assert fast.losses[-1] < fast.losses[0]
