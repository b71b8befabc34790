"""Two real processes under Gloo, on this machine's loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import opweld
from support import blocks

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


def run_together(*commands):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = [
        subprocess.Popen([sys.executable, *map(str, each)], env=ENVIRONMENT, **options)
        for each in commands
    ]
    try:
        outputs = [each.communicate(timeout=300)[0] for each in started]
    finally:
        for each in started:
            each.terminate()
    assert not any(each.returncode for each in started), "\n".join(outputs)
    return outputs


def test_two_ranks_match_one_process(tmp_path):
    script, store = Path(__file__).with_name("two_ranks.py"), (tmp_path / "store").as_uri()
    assert all("passed" in each for each in run_together(*([script, i, store] for i in (0, 1))))


def test_the_example_starts_with_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    (output,) = run_together([*torchrun, *meeting, ROOT / "examples" / "tensor_parallel.py"])
    assert "2 ranks on gloo match one process" in output


def test_a_ring_id_is_not_a_group():
    arguments = {"x": torch.ones(2), "linear1_weight": torch.eye(2), "linear2_weight": torch.eye(2)}
    with pytest.raises(TypeError, match=r"fused_feedforward: `group` must be a torch\.distributed"):
        opweld.fused_feedforward(**arguments, group=-1)


def test_a_share_owns_its_memory_and_the_rest_is_untouched():
    whole = blocks.attention_arguments() | {"attn_mask": np.zeros((2, 1, 1, 5))}
    share = opweld.shard(opweld.fused_attention, whole, 0, 2)
    cut = [name for name in whole if share[name] is not whole[name]]
    assert cut == ["qkv_weight", "linear_weight", "qkv_bias"]
    assert not any(np.shares_memory(share[name], whole[name]) for name in cut)


@pytest.mark.parametrize(
    ("change", "rank", "size", "words"),
    [
        ({}, 2, 2, "requires 0 <= rank < size"),
        ({}, 0, 3, "`num_heads` = 4 cannot be divided among 3 ranks"),
        ({"num_heads": -1}, 0, 2, "`transpose_qkv_wb` needs `num_heads`"),
        ({"transpose_qkv_wb": False}, 0, 2, "`qkv_weight` must have rank 4"),
        ({"linear_weight": np.zeros((5, 12))}, 0, 2, "axis 0 of `linear_weight`"),
        ({"qkv_wieght": None}, 0, 2, "`qkv_wieght` is not an argument"),
    ],
)
def test_what_cannot_be_sharded(change, rank, size, words):
    arguments = blocks.attention_arguments(transposed=True) | change
    with pytest.raises((TypeError, ValueError), match=f"^shard: {words}"):
        opweld.shard(opweld.fused_attention, arguments, rank, size)
