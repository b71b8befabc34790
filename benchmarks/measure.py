"""Check a workload against float64, then time opweld and its peers on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import opweld

from . import compare, timing, workloads
from .compare import forward_and_backward, relative_errors
from .workloads import Workload

PEERS = ("eager", "torch.compile", "Liger")

_TOLERANCE = torch.finfo(workloads.DTYPE).eps  # Two roundings, on the relative norm.


def implementations(workload: Workload, peers: Sequence[str]) -> dict[str, Callable[..., Tensor]]:
    found = compare.implementations(workload.ours, workload.plain, peers)
    if "Liger" in peers and workload.liger:  # Last, as its backward overwrites what it reads.
        found["Liger"] = workload.liger
    return found


def measure(
    workload: Workload, shape: tuple[int, ...], peers: Sequence[str], bandwidth: float
) -> dict[str, Any]:
    """One row of results. Each time is [forward, forward + backward], in microseconds."""
    inputs = workload.make_inputs(shape)
    dy = torch.randn_like(inputs[0])
    row: dict[str, Any] = {
        "op": workload.name,
        "shape": list(shape),
        "error": _check(workload, inputs, dy),
        "floor": [moved / bandwidth for moved in workload.bytes_moved(shape)],
    }
    for name, function in implementations(workload, peers).items():
        with torch.set_grad_enabled(workload.forward_tracks_gradients):
            forward = timing.gpu_microseconds(functools.partial(function, *inputs))
        row[name] = [
            forward,
            timing.gpu_microseconds(functools.partial(forward_and_backward, function, inputs, dy)),
        ]
    return row


def _check(workload: Workload, inputs: list[Tensor], dy: Tensor) -> float:
    """The worst relative error of opweld's output and gradients. Too large a one stops the run."""
    ours, plain = workload.ours, workload.plain
    if workload.drops:
        state = opweld.RandomState(seed=1)
        ones = torch.ones_like(dy)
        keep = (
            opweld.fused_residual_dropout_bias(ones, dropout_rate=workloads.RATE, generator=state)
            != 0
        )
        ours = functools.partial(ours, generator=state)
        plain = functools.partial(plain, dropout=lambda x: x * keep / (1 - workloads.RATE))
    exact = [
        tensor.detach().double().requires_grad_() if tensor.requires_grad else tensor
        for tensor in inputs
    ]
    errors = relative_errors(
        forward_and_backward(ours, inputs, dy), forward_and_backward(plain, exact, dy.double())
    )
    if not all(error <= _TOLERANCE for error in errors):
        raise AssertionError(f"{workload.name} {list(dy.shape)}: relative errors of {errors}")
    return max(errors)
