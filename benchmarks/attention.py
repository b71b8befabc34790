"""Attention, on each of our tensor-core backends, beside cuDNN and FlashAttention-2."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import opweld
from opweld.kernels.attention.dropout import keep_mask

from . import report, timing
from .compare import forward_and_backward, relative_errors
from .workloads import DTYPE, RATE

_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_PLAIN_ERRORS = 2
"""How many times the error of a plain implementation against float64 opweld's may be."""


class Workload(NamedTuple):
    shape: tuple[int, int, int, int]
    causal: bool = False
    rate: float = 0.0
    padded: bool = False
    dtype: torch.dtype = DTYPE
    cache: tuple[int, int] | None = None
    """For decoding, which has no backward: the heads and the length of the keys."""

    @property
    def case(self) -> str:
        features = {
            "float16": self.dtype == torch.float16,
            "causal": self.causal,
            "padding mask": self.padded,
            "dropout": self.rate > 0,
        }
        words = [word for word, applies in features.items() if applies]
        if self.cache:
            words.append(f"decoding, {self.cache[1]} keys in {self.cache[0]} heads")
        return ", ".join(words)

    def make_inputs(self, device: str) -> tuple[list[Tensor], dict[str, Any]]:
        batch, heads, length, width = self.shape
        keys = (batch, *(self.cache or (heads, length)), width)
        tensors = [
            torch.randn(shape, dtype=self.dtype, device=device, requires_grad=not self.cache)
            for shape in (self.shape, keys, keys)
        ]
        options = {"dropout_p": self.rate, "is_causal": self.causal, "enable_gqa": bool(self.cache)}
        lengths = torch.randint(length // 2, length + 1, (batch, 1, 1, 1))
        mask = (torch.arange(length) < lengths).to(device) if self.padded else None
        return tensors, {**options, "attn_mask": mask}


WORKLOADS = [
    Workload((32, 8, 128, 64), dtype=torch.float16),
    Workload((32, 16, 512, 64)),
    Workload((32, 16, 512, 64), rate=RATE, padded=True),
    Workload((4, 32, 4096, 64), causal=True),
    Workload((4, 16, 4096, 128)),
    Workload((4, 16, 4096, 128), causal=True),
    Workload((4, 16, 4096, 128), causal=True, rate=RATE),
    Workload((1, 16, 16384, 128), causal=True),
    Workload((16, 32, 1, 128), cache=(8, 8192)),
    Workload((1, 32, 1, 128), cache=(8, 8192)),
    Workload((1, 32, 1, 128), cache=(8, 65536)),
]


def measure(
    peers: Sequence[str], workloads: Sequence[Workload] = WORKLOADS, device: str = "cuda"
) -> list[Any]:
    """A row for each workload. Times are [forward, forward + backward], in microseconds."""
    rows = []
    for workload in workloads:
        tensors, options = workload.make_inputs(device)
        dy = torch.randn_like(tensors[0])
        attend = partial(opweld.scaled_dot_product_attention, **options)
        auto = opweld.explain(attend.func, *tensors, **options).kernel or "auto"
        times, errors = {}, {}
        for backend in _our_backends(device):
            errors[backend] = _check(partial(attend, backend=backend), tensors, options, dy)
            times[backend] = _times(partial(attend, backend=backend), tensors, dy)
        for name, kernel in _PEERS.items() if peers else ():
            if not (workload.padded and kernel == SDPBackend.FLASH_ATTENTION):  # It takes no mask.
                theirs = partial(torch.nn.functional.scaled_dot_product_attention, **options)
                with sdpa_kernel(kernel):
                    times[name] = _times(theirs, tensors, dy)
        shape = list(workload.shape)
        rows.append(
            {"shape": shape, "case": workload.case, "auto": auto, "errors": errors, "times": times}
        )
        print(shape, workload.case, times, file=sys.stderr, flush=True)
    return rows


def markdown(rows: Sequence[Any]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["times"]))
    compared = [name for name in names if name in _PEERS]

    def cells(row: Any) -> list[str]:
        times, ours = row["times"], row["times"][row["auto"]]
        spent = [report.pair(times.get(name, ()), ".1f") for name in names]
        ratios = (zip(times.get(name, ()), ours, strict=False) for name in compared)
        speedups = [report.pair((a / b for a, b in pairs), ".2f") for pairs in ratios]
        return [report.shape_of(row), row["case"], *spent, row["auto"], *speedups]

    head = ["B x H x S x D", "Case", *(f"{name}, µs" for name in names), "`auto` takes"]
    head += [f"Its speed over {name}" for name in compared]
    return f"Attention:\n\n{report.table(head, map(cells, rows))}"


def _our_backends(device: str) -> list[str]:
    if device == "cpu":
        return ["auto"]
    return ["flash", "hopper"] if torch.cuda.get_device_capability() == (9, 0) else ["flash"]


def _times(function: Callable[..., Tensor], tensors: list[Tensor], dy: Tensor) -> list[float]:
    times = [timing.gpu_microseconds(partial(function, *tensors))]
    if tensors[0].requires_grad:
        times.append(timing.gpu_microseconds(partial(forward_and_backward, function, tensors, dy)))
    return times


def _check(
    attend: Callable[..., Tensor], tensors: list[Tensor], options: dict[str, Any], dy: Tensor
) -> float:
    """The worst relative error in the last head. Too large a one stops the run."""
    state, rate = opweld.RandomState(seed=1), options["dropout_p"]
    heads, queries, keys = math.prod(dy.shape[:2]), dy.shape[2], tensors[1].shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=dy.device)
    visible = visible.tril() if options["is_causal"] else visible
    visible &= True if options["attn_mask"] is None else options["attn_mask"][-1, 0]
    keep = torch.tensor(True)
    if rate:
        kept = keep_mask(state, rate, range(heads - 1, heads), range(queries), queries, keys)
        keep = torch.tensor(kept[0], device=dy.device)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = torch.where(visible, query @ key.T / math.sqrt(key.shape[1]), -math.inf)
        return scores.softmax(-1) * keep / (1 - rate) @ value

    def in_dtype(dtype: torch.dtype) -> list[Tensor]:
        head = [t[-1, -1].detach().to(dtype).requires_grad_(t.requires_grad) for t in tensors]
        return forward_and_backward(plain, head, dy[-1, -1].to(dtype))

    exact = in_dtype(torch.float64)
    results = [
        result[-1, -1]
        for result in forward_and_backward(partial(attend, generator=state), tensors, dy)
    ]
    ours, rounded = (relative_errors(found, exact) for found in (results, in_dtype(dy.dtype)))
    if not all(mine <= _PLAIN_ERRORS * other for mine, other in zip(ours, rounded, strict=True)):
        raise AssertionError(f"attention {list(dy.shape)}: errors of {ours}, against {rounded}")
    return max(ours)
