"""`vmap` beside the batched call, a formula's tangents beside the floor, and attention's twin."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, func
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import opweld

from . import compare, report, timing
from .workloads import DTYPE

_SAMPLES = 256
_TOLERANCE = 0.05
"""Both sides round to bfloat16, and the math backend does so at each step."""


class Workload(NamedTuple):
    name: str
    ours: Callable[[], Any]
    other: str
    theirs: Callable[[], Any] | int
    """A call with the same results, or the bytes of the floor."""


def _tangents(function: Callable[..., Tensor], *inputs: Tensor) -> Any:
    return func.jvp(function, inputs, inputs[::-1])


def _penalty(attend: Callable[..., Tensor], *inputs: Tensor) -> Any:
    leaves = [x.detach().requires_grad_() for x in inputs]
    (slope,) = torch.autograd.grad(attend(*leaves), leaves[0], inputs[2], create_graph=True)
    return torch.autograd.grad(slope.float().square().sum(), leaves)


def _by_math(*inputs: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*inputs, is_causal=True)  # type: ignore[arg-type, misc]


def workloads(device: str, shrink: int) -> Iterator[Workload]:
    normal = partial(torch.randn, device=device, dtype=DTYPE)
    x, weight = normal(_SAMPLES, 64 // shrink, 4096 // shrink), normal(4096 // shrink)
    norm = partial(opweld.fused_rms_norm, weight=weight)
    name = f"`vmap` of RMSNorm over {_SAMPLES} samples"
    yield Workload(name, partial(torch.vmap(norm), x), "The batched call", partial(norm, x))
    pair = x, normal(x.shape)
    push = partial(func.jvp, opweld.fused_swiglu, pair, (normal(x.shape), normal(x.shape)))
    yield Workload("`jvp` of SwiGLU", push, "The floor", 6 * x.nbytes)
    heads = [normal(2, 16, 4096 // shrink, 64) for _ in range(3)]
    attend = partial(opweld.scaled_dot_product_attention, is_causal=True)
    for name, step in (("`jvp`", _tangents), ("A gradient penalty", _penalty)):
        ours, theirs = (partial(step, function, *heads) for function in (attend, _by_math))
        shape = " x ".join(map(str, heads[0].shape))
        yield Workload(f"{name} of causal attention, {shape}", ours, "The math backend", theirs)


def measure(peers: Sequence[str], device: str = "cuda", shrink: int = 1) -> list[dict[str, Any]]:
    """Each side has its time in microseconds and its peak memory in bytes."""
    bandwidth, rows = timing.copy_bytes_per_microsecond(), []
    for name, ours, other, theirs in workloads(device, shrink):
        clock = timing.eager_microseconds if "attention" in name else timing.gpu_microseconds
        if isinstance(theirs, int):
            compared = [theirs / bandwidth, 0]
        else:
            _check(name, ours(), theirs())
            compared = [clock(theirs), compare.peak_bytes(theirs)]
        own = [clock(ours), compare.peak_bytes(ours)]
        rows.append({"name": name, "opweld": own, "other": other, "theirs": compared})
        print(rows[-1], file=sys.stderr, flush=True)
    return rows


def _check(name: str, *results: Any) -> None:
    ours, theirs = ([x.float() for x in (r if isinstance(r, tuple) else [r])] for r in results)
    if not max(errors := compare.relative_errors(ours, theirs)) <= _TOLERANCE:
        raise AssertionError(f"{name}: relative errors of {errors}")


def markdown(rows: Sequence[Any]) -> str:
    def cells(row: Any) -> list[str]:
        (ours, our_peak), (theirs, their_peak) = row["opweld"], row["theirs"]
        peaks = report.pair(peak / 2**20 for peak in (our_peak, their_peak) if peak)
        return [row["name"], f"{ours:.0f}", row["other"], f"{theirs:.0f}", peaks]

    head = ["Workload", "opweld, µs", "Beside", "Its time, µs", "Peak memory of each, MiB"]
    return f"Transforms:\n\n{report.table(head, map(cells, rows))}"
