"""The part of the model ops' benchmark that needs no GPU: its workloads, check and table."""

import dataclasses

import pytest
import torch

from benchmarks import model_ops


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(model_ops.timing, "gpu_microseconds", lambda call: (call(), 8)[1])
    monkeypatch.setattr(model_ops.timing, "copy_bytes_per_microsecond", lambda: 256)
    monkeypatch.setattr(model_ops, "peak_bytes", lambda step: 3 * 2**20)


def test_each_op_matches_its_peer_and_has_a_row_in_the_table():
    jobs = dict.fromkeys((op, (16,) * len(shape)) for op, shape in model_ops.JOBS)
    table = model_ops.markdown(model_ops.measure(["eager"], [*jobs], "cpu"))
    assert "| cross entropy | 16 x 16 | 2 / 6 | 8 / 8 | 25 / 75 | 8 / 8 | 1.00 / 1.00 |" in table
    assert "| RMSNorm to FP8 | 16 x 16 | 3 | 8 | 38 | 8 | 1.00 |" in table
    assert "Peak memory of linear cross entropy, MiB: opweld 3, eager 3." in table


def test_an_op_that_computes_something_else_is_not_timed():
    def neighbours(*inputs):
        return model_ops.ROTARY.ours(*inputs, interleaved=True)

    wrong = dataclasses.replace(model_ops.ROTARY, ours=neighbours)
    with pytest.raises(AssertionError, match="rotary: relative errors"):
        model_ops.measure([], [(wrong, (2, 4, 2, 16))], "cpu")
