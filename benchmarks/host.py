"""The host's time for a call, beside eager PyTorch's, on tensors too small to keep a GPU busy."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opweld

from .report import pair, table

CHAIN = 16
"""Each call feeds the next, so that a backward pass's fixed cost is shared as it is in a model."""
CHAINS_IN_ROUND = 20
ROUNDS = 15
RATE = 0.1

Step = Callable[[Tensor], Any]


class Workload(NamedTuple):
    name: str
    x: Tensor
    weights: Sequence[Tensor]
    ours: Step
    eager: Step


def _normal(*shape: int, grad: bool = True) -> Tensor:
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 8).requires_grad_(grad)


def _row_ops() -> Iterator[Workload]:
    x, y, scale, bias = _normal(8, 128), _normal(8, 128), _normal(128), _normal(128)
    mask, fixed = torch.rand(8, 128, device="cuda") < 0.9, scale.detach()
    hidden = ~mask
    yield Workload(
        "RMSNorm, no gradient",
        x.detach(),
        (),
        lambda x: opweld.fused_rms_norm(x, fixed),
        lambda x: F.rms_norm(x, (128,), fixed, 1e-6),
    )
    yield Workload(
        "RMSNorm",
        x,
        [scale],
        lambda x: opweld.fused_rms_norm(x, scale),
        lambda x: F.rms_norm(x, (128,), scale, 1e-6),
    )
    yield Workload("SwiGLU", x, [y], lambda x: opweld.fused_swiglu(x, y), lambda x: F.silu(x) * y)
    yield Workload(
        "dropout + add",
        x,
        [y],
        lambda x: opweld.fused_dropout_add(x, y, RATE),
        lambda x: F.dropout(x, RATE) + y,
    )
    yield Workload(
        "skip_layernorm",
        x,
        [y, scale, bias],
        lambda x: opweld.skip_layernorm(x, y, scale, bias),
        lambda x: F.layer_norm(x + y, (128,), scale, bias),
    )
    yield Workload(
        "softmax",
        x,
        [],
        lambda x: opweld.fused_scale_mask_softmax(x, mask, scale=0.125),
        lambda x: (x * 0.125).masked_fill(hidden, -torch.inf).softmax(-1),
    )
    yield Workload(
        "bias + GELU + dropout",
        x,
        [bias],
        lambda x: opweld.fused_dropout_act_bias(x, bias, dropout_rate=RATE),
        lambda x: F.dropout(F.gelu(x + bias), RATE),
    )
    yield Workload(
        "bias + dropout + residual + LayerNorm",
        x,
        [y, scale, bias],
        lambda x: opweld.fused_bias_dropout_residual_layer_norm(x, y, bias, scale, bias, RATE),
        lambda x: F.layer_norm(y + F.dropout(x + bias, RATE), (128,), scale, bias),
    )


def _attention_and_blocks() -> Iterator[Workload]:
    query, key, value = (_normal(1, 4, 64, 64) for _ in range(3))
    yield Workload(
        "Causal attention, 1 x 4 x 64 x 64",
        query,
        [key, value],
        lambda x: opweld.scaled_dot_product_attention(x, key, value, is_causal=True),
        lambda x: F.scaled_dot_product_attention(x, key, value, is_causal=True),
    )
    x, scale, shift, out_bias = _normal(2, 8, 64), _normal(64), _normal(64), _normal(64)
    up, up_bias, down = _normal(64, 256), _normal(256), _normal(256, 64)
    up_linear, down_linear = (
        weight.detach().T.contiguous().requires_grad_() for weight in (up, down)
    )

    def leave(x: Tensor, h: Tensor, weight: Tensor) -> Tensor:
        return F.layer_norm(x + F.dropout(F.linear(h, weight, out_bias), RATE), (64,), scale, shift)

    yield Workload(
        "fused_feedforward, 2 x 8 x 64",
        x,
        [up, down, up_linear, down_linear, up_bias, out_bias, scale, shift],
        lambda x: opweld.fused_feedforward(
            x, up, down, up_bias, out_bias, None, None, scale, shift, RATE, RATE, "gelu"
        ),
        lambda x: leave(x, F.dropout(F.gelu(F.linear(x, up_linear, up_bias)), RATE), down_linear),
    )
    qkv, qkv_bias, out = _normal(3, 1, 64, 64), _normal(3, 1, 64), _normal(64, 64)
    qkv_linear, flat_bias = _normal(192, 64), _normal(192)

    def attend(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, qkv_linear, flat_bias).view(2, 8, 3, 1, 64).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(q, k, v, dropout_p=RATE)
        return leave(x, h.transpose(1, 2).reshape(2, 8, 64), out)

    yield Workload(
        "fused_attention, 2 x 8 x 64",
        x,
        [qkv, qkv_bias, qkv_linear, flat_bias, out, out_bias, scale, shift],
        lambda x: opweld.fused_attention(
            x,
            qkv,
            out,
            ln_scale=scale,
            ln_bias=shift,
            qkv_bias=qkv_bias,
            linear_bias=out_bias,
            dropout_rate=RATE,
            attn_dropout_rate=RATE,
        ),
        attend,
    )


def _new_sizes() -> Iterator[Workload]:
    """Each implementation counts its own sizes, and so meets none twice."""
    longest = (ROUNDS + 1) * CHAINS_IN_ROUND * CHAIN + 1
    rows, scale = _normal(longest, 128, grad=False), _normal(128, grad=False)
    query = _normal(1, 8, 1, 64, grad=False)
    keys, values = (_normal(1, 8, longest, 64, grad=False) for _ in range(2))

    def decoding(attention: Callable[..., Tensor]) -> Step:
        lengths = itertools.count(1)
        return lambda x: attention(x, keys[:, :, : (n := next(lengths))], values[:, :, :n])

    def growing(norm: Step) -> Step:
        lengths = itertools.count(1)
        return lambda _: norm(rows[: next(lengths)])

    yield Workload(
        "Decoding, one more key each call",
        query,
        (),
        decoding(opweld.scaled_dot_product_attention),
        decoding(F.scaled_dot_product_attention),
    )
    yield Workload(
        "RMSNorm, one more row each call",
        rows,
        (),
        growing(lambda x: opweld.fused_rms_norm(x, scale)),
        growing(lambda x: F.rms_norm(x, (128,), scale, 1e-6)),
    )


def _round(workload: Workload, step: Step, backward: bool) -> float:
    leaves, dy = [workload.x, *workload.weights], torch.ones_like(workload.x)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CHAINS_IN_ROUND):
        y = workload.x
        for _ in range(CHAIN):
            y = step(y)
        if backward:
            torch.autograd.grad(y, leaves, dy, allow_unused=True)
    return 1e6 * (time.perf_counter() - start) / (CHAINS_IN_ROUND * CHAIN)


def _measure(workload: Workload) -> dict[str, Any]:
    """The median of each one's rounds. They take turns, so that drift falls on both alike."""
    steps = {"opweld": workload.ours, "eager": workload.eager}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for backward in (False, True) if workload.x.requires_grad else (False,):
        rounds = [
            [_round(workload, step, backward) for step in steps.values()] for _ in range(ROUNDS + 1)
        ]
        for name, column in zip(steps, zip(*rounds[1:], strict=True), strict=True):
            times[name].append(statistics.median(column))
    return {"call": workload.name, "times_us": times}


def measure(peers: Sequence[str]) -> list[dict[str, Any]]:
    """The peer is always eager PyTorch."""
    rows = [*map(_measure, (*_row_ops(), *_attention_and_blocks()))]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would plan anew for each length.
        return [*rows, *map(_measure, _new_sizes())]


def markdown(rows: list[dict[str, Any]]) -> str:
    body = []
    for row in rows:
        ours, eager = row["times_us"]["opweld"], row["times_us"]["eager"]
        speeds = [b / a for a, b in zip(ours, eager, strict=True)]
        body.append([row["call"], pair(ours, ".1f"), pair(eager, ".1f"), pair(speeds, ".2f")])
    return table(["Call", "opweld, µs", "Eager PyTorch, µs", "Over eager's speed"], body)
