"""The Transformer blocks of BERT-large: post-norm, with a padding mask, GELU and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import opweld

from . import report, timing
from .compare import forward_and_backward, implementations, peak_bytes, relative_errors
from .workloads import DTYPE, RATE, torch_layer_norm

_PLAIN_ERRORS = 2
"""How many times eager PyTorch's error against float64 opweld's may be."""

Inputs = dict[str, Tensor]


class Sizes(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    hidden: int


BERT_LARGE = Sizes(32, 512, 1024, 16, 4096)


@dataclass(frozen=True)
class Block:
    op: Callable[..., Any]
    shapes: Callable[[Sizes], dict[str, tuple[int, ...]]]
    options: Callable[[float], dict[str, Any]]
    """The op's attributes, for a dropout rate."""
    plain: Callable[..., Tensor]
    """Takes the rate, and the inputs by name."""

    def ours(self, rate: float, **inputs: Any) -> Tensor:
        return self.op(**inputs, **self.options(rate))

    def make_inputs(self, sizes: Sizes, device: str) -> Inputs:
        inputs = {}
        for name, shape in {"x": sizes[:3], **self.shapes(sizes)}.items():
            scale = 1 / math.sqrt(sizes.width) if name.endswith("weight") else 1
            inputs[name] = (scale * torch.randn(shape, device=device)).to(DTYPE).requires_grad_()
        if self.op is opweld.fused_attention:
            lengths = torch.randint(sizes.length // 2, sizes.length + 1, (sizes.batch, 1, 1, 1))
            inputs["attn_mask"] = (torch.arange(sizes.length) < lengths).to(device)
        return inputs


def _attention(
    rate: float,
    x: Tensor,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor,
    ln_scale: Tensor,
    ln_bias: Tensor,
    attn_mask: Tensor,
) -> Tensor:
    qkv = functional.linear(x, qkv_weight.flatten(0, 2), qkv_bias.flatten())
    q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(-1, qkv_bias.shape).unbind(2))
    h = functional.scaled_dot_product_attention(q, k, v, attn_mask, rate)
    h = functional.linear(h.transpose(1, 2).flatten(2), linear_weight.T, linear_bias)
    return torch_layer_norm(x + functional.dropout(h, rate), ln_scale, ln_bias)


def _feedforward(
    rate: float,
    x: Tensor,
    linear1_weight: Tensor,
    linear1_bias: Tensor,
    linear2_weight: Tensor,
    linear2_bias: Tensor,
    ln2_scale: Tensor,
    ln2_bias: Tensor,
) -> Tensor:
    h = functional.gelu(functional.linear(x, linear1_weight.T, linear1_bias))
    h = functional.linear(functional.dropout(h, rate), linear2_weight.T, linear2_bias)
    return torch_layer_norm(x + functional.dropout(h, rate), ln2_scale, ln2_bias)


BLOCKS = [
    Block(
        opweld.fused_attention,
        lambda s: {
            "qkv_weight": (3, s.heads, s.width // s.heads, s.width),
            "qkv_bias": (3, s.heads, s.width // s.heads),
            "linear_weight": (s.width, s.width),
            **dict.fromkeys(["linear_bias", "ln_scale", "ln_bias"], (s.width,)),
        },
        lambda rate: {"dropout_rate": rate, "attn_dropout_rate": rate},
        _attention,
    ),
    Block(
        opweld.fused_feedforward,
        lambda s: {
            "linear1_weight": (s.width, s.hidden),
            "linear1_bias": (s.hidden,),
            "linear2_weight": (s.hidden, s.width),
            **dict.fromkeys(["linear2_bias", "ln2_scale", "ln2_bias"], (s.width,)),
        },
        lambda rate: {"dropout1_rate": rate, "dropout2_rate": rate, "activation": "gelu"},
        _feedforward,
    ),
]


def measure(peers: Sequence[str], sizes: Sizes = BERT_LARGE, device: str = "cuda") -> list[Any]:
    """A row for each block. Times are [forward, forward + backward], in microseconds."""
    rows = []
    for block in BLOCKS:
        inputs = block.make_inputs(sizes, device)
        dy = torch.randn_like(inputs["x"])
        error, times, peaks = _check(block, inputs, dy), {}, {}
        for name, takes_rate in implementations(block.ours, block.plain, peers).items():
            function = partial(takes_rate, RATE)
            step = partial(forward_and_backward, function, inputs, dy)
            forward = partial(function, **inputs)
            times[name] = [timing.gpu_microseconds(forward), timing.gpu_microseconds(step)]
            peaks[name] = peak_bytes(step)
        times["opweld, CuPy"], peaks["opweld, CuPy"] = _from_cupy(block, inputs, dy)
        shape = list(sizes[:3])
        rows.append(
            {"op": block.op.__name__, "shape": shape, "error": error, "times": times, "peak": peaks}
        )
    return rows


def markdown(rows: Sequence[Any]) -> str:
    def cells(row: Any, name: str) -> list[str]:
        times = row["times"]
        ratios = (mine / ours for mine, ours in zip(times[name], times["opweld"], strict=True))
        peak = f"{row['peak'][name] / 2**20:.0f}"
        return [row["op"], name, report.pair(times[name]), report.pair(ratios, ".2f"), peak]

    head = ["Block", "Run by", "Time, µs", "Over opweld's time", "Peak memory of a step, MiB"]
    body = (cells(row, name) for row in rows for name in row["times"])
    return f"Transformer blocks on {report.shape_of(rows[0])}:\n\n{report.table(head, body)}"


def _check(block: Block, inputs: Inputs, dy: Tensor) -> float:
    """The worst relative error with no dropout. Too large a one stops the run."""
    wide = {
        name: tensor.detach().double().requires_grad_() if tensor.requires_grad else tensor
        for name, tensor in inputs.items()
    }
    exact = forward_and_backward(partial(block.plain, 0.0), wide, dy.double())
    ours, plain = (
        relative_errors(forward_and_backward(partial(function, 0.0), inputs, dy), exact)
        for function in (block.ours, block.plain)
    )
    if not all(mine <= _PLAIN_ERRORS * other for mine, other in zip(ours, plain, strict=True)):
        raise AssertionError(f"{block.op.__name__}: relative errors of {ours}, against {plain}")
    return max(ours)


def _from_cupy(block: Block, inputs: Inputs, dy: Tensor) -> tuple[list[float], int]:
    """The two times and the peak memory, on CuPy's views of the same tensors."""
    import cupy

    from opweld.testing.timing import microseconds

    torch.cuda.synchronize()
    arrays = {name: cupy.from_dlpack(tensor.detach()) for name, tensor in inputs.items()}
    state = opweld.RandomState(0)  # A graph of CuPy's cannot advance a generator.
    forward = partial(opweld.vjp, block.op, **arrays, **block.options(RATE), generator=state)
    grad = cupy.from_dlpack(dy)

    def step() -> object:
        y, pullback = forward()
        return y, pullback(grad)

    times = [microseconds(forward), microseconds(step)]
    pool, in_use = cupy.cuda.MemoryPool(), [0]

    def allocate(size: int) -> Any:
        memory = pool.malloc(size)
        in_use.append(pool.used_bytes())
        return memory

    with cupy.cuda.using_allocator(allocate):
        step()
    cupy.cuda.Device().synchronize()
    return times, max(in_use)
