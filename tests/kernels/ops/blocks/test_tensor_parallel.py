"""Real processes, which meet on this machine's loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import opweld
from support import backends, blocks
from support.declarations import ROOT

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def run_together(*commands, on_gpu):
    environment = ENVIRONMENT if on_gpu else ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = [
        subprocess.Popen([sys.executable, *map(str, command)], env=environment, **options)
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in started]
    finally:
        for process in started:
            process.terminate()
    assert not any(process.returncode for process in started), "\n".join(outputs)
    return outputs


@pytest.mark.parametrize("subject", ["groups", "training"])
@pytest.mark.parametrize("name", backends.parameters(["torch-cpu", "torch-cuda"]))
@pytest.mark.end_to_end
def test_two_ranks_under_gloo_match_one_process(name, subject, tmp_path):
    script, store = Path(__file__).with_name("two_ranks.py"), (tmp_path / "store").as_uri()
    commands = ([script, rank, store, name, subject] for rank in (0, 1))
    outputs = run_together(*commands, on_gpu="cuda" in name)
    assert all("passed" in output for output in outputs)


@pytest.mark.parametrize("transport", ["gloo", pytest.param("nccl", marks=backends.GPU_MARKS)])
@pytest.mark.slow
def test_the_example_starts_with_torchrun(transport):
    ranks = min(torch.cuda.device_count(), 2) if transport == "nccl" else 2
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = ROOT / "examples" / "tensor_parallel.py"
    (output,) = run_together([*torchrun, *meeting, script], on_gpu=transport == "nccl")
    assert f"{ranks} ranks on {transport} match one process" in output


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
