"""A decoding step, attention over pages, and AdamW over a list, beside PyTorch and the floor."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import opweld

from . import report, timing
from .compare import relative_errors
from .workloads import DTYPE

_EPSILON = 1e-5
_PLAIN_ERRORS = 2


class Decoder(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    groups: int
    cached: int = 1024


class Sizes(NamedTuple):
    decoders: Sequence[Decoder] = Decoder(16, 2048, 8192, 32, 8), Decoder(32, 4096, 14336, 32, 8)
    keys: int = 8192
    bert_width: int = 1024


class Workload(NamedTuple):
    name: str
    bytes: int
    """What it must read and write."""
    ours: Callable[[], object]
    peer: Callable[[], Callable[[], object]]
    """It makes the peer's call."""
    by_the_hosts_clock: bool = False


def _layer(x: Tensor, tables: Tensor, cache: Tensor, *weights: Tensor) -> Tensor:
    """The new token goes into the cache's last slot."""
    norm, qkv, out, ffn_norm, up, down = weights
    groups = cache.shape[2]
    h = functional.rms_norm(x, norm.shape, norm, _EPSILON)
    heads = functional.linear(h, qkv.flatten(0, 1)).view(len(x), -1, 1, qkv.shape[1])
    first, second = heads[:, :-groups].chunk(2, -1)
    turned = heads[:, :-groups] * tables[0] + torch.cat([-second, first], -1) * tables[1]
    cache[:, :, :, -1:] = torch.stack([turned[:, -groups:].to(x.dtype), heads[:, -groups:]])
    query = turned[:, :-groups].to(x.dtype)
    h = functional.scaled_dot_product_attention(query, cache[0], cache[1], enable_gqa=True)
    x = x + h.reshape(len(x), 1, -1) @ out
    gate, value = (functional.rms_norm(x, norm.shape, ffn_norm, _EPSILON) @ up).chunk(2, -1)
    return x + (functional.silu(gate) * value) @ down


def _step(model: Decoder, batch: int, device: str) -> Workload:
    width, size = model.width, model.width // model.heads

    def each(*shape: int, scale: float = width**-0.5) -> list[Tensor]:
        return [scale * torch.randn(shape, device=device, dtype=DTYPE) for _ in range(model.layers)]

    # As in a checkpoint, each output's weights lie side by side.
    weights = [
        each(width, scale=1),
        each(model.heads + 2 * model.groups, size, width),
        [weight.T for weight in each(width, width)],
        each(width, scale=1),
        [weight.T for weight in each(2 * model.hidden, width)],
        [weight.T for weight in each(width, model.hidden, scale=model.hidden**-0.5)],
    ]
    caches = each(2, batch, model.groups, model.cached + 1, size, scale=1)
    x = torch.randn(batch, 1, width, device=device, dtype=DTYPE)
    angles = torch.randn(batch, 1, 1, size // 2, device=device).repeat(1, 1, 1, 2)
    tables = torch.stack([angles.cos(), angles.sin()])
    stack: Any = opweld.fused_multi_transformer
    ours = partial(
        stack,
        x,
        *(part for weight in weights for part in (weight, None)),
        epsilon=_EPSILON,
        cache_kvs=caches,
        time_step=torch.tensor([model.cached], dtype=torch.int32, device=device),
        rotary_embs=tables,
        rotary_emb_dims=1,
        use_neox_rotary_style=True,
        norm_type="rmsnorm",
        activation="swiglu",
        gqa_group_size=model.groups,
    )

    def plain(layer: Callable[..., Tensor] = _layer, dtype: torch.dtype = DTYPE) -> Tensor:
        h = x.to(dtype)
        for own in zip(caches, *weights, strict=True):
            h = layer(h, tables, *(tensor.to(dtype) for tensor in own))
        return h

    name = f"A decoding step of {model.layers} layers of width {width}, batch {batch}"
    _check(name, ours()[0], plain(), plain(dtype=torch.float64))
    read = sum(tensor.nbytes for tensors in (caches, *weights) for tensor in tensors)
    return Workload(name, read, ours, lambda: partial(plain, torch.compile(_layer, dynamic=False)))


def _paged(keys: int, page: int, groups: int, device: str) -> Workload:
    """The peer reads a dense cache."""
    query = torch.randn(16, 32, 1, 128, device=device, dtype=DTYPE)
    dense = torch.randn(2, 16, groups, keys, 128, device=device, dtype=DTYPE)
    table = torch.randperm(16 * keys // page, device=device)
    pages = dense.transpose(2, 3).reshape(2, -1, page, groups, 128)[:, table.argsort()]
    lengths = torch.full((16,), keys, dtype=torch.int32, device=device)
    given = query.transpose(1, 2), pages[0], pages[1], lengths, table.int().view(16, -1)
    ours = partial(opweld.paged_attention, *given)
    attend: Any = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    name = f"Paged attention, 16 x 32 x 1 x 128, {groups} key heads, pages of {page}"
    last = query[-1:], *dense[:, -1:]
    _check(name, ours()[-1:].transpose(1, 2), attend(*last), attend(*(x.double() for x in last)))
    return Workload(name, dense.nbytes, ours, lambda: partial(attend, query, *dense))


def _adamw(width: int, device: str) -> Workload:
    products = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    shapes = [*products, *(shape[:1] for shape in products), (width,), (width,)] * 24
    params, grads = ([torch.randn(shape, device=device) for shape in shapes] for _ in range(2))
    first, second = ([*map(torch.zeros_like, params)] for _ in range(2))
    step, lr = torch.tensor([1, 1e-3], device=device)
    leaves = [*map(torch.clone, params)]
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = grad
    optimizer = torch.optim.AdamW(leaves, 1e-3, fused=True)
    ours = partial(opweld.fused_adamw, params, grads, first, second, step, lr)
    optimizer.step()
    torch.testing.assert_close(ours()[0], leaves)
    moved = 7 * sum(param.nbytes for param in params)
    name = f"AdamW on {len(params)} float32 tensors, by the host's clock"
    return Workload(name, moved, ours, lambda: optimizer.step, True)


def _check(name: str, ours: Tensor, plain: Tensor, exact: Tensor) -> None:
    mine, theirs = relative_errors([ours, plain], [exact, exact])
    if not mine <= _PLAIN_ERRORS * theirs:
        raise AssertionError(f"{name}: an error of {mine}, against {theirs}")


def workloads(sizes: Sizes, device: str) -> Iterator[Workload]:
    for model in sizes.decoders:
        for batch in (1, 32):
            yield _step(model, batch, device)
    for page, groups in [(16, 8), (256, 8), (16, 1), (16, 32)]:
        yield _paged(sizes.keys, min(page, sizes.keys), groups, device)
    yield _adamw(sizes.bert_width, device)


@torch.no_grad()
def measure(
    peers: Sequence[str], sizes: Sizes | None = None, device: str = "cuda"
) -> list[dict[str, Any]]:
    """Times are in microseconds."""
    bandwidth, rows = timing.copy_bytes_per_microsecond(), []
    for work in workloads(sizes or Sizes(), device):
        clock = timing.wall_microseconds if work.by_the_hosts_clock else timing.gpu_microseconds
        row = {"name": work.name, "floor": work.bytes / bandwidth, "opweld": clock(work.ours)}
        rows.append(row | ({"peer": clock(work.peer())} if peers else {}))
        print(rows[-1], file=sys.stderr, flush=True)
    return rows


def markdown(rows: Sequence[Any]) -> str:
    def cells(row: Any) -> list[str]:
        floor, ours, peer = row["floor"], row["opweld"], row.get("peer")
        compared = [f"{peer:.0f}", f"{peer / ours:.2f}"] if peer else ["", ""]
        return [row["name"], f"{floor:.0f}", f"{ours:.0f}", f"{100 * floor / ours:.0f}", *compared]

    head = ["Workload", "Floor, µs", "opweld, µs", "Share of floor, %", "PyTorch, µs"]
    return f"Decoding and lists:\n\n{report.table([*head, 'Over its speed'], map(cells, rows))}"
