"""The part of the blocks' benchmark that needs no GPU: its workloads, its check and its table."""

import dataclasses

import pytest
import torch

from benchmarks import blocks

SMALL = blocks.Sizes(batch=4, length=16, width=64, heads=4, hidden=128)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(blocks.timing, "gpu_microseconds", lambda call: len(call()))
    monkeypatch.setattr(blocks, "peak_bytes", lambda step: 3 * 2**20)
    monkeypatch.setattr(blocks, "_from_cupy", lambda *_: ([8, 16], 2**20))


def test_each_block_matches_its_peer_and_has_rows_in_the_table():
    table = blocks.markdown(blocks.measure(["eager"], SMALL, "cpu"))
    for name in ("fused_attention", "fused_feedforward"):
        assert f"| {name} | eager | 4 / 8 | 1.00 / 1.00 | 3 |" in table
        assert f"| {name} | opweld, CuPy | 8 / 16 | 2.00 / 2.00 | 1 |" in table


def test_a_block_that_computes_something_else_is_not_timed(monkeypatch):
    block = blocks.BLOCKS[1]
    wrong = dataclasses.replace(block, options=lambda r: block.options(r) | {"activation": "silu"})
    monkeypatch.setattr(blocks, "BLOCKS", [wrong])
    with pytest.raises(AssertionError, match="fused_feedforward: relative errors"):
        blocks.measure([], SMALL, "cpu")
