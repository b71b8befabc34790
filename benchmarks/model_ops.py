"""The ops of today's models, and rows too wide for registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opweld

from . import report, timing
from .compare import forward_and_backward, implementations, peak_bytes, relative_errors
from .workloads import DTYPE, RMS_EPSILON

Shape = tuple[int, ...]

_TOLERANCE = torch.finfo(DTYPE).eps
_CHECKED_ROWS = 4096
"""The check takes no more along the first axis, so that float64 fits."""


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[Shape, str], list[Tensor]]
    """From a shape and a device to the inputs."""
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    moves: tuple[float, ...]
    """The bytes that the forward, and then both directions, must move, over those of x. With
    none, the op is bound by its products."""
    liger: Callable[..., Tensor] | None = None


def _normal(shape: Sequence[int], device: str, grad: bool = True, scale: float = 1) -> Tensor:
    return (scale * torch.randn(shape, device=device, dtype=DTYPE)).requires_grad_(grad)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _logits(shape: Shape, device: str) -> list[Tensor]:
    return [_normal(shape, device), torch.randint(shape[1], shape[:1], device=device)]


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(_wide(logits), target)


def _liger_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()(logits, target).float()


def _head(shape: Shape, device: str) -> list[Tensor]:
    rows, width, classes = shape
    weight = _normal((classes, width), device, scale=width**-0.5)
    return [_normal(shape[:2], device), weight, torch.randint(classes, (rows,), device=device)]


def _liger_head(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, x, target).float()


def _heads(shape: Shape, device: str) -> list[Tensor]:
    angles = torch.randn(shape[1], 1, shape[3] // 2, device=device).repeat(1, 1, 2)
    return [_normal(shape, device), angles.cos().to(DTYPE), angles.sin().to(DTYPE)]


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _modulated(shape: Shape, device: str) -> list[Tensor]:
    return [_normal(size, device) for size in (shape, *[(shape[0], 1, shape[2])] * 2)]


def _adaptive_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def _weighted(shape: Shape, device: str, grad: bool = True) -> list[Tensor]:
    return [_normal(shape, device, grad), _normal(shape[-1:], device, grad)]


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, RMS_EPSILON)


def _quantized(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y = _rms_norm(_wide(x), _wide(weight))
    scale = (y.abs().amax(-1) / 448).clamp(min=1e-12)
    return (y / scale[..., None]).to(torch.float8_e4m3fn), scale


def _masked(shape: Shape, device: str) -> list[Tensor]:
    return [_normal(shape, device), torch.rand(shape[-1], device=device) < 0.8]


CROSS_ENTROPY = Workload(
    "cross entropy", _logits, opweld.cross_entropy, _cross_entropy, (1, 3), _liger_cross_entropy
)
ROTARY = Workload("rotary", _heads, opweld.rotary_embedding, _rotary, (2, 4))
ADAPTIVE = Workload("adaLN", _modulated, opweld.adaptive_layer_norm, _adaptive_norm, (2, 5))
QUANTIZE = Workload(
    "RMSNorm to FP8", partial(_weighted, grad=False), opweld.rms_norm_quantize, _quantized, (1.5,)
)
HEAD = Workload(
    "linear cross entropy",
    _head,
    opweld.linear_cross_entropy,
    lambda x, weight, target: _cross_entropy(x @ weight.T, target),
    (),
    _liger_head,
)
SOFTMAX = Workload(
    "softmax",
    _masked,
    opweld.fused_scale_mask_softmax,
    lambda x, mask: x.masked_fill(~mask, -math.inf).softmax(-1),
    (2, 5),
)
RMS_NORM = Workload("RMSNorm", _weighted, opweld.fused_rms_norm, _rms_norm, (2, 5))

JOBS: list[tuple[Workload, Shape]] = [
    (CROSS_ENTROPY, (8192, 128256)),
    (CROSS_ENTROPY, (16384, 50257)),
    (ROTARY, (4, 4096, 32, 128)),
    (ROTARY, (8, 4096, 32, 64)),
    (ADAPTIVE, (8, 4096, 3072)),
    (ADAPTIVE, (64, 1024, 1152)),
    (ADAPTIVE, (1024, 64, 1152)),
    (QUANTIZE, (32768, 4096)),
    (QUANTIZE, (131072, 1152)),
    (HEAD, (16384, 2048, 128256)),
    *((op, (2**28 // width, width)) for op in (SOFTMAX, RMS_NORM) for width in (65536, 262144)),
]


def measure(
    peers: Sequence[str], jobs: Sequence[tuple[Workload, Shape]] = JOBS, device: str = "cuda"
) -> list[dict[str, Any]]:
    """Times are [forward, forward + backward] in microseconds, or the first alone."""
    bandwidth, rows = timing.copy_bytes_per_microsecond(), []
    for workload, shape in jobs:
        error = _check(workload, workload.make((min(shape[0], _CHECKED_ROWS), *shape[1:]), device))
        inputs = workload.make(shape, device)
        floor = [moves * inputs[0].nbytes / bandwidth for moves in workload.moves]
        row = {"op": workload.name, "shape": list(shape), "error": error, "floor": floor}
        functions = implementations(workload.ours, workload.plain, peers)
        if "Liger" in peers and workload.liger:  # Last, as it overwrites the logits.
            functions["Liger"] = workload.liger
        dy = torch.randn_like(workload.ours(*inputs)) if inputs[0].requires_grad else None
        times, peaks = {}, {}
        for name, function in functions.items():
            steps: list[Callable[[], object]] = [partial(function, *inputs)]
            steps += [] if dy is None else [partial(forward_and_backward, function, inputs, dy)]
            # Liger's losses read a count on the host, which no graph can hold.
            clock = timing.eager_microseconds if name == "Liger" else timing.gpu_microseconds
            times[name], peaks[name] = [*map(clock, steps)], peak_bytes(steps[-1])
        rows.append(row | {"times": times, "peak": peaks})
    return rows


def _check(workload: Workload, inputs: list[Tensor]) -> float:
    """The worst relative error against float64. Too large a one stops the run."""
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    if inputs[0].requires_grad:
        dy = torch.randn_like(workload.ours(*inputs))
        got = forward_and_backward(workload.ours, inputs, dy)
        want = forward_and_backward(workload.plain, wide, dy.double())
    else:
        got = [x.double() for x in workload.ours(*inputs)]
        want = [x.double() for x in workload.plain(*wide)]
    errors = relative_errors(got, want)
    if not all(error <= _TOLERANCE for error in errors):
        raise AssertionError(f"{workload.name}: relative errors of {errors}")
    return max(errors)


def markdown(rows: Sequence[Any]) -> str:
    peers = [*dict.fromkeys(name for row in rows for name in row["times"])][1:]

    def cells(row: Any) -> list[str]:
        times = row["times"]
        ours, others = times["opweld"], [times[peer] for peer in peers if peer in times]
        shares = (100 * floor / time for floor, time in zip(row["floor"], ours, strict=False))
        speeds = (min(found) / time for time, *found in zip(ours, *others, strict=True) if found)
        return [
            row["op"],
            report.shape_of(row),
            *map(report.pair, (row["floor"], ours, shares)),
            *(report.pair(times.get(peer, ())) for peer in peers),
            report.pair(speeds, ".2f"),
        ]

    head = ["Op", "Shape", "Floor, µs", "opweld, µs", "Share of floor, %"]
    head += [*(f"{peer}, µs" for peer in peers), "Over the fastest peer"]
    memory = (
        f"Peak memory of {row['op']}, MiB: "
        + ", ".join(f"{name} {peak / 2**20:.0f}" for name, peak in row["peak"].items())
        + "."
        for row in rows
        if not row["floor"]
    )
    return "\n\n".join(["Ops of today's models:", report.table(head, map(cells, rows)), *memory])
