"""Variants of attention and its rarer shapes, beside FlexAttention or PyTorch's best backend."""

from __future__ import annotations

import importlib
import math
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import opweld
from opweld import cli

from . import report, timing
from .compare import forward_and_backward, relative_errors
from .workloads import DTYPE

_EXAMPLES = Path(__file__).parents[1] / "examples" / "attention_variants"
_PLAIN_ERRORS = 2


class Workload(NamedTuple):
    case: str
    shape: tuple[int, int, int, int]
    ours: Callable[..., Any]
    """It takes the queries, keys and values as [B, H, L, D], and then any bias."""
    mask: Callable[..., Tensor] | None = None
    score: Callable[..., Tensor] | None = None
    """Both take the arguments that FlexAttention gives them."""
    backend: SDPBackend | None = None
    """The peer, if that is not FlexAttention."""
    groups: int = 0
    value_width: int = 0
    has_bias: bool = False
    dtype: torch.dtype = DTYPE

    def inputs(self, device: str) -> list[Tensor]:
        batch, heads, length, width = self.shape
        keys = batch, self.groups or heads, length
        shapes = [self.shape, (*keys, width), (*keys, self.value_width or width)]
        shapes += [(1, heads, length, length)] * self.has_bias
        return [torch.randn(s, dtype=self.dtype, device=device).requires_grad_() for s in shapes]


def _causal(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def _window(shape: tuple[int, int, int, int], size: int, groups: int = 0) -> Workload:
    options = {"is_causal": True, "window": (size - 1, 0), "enable_gqa": True}
    ours = partial(opweld.scaled_dot_product_attention, **options)  # type: ignore[arg-type]
    case = f"causal window of {size}" + (f", {groups} key heads" if groups else "")
    return Workload(case, shape, ours, lambda b, h, i, j: (j <= i) & (i - j < size), groups=groups)


def _packed(tokens: int, longest: int, device: str) -> Workload:
    ends, draw = [0], random.Random(0)
    while ends[-1] < tokens:
        ends.append(min(ends[-1] + draw.randint(16, longest), tokens))
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    document = torch.bucketize(torch.arange(tokens, device=device), offsets, right=True)

    def ours(*heads: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in heads)
        out = opweld.varlen_attention(query, key, value, offsets, offsets, 0, 0, is_causal=True)
        return out.transpose(0, 1)[None]

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (document[i] == document[j])

    return Workload(f"packed, causal, lengths 16 to {longest}", (1, 16, tokens, 128), ours, mask)


def workloads(library: Any, device: str, shrink: int = 1) -> Iterator[Workload]:
    """Lengths are divided by `shrink`."""
    attend, long, usual = opweld.scaled_dot_product_attention, 16384 // shrink, 4096 // shrink
    causal, shape = partial(attend, is_causal=True), (4, 16, usual, 128)
    yield _window((1, 16, long, 128), 1024)
    yield _window((1, 16, long, 128), 128)
    yield _window((1, 32, long, 64), 1024, groups=8)
    capped = partial(causal, softcap=50)
    yield Workload(
        "causal, soft cap 50", shape, capped, _causal, lambda s, *_: 50 * (s / 50).tanh()
    )
    yield _packed(long, 2048, device)
    yield _packed(long, 512, device)
    prefix = torch.full((4,), usual // 8, dtype=torch.int32, device=device)
    yield Workload(
        "a formula: a bias by distance, causal with a prefix",
        shape,
        partial(library.prefix_lm, prefix=prefix, decay=0.01),
        lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        lambda s, b, h, i, j: s - 0.01 * (i - j).abs(),
    )
    cudnn, efficient = SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    yield Workload("", (8, 16, usual, 72), attend, backend=cudnn)
    yield Workload("causal", (4, 8, usual, 256), causal, _causal, backend=cudnn)
    wide = Workload("causal, values of 128", (2, 16, usual, 192), causal, _causal, backend=cudnn)
    yield wide._replace(value_width=128)
    yield Workload(
        "a learned bias", (16, 16, 512 // shrink, 64), attend, backend=efficient, has_bias=True
    )
    yield Workload(
        "float32", (8, 16, 1024 // shrink, 64), attend, backend=efficient, dtype=torch.float32
    )


def measure(peers: Sequence[str], device: str = "cuda", shrink: int = 1) -> list[dict[str, Any]]:
    """Times are [forward, forward + backward], in microseconds."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, _EXAMPLES.name)
        package.mkdir()
        shutil.copy(_EXAMPLES / "ops.yaml", package)
        cli.run(["gen", str(package)])
        sys.path.insert(0, folder)
        library = importlib.import_module(package.name)
        sys.path.remove(folder)
        return [_row(workload, peers, device) for workload in workloads(library, device, shrink)]


def _row(workload: Workload, peers: Sequence[str], device: str) -> dict[str, Any]:
    inputs = workload.inputs(device)
    dy = torch.randn_like(workload.ours(*inputs))
    error = _check(workload, inputs, dy)
    functions = {"opweld": workload.ours} | (_peer(workload, device) if peers else {})
    times = {
        name: [
            timing.gpu_microseconds(partial(function, *inputs)),
            timing.gpu_microseconds(partial(forward_and_backward, function, inputs, dy)),
        ]
        for name, function in functions.items()
    }
    print(workload.shape, workload.case, times, file=sys.stderr, flush=True)
    return {"shape": [*workload.shape], "case": workload.case, "error": error, "times": times}


def _peer(workload: Workload, device: str) -> dict[str, Callable[..., Any]]:
    if (backend := workload.backend) is not None:

        def attend(*inputs: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                is_causal = workload.mask is not None
                return functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)  # type: ignore[arg-type, misc]

        return {"cuDNN" if backend == SDPBackend.CUDNN_ATTENTION else "Memory-efficient": attend}
    assert workload.mask is not None
    batch, _, length, _ = workload.shape
    blocks = flex_attention.create_block_mask(workload.mask, batch, None, length, length, device)
    torch.compiler.reset()
    flex = torch.compile(flex_attention.flex_attention, dynamic=False)
    options: dict[str, Any] = {
        "score_mod": workload.score,
        "block_mask": blocks,
        "enable_gqa": bool(workload.groups),
    }
    return {"FlexAttention": partial(flex, **options)}


def _check(workload: Workload, inputs: list[Tensor], dy: Tensor) -> float:
    """The worst relative error of the last head's output, and of its queries' gradient."""
    batch, heads, length, width = workload.shape
    j = torch.arange(length, device=dy.device)
    places = j.new_tensor(batch - 1), j.new_tensor(heads - 1), j[:, None], j

    def plain(query: Tensor, key: Tensor, value: Tensor, bias: Any = 0) -> Tensor:
        scores = query @ key.T / math.sqrt(width) + bias
        scores = workload.score(scores, *places).to(key.dtype) if workload.score else scores
        scores = scores.where(workload.mask(*places), -math.inf) if workload.mask else scores
        return scores.softmax(-1) @ value

    def in_dtype(dtype: torch.dtype) -> list[Tensor]:
        head = [x[-1, -1].detach().to(dtype).requires_grad_() for x in inputs]
        return forward_and_backward(plain, head, dy[-1, -1].to(dtype))[:2]

    exact = in_dtype(torch.float64)
    results = [x[-1, -1] for x in forward_and_backward(workload.ours, inputs, dy)[:2]]
    ours, rounded = (relative_errors(found, exact) for found in (results, in_dtype(dy.dtype)))
    if not all(mine <= _PLAIN_ERRORS * other for mine, other in zip(ours, rounded, strict=True)):
        raise AssertionError(f"{workload.case}: errors of {ours}, against {rounded}")
    return max(ours)


def markdown(rows: Sequence[Any]) -> str:
    def cells(row: Any) -> list[str]:
        (_, ours), (peer, theirs) = [*row["times"].items(), ("", ())][:2]
        speeds = report.pair((a / b for a, b in zip(theirs, ours, strict=False)), ".2f")
        return [
            report.shape_of(row),
            row["case"],
            report.pair(ours),
            peer,
            report.pair(theirs),
            speeds,
        ]

    head = ["B x H x S x D", "Case", "opweld, µs", "Peer", "Its time, µs", "Over its speed"]
    return f"Variants of attention:\n\n{report.table(head, map(cells, rows))}"
