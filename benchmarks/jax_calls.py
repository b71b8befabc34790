"""Time the row workloads from JAX, twelve calls to a jitted function, beside PyTorch."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

import opweld

from . import timing, workloads
from .compare import forward_and_backward
from .workloads import Workload

CALLS = 12
RUNS_IN_FLIGHT = 10
"""Queued together, so that the wait for the last is paid once."""
REST_SECONDS = 0.1
ROUNDS = 5

_TOLERANCE = torch.finfo(workloads.DTYPE).eps


def step(workload: Workload, backward: bool, inputs: Sequence[Any], dy: Any, key: Any) -> list[Any]:
    """One call's output, then its gradients if `backward`."""
    function = partial(workload.ours, generator=key) if workload.drops else workload.ours
    if not backward and not workload.forward_tracks_gradients:
        return [function(*inputs)]
    y, pullback = jax.vjp(function, *inputs)
    if not backward:  # What is saved is returned, or JAX would not write it.
        return [y, *jax.tree.leaves(pullback)]
    return [y, *(grad for grad in pullback(dy) if grad.dtype != jax.dtypes.float0)]


def program(workload: Workload, backward: bool, inputs: list[Any], dy: Any) -> Callable[[], Any]:
    """Each call has parameters of its own, so XLA merges none, though they are the same arrays."""

    def calls(arguments: list[tuple[list[Any], Any]], keys: Any) -> Any:
        results = [
            result
            for (inputs, dy), key in zip(arguments, keys, strict=True)
            for result in step(workload, backward, inputs, dy, key)
        ]
        # One element keeps a result alive. Returning a whole one twice would copy it.
        return sum(result[(0,) * result.ndim].astype(jnp.float32) for result in results)

    keys = jax.random.split(jax.random.key(0), CALLS)
    return partial(jax.jit(calls), [(inputs, dy)] * CALLS, keys)


def microseconds(run: Callable[[], Any]) -> float:
    """The median time of one call, by the host's clock."""
    run().block_until_ready()
    times = []
    for _ in range(ROUNDS):
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(RUNS_IN_FLIGHT)])
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / (RUNS_IN_FLIGHT * CALLS)


def to_jax(tensor: Tensor) -> Any:
    return jnp.from_dlpack(tensor.detach()).copy().block_until_ready()


def check(workload: Workload, inputs: list[Tensor], dy: Tensor) -> None:
    """Stop the run unless JAX gives PyTorch's output and gradients."""
    options = {"generator": opweld.RandomState(1)} if workload.drops else {}
    wanted = forward_and_backward(partial(workload.ours, **options), inputs, dy)
    got = jax.jit(partial(step, workload, True))(
        [*map(to_jax, inputs)], to_jax(dy), jax.random.key(1)
    )
    for ours, theirs in zip(got, wanted, strict=True):
        want = to_jax(theirs).astype(jnp.float32)
        error = float(jnp.linalg.vector_norm(ours - want) / jnp.linalg.vector_norm(want))
        if not error <= _TOLERANCE:
            raise AssertionError(f"{workload.name} {list(dy.shape)}: a relative error of {error}")


def measure(workload: Workload, shape: tuple[int, ...]) -> str:
    """One row of the table."""
    inputs = workload.make_inputs(shape)
    dy = torch.randn_like(inputs[0])
    check(workload, inputs, dy)
    with torch.set_grad_enabled(workload.forward_tracks_gradients):
        theirs = [timing.gpu_microseconds(partial(workload.ours, *inputs))]
    theirs.append(timing.gpu_microseconds(partial(forward_and_backward, workload.ours, inputs, dy)))
    torch.cuda.empty_cache()
    arrays = [*map(to_jax, inputs)], to_jax(dy)
    ours = [microseconds(program(workload, backward, *arrays)) for backward in (False, True)]
    cells = [
        workload.name,
        "x".join(map(str, shape)),
        *(" / ".join(f"{time:.0f}" for time in times) for times in (theirs, ours)),
        " / ".join(f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True)),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_calls", description=__doc__)
    parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
    if not torch.cuda.is_available() or jax.default_backend() == "cpu":
        parser.exit(
            1, "the benchmark needs a GPU that PyTorch and JAX can use; see `opweld doctor`\n"
        )
    print(f"{torch.cuda.get_device_name()}, JAX {jax.__version__}, torch {torch.__version__}.")
    print("Microseconds a call, forward / forward + backward.\n")
    print("| Op | Shape | From PyTorch | From JAX | Ratio |\n|---|---|---|---|---|")
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):  # Graphs cannot be captured on the default one.
        for workload, shape in workloads.ROWS:
            print(measure(workload, shape), flush=True)


if __name__ == "__main__":
    main()
