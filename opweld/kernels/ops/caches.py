"""The plans and references of the ops that put new tokens into a cache."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.arguments import Arguments, Axes, Divisor
from ...runtime.cpu import as_given
from ...runtime.plan import VECTOR_BYTES, Call, Launch, Operand, Plan
from ...runtime.rules import cdiv
from ..arrays import Floats
from ..tiles import WARP

SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256
_RUN_BYTES = 4096
_PREFETCHED_BYTES = 8 << 20
"""About what the memory delivers while the tokens are rotated and attention starts."""

Integers = NDArray[np.int32]


def _plan(
    call: Call, threads: int, arguments: Arguments, *declarations: str, waits_itself: bool = False
) -> Plan:
    """The kernel follows the strides of every input, so that a cache is never copied."""
    strides: Arguments = {
        name: [
            {"stride": 0 if size == 1 else step}
            for size, step in zip(x.shape, x.strides, strict=True)
        ]
        for name, x in call.inputs.items()
    }
    return Plan(
        SOURCE,
        (Launch(call.op, cdiv(threads, _THREADS), _THREADS, waits_itself=waits_itself),)
        if threads
        else (),
        declarations=declarations,
        arguments={**strides, **arguments},
        writes=dict.fromkeys(call.inplace, "strided"),
    )


def append_plan(call: Call) -> Plan:
    sizes, inputs = call.symbols, call.inputs
    vector = VECTOR_BYTES // inputs["key"].dtype.itemsize
    moved = (inputs[name] for name in ("key_cache", "value_cache", "key", "value"))
    vector = vector if all(_is_in_vectors(operand, vector) for operand in moved) else 1
    vectors = (sizes["D"] + sizes["Dv"]) // vector
    return _plan(
        call,
        sizes["B"] * sizes["L"] * sizes["G"] * vectors,
        {"vectors": Divisor(vectors), "slots": sizes["S"]},
        f"static constexpr int kVector = {vector};",
    )


def _is_in_vectors(operand: Operand, vector: int) -> bool:
    *outer, (width, step) = zip(operand.shape, operand.strides, strict=True)
    in_step = all(size == 1 or stride % vector == 0 for size, stride in outer)
    return in_step and step == 1 and width % vector == 0 and not operand.misalignment


def places(
    op: str, cache: NDArray[Any], block_table: Integers | None, sequence: int, slots: range
) -> tuple[Any, Any]:
    """The page of each of a sequence's slots, and its row there."""
    if block_table is None:
        return sequence, slice(slots.start, slots.stop)
    columns, rows = np.divmod(np.arange(slots.start, slots.stop), cache.shape[1])
    pages = block_table[sequence, columns]
    for column in columns[(pages < 0) | (pages >= len(cache))][:1]:
        raise ValueError(
            f"{op}: `block_table[{sequence}, {column}]` must name one of the cache's "
            f"{len(cache)} pages, got {block_table[sequence, column]}"
        )
    return pages, rows


def slot_count(cache: NDArray[Any], block_table: Integers | None) -> int:
    return int(cache.shape[1] * (1 if block_table is None else block_table.shape[1]))


@as_given("key_cache", "value_cache", "key", "value")
def append_reference(
    key_cache: Floats,
    value_cache: Floats,
    key: Floats,
    value: Floats,
    positions: Integers,
    block_table: Integers | None,
) -> tuple[Floats, Floats]:
    tokens, slots, found = key.shape[1], slot_count(key_cache, block_table), []
    for b, first in enumerate(positions.tolist()):
        if not 0 <= first <= slots - tokens:
            raise ValueError(
                f"append_kv: `positions[{b}]` must leave room for {tokens} tokens in a "
                f"sequence's {slots} slots, got {first}"
            )
        found.append(places("append_kv", key_cache, block_table, b, range(first, first + tokens)))
    for b, place in enumerate(found):
        key_cache[place], value_cache[place] = key[b], value[b]
    return key_cache, value_cache


def slots_plan(call: Call) -> Plan:
    tokens = max(call.symbols["L"], 1)
    return _plan(call, call.symbols["B"] * tokens, {"tokens": Divisor(tokens)})


@as_given("x")
def slots_reference(
    x: Floats, time_step: Integers | None, seq_lens: Integers | None, slots: int
) -> Mapping[str, Any]:
    batch, tokens, _ = x.shape
    first, count = np.zeros(batch, np.int64), np.full(batch, tokens, np.int64)
    if seq_lens is not None and time_step is not None:
        first, count = first + seq_lens, count * (seq_lens != 0)
    elif seq_lens is not None:
        count[:] = seq_lens
    elif time_step is not None:
        first += time_step
    for b in np.flatnonzero((first < 0) | (count < 0) | (count > tokens) | (first + count > slots)):
        name = "time_step" if seq_lens is None else f"seq_lens[{b}]"
        most = min(tokens, slots) if time_step is None else slots - tokens
        raise ValueError(
            f"token_slots: `{name}` must be from 0 to {most}, for {tokens} tokens and {slots} "
            f"slots in the cache and the mask, got {count[b] if time_step is None else first[b]}"
        )
    is_real = np.arange(tokens) < count[:, None]
    return {"positions": first, "lengths": first + count, "is_real": is_real}


def _gap(width: int, rotary_emb_dims: int, use_neox_rotary_style: bool) -> int:
    """How far apart two columns lie that are turned together."""
    return width // (2 * rotary_emb_dims) if rotary_emb_dims and use_neox_rotary_style else 1


def rotate_plan(call: Call) -> Plan:
    (batch, tokens, terms, count, width), given = call.inputs["qkv"].shape, call.attributes
    gap = _gap(width, given["rotary_emb_dims"], given["use_neox_rotary_style"])
    cache, threads = call.inputs.get("cache_kv"), batch * tokens * count * width
    arguments: Arguments = {"gap": Divisor(gap), "slots": cache.shape[3] if cache else 0}
    if cache:
        # Each warp asks for one run at most. A prefill attends to `kv`, and not to the cache.
        runs = 0 if given["return_kv"] else min(threads // WARP, _PREFETCHED_BYTES // _RUN_BYTES)
        arguments = {**arguments, "ahead": _first_slots(cache, runs)}
    turns = given["rotary_emb_dims"] > 0
    declaration = f"static constexpr int kTerms = {int(terms)}, kTurns = {int(turns)};"
    return _plan(call, threads, arguments, declaration, waits_itself=True)


def _first_slots(cache: Operand, most_runs: int) -> Arguments:
    """The runs of memory that hold the first slots of every head."""
    *heads, slots, width = cache.shape
    itemsize, count = cache.dtype.itemsize, math.prod(heads)
    pieces = 0
    if count and cache.strides[3] == width and _is_in_vectors(cache, VECTOR_BYTES // itemsize):
        pieces = min(most_runs // count, slots * width * itemsize // _RUN_BYTES)
    axes = (*zip(heads, cache.strides, strict=False), (max(pieces, 1), _RUN_BYTES // itemsize))
    return {"runs": count * pieces, "bytes": _RUN_BYTES, "starts": Axes(axes)}


@as_given("cache_kv")
def rotate_reference(
    qkv: Floats,
    key_heads: int,
    bias: Floats | None,
    rotary_embs: Floats | None,
    cache_kv: Floats | None,
    positions: Integers | None,
    lengths: Integers | None,
    rotary_emb_dims: int,
    use_neox_rotary_style: bool,
) -> Mapping[str, Any]:
    qkv = qkv.sum(2) + (0 if bias is None else bias)
    batch, tokens, count, width = qkv.shape
    turned, value = qkv[:, :, : count - key_heads], qkv[:, :, count - key_heads :]
    if rotary_embs is not None and rotary_emb_dims and qkv.size:
        cos, sin = rotary_embs.transpose(0, 1, 3, 2, 4)
        gap = _gap(width, rotary_emb_dims, use_neox_rotary_style)
        pairs = turned.reshape(*turned.shape[:-1], -1, 2, gap)
        others = np.stack([-pairs[..., 1, :], pairs[..., 0, :]], axis=-2).reshape(turned.shape)
        turned = turned * cos + others * sin
    query, key = np.split(turned, [count - 2 * key_heads], axis=2)
    kv = np.stack([key, value]).swapaxes(2, 3)
    for b in range(batch) if cache_kv is not None else ():
        assert cache_kv is not None
        first, end = 0, cache_kv.shape[3]
        if positions is not None and lengths is not None:
            first, end = int(positions[b]), min(end, int(lengths[b]))
        if first >= 0 and (written := min(end - first, tokens)) > 0:
            cache_kv[:, b, :, first : first + written] = kv[:, b, :, :written]
    return {"query": query, "kv": kv, "cache_kv_out": cache_kv}
