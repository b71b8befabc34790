"""The benchmark's programs make the calls that it says it times."""

import pytest
import torch

from benchmarks import jax_calls, workloads
from support.jax_backend import running_on


@pytest.mark.parametrize(
    "workload", [workloads.SOFTMAX_DROPOUT, workloads.SKIP], ids=["softmax", "skip"]
)
def test_xla_merges_and_drops_no_call(workload):
    x = torch.randn(2, 8, dtype=workloads.DTYPE)
    kinds = {"x": x, "w": x[0], "m": x > 0}
    inputs = [kinds[tensor].clone().requires_grad_(tensor != "m") for tensor in workload.inputs]
    with running_on("cpu"):
        jax_calls.check(workload, inputs, x)
        arrays = [*map(jax_calls.to_jax, inputs)], jax_calls.to_jax(x)
        run = jax_calls.program(workload, True, *arrays)
        text = run.func.lower(*run.args).compile().as_text()
    assert text.count('custom_call_target="xla_buffer') == 2 * jax_calls.CALLS
