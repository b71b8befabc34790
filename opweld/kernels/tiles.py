"""Choose how threads share out rows. `opweld/tile.cuh` explains the tile.

Every way to cover a row is listed, and the cheapest taken. The weights in the costs come from
sweeps on an H100. What they mostly say is: leave no lane idle, never spill, and keep more than
one row on a multiprocessor, so that one loads while another computes.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from ..runtime.plan import VECTOR_BYTES, Device
from ..runtime.rules import cdiv

WARP = 32

_MAX_THREADS = 1024
_MAX_CHUNKS = 8
_MAX_REGISTERS = 168
_PARTITION_REGISTERS = 16384  # A multiprocessor has four partitions.
_MAX_BLOCKS = 16  # On one multiprocessor, for every supported card.
_NAMED_BARRIERS = 15
_STATIC_SHARED_BYTES = 2048  # The reductions' buffer, and as much again to spare.
_BLOCK_RESERVE = 1024  # The shared memory that the driver keeps for each block.
# Shared memory comes out of L1. Past this, more rows at once cost more than they gain.
_ROOMY_SHARED_BYTES = 194 * 1024
_MAX_STAGED_STORES = 4
_IDLE_WARP_DISCOUNT = 0.2
_SPLIT_CHUNKS = 1280
_ANY_WIDTH_LANES = 256
_ROWS_AHEAD = 128  # About one for each multiprocessor.

Sweep = Literal["resident", "split", "streamed"]


class Work(NamedTuple):
    """What a kernel does to a row."""

    chunks: int
    vector: int
    """The elements in a chunk."""
    ragged: bool
    draws: bool
    """It draws random numbers."""
    held: int
    """The rows' worth of values that it keeps across a reduction; 0 if it has no reduction."""
    sum_bytes: int
    """The room that one chunk's column sums take."""
    weight_bytes: int
    """The room that one chunk's weights take."""
    loaded: int
    """How many inputs it reads a row of."""
    stored: int
    """How many outputs it writes a row of."""
    persistent: bool = False
    """It sums over rows."""
    one_pass: bool = False
    short: bool = False
    """Its chunks have fewer than 16 bytes."""
    heavy: bool = False
    """It has much to do once for each row."""
    sums_by_group: bool = False
    """Each group leaves partial sums of its own, so fewer groups leave less."""


class Tile(NamedTuple):
    lanes: int
    chunks: int
    groups: int
    sweep: Sweep
    blocks_per_multiprocessor: int
    shared_sums: bool = False
    persistent: bool = False
    prefetch: int = 0
    staged: bool = False
    staged_store: bool = False
    trimmed: int = 0
    """Chunks at the tile's end that no row reaches, and that get no shared memory."""

    @property
    def threads(self) -> int:
        return self.lanes * self.groups

    @property
    def slots(self) -> int:
        return self.threads * self.chunks - self.trimmed

    def staged_bytes(self, work: Work) -> int:
        slots = min(self.slots, work.vector * self.lanes * self.chunks)
        return slots * work.weight_bytes * self.staged

    def shared_bytes(self, work: Work) -> int:
        sums = self.slots * work.sum_bytes * self.shared_sums
        staged_stores = self.threads * self.chunks * VECTOR_BYTES * work.stored * self.staged_store
        return self.staged_bytes(work) + staged_stores + sums


_ONE_PASS = Tile(512, 4, 1, "streamed", 2)
"""Two blocks to a multiprocessor, so that one loads while the other ends its row."""
_SHORT_PASS = Tile(256, 4, 1, "streamed", 4)
"""Shorter rows end more often, which takes more blocks to hide."""
_SHORT_PASS_CHUNKS = 8192


@lru_cache(maxsize=1024)
def choose(work: Work, device: Device) -> Tile:
    options = _with_column_sums if work.persistent else _without_column_sums
    across = 1 if work.held else cdiv(work.chunks, _widest_unsplit(work, device))
    share = work._replace(chunks=cdiv(work.chunks, across))
    found = options(share, device, "split" if across > 1 else "resident")
    is_light = work.loaded <= 2 and not (work.draws or work.one_pass)  # Others would spill.
    chunks = 4 if is_light else 2
    streamed = Tile(_MAX_THREADS, chunks, 1, "streamed", 1, persistent=work.persistent)
    if work.one_pass and work.chunks > _ONE_PASS.lanes * _ONE_PASS.chunks and not work.persistent:
        return _SHORT_PASS if work.chunks <= _SHORT_PASS_CHUNKS else _ONE_PASS
    return min(found, default=(0, streamed))[1]


def for_any_width(work: Work, device: Device) -> Tile:
    """One tile for a row of any width, in a kernel that takes each element on its own."""
    threads = min(_threads_with(32 + 8 * max(2, work.loaded)), device.resident_threads)
    return Tile(_ANY_WIDTH_LANES, 2, 1, "split", max(threads // _ANY_WIDTH_LANES, 1))


def blocks_in_shared(device: Device, shared_bytes: int) -> int:
    """How many blocks that each ask for this much shared memory fit on a multiprocessor."""
    return (device.shared_bytes + _BLOCK_RESERVE) // (shared_bytes + _BLOCK_RESERVE)


def share_of_shared(device: Device, blocks: int) -> int:
    """The most shared memory that each of so many blocks on a multiprocessor can ask for."""
    return (device.shared_bytes + _BLOCK_RESERVE) // blocks - _BLOCK_RESERVE


def _widest_unsplit(work: Work, device: Device) -> int:
    if not work.sum_bytes:
        return _SPLIT_CHUNKS
    room = device.shared_bytes - _STATIC_SHARED_BYTES
    return min(2 * _SPLIT_CHUNKS, room // (2 * work.sum_bytes))


def _without_column_sums(work: Work, device: Device, sweep: Sweep) -> Iterator[tuple[float, Tile]]:
    """Small blocks, one pass each: the hardware balances them better than a loop can."""
    # More chunks share out a thread's set-up, where it has some; fewer keep more threads loading.
    has_set_up = work.draws or work.ragged or work.short or work.heavy
    preferred = (4 if work.held <= 1 and has_set_up else 2) + work.ragged
    for lanes, chunks, cost in _covers(work):
        groups = max(1, 128 // lanes) if lanes <= WARP or not work.held else 1
        registers = 32 + chunks * max(8, 4 * work.loaded, work.held * _words(work))
        threads = min(_threads_with(registers), device.resident_threads)
        if blocks := min(_MAX_BLOCKS, threads // (lanes * groups)):
            alone = blocks == 1
            # With no reduction, the instructions that a staged store adds cost more than it saves.
            staged_store = _can_join_rows(work, lanes) and (work.held > 0 or lanes < 8)
            prefetch = _ROWS_AHEAD * alone
            tile = Tile(
                lanes, chunks, groups, sweep, blocks, prefetch=prefetch, staged_store=staged_store
            )
            yield cost + 0.05 * abs(chunks - preferred) + 0.2 * alone, tile


def _with_column_sums(work: Work, device: Device, sweep: Sweep) -> Iterator[tuple[float, Tile]]:
    """One large, persistent block on each multiprocessor: fewer blocks, fewer partial sums."""
    limit = device.shared_bytes - _STATIC_SHARED_BYTES
    for lanes, chunks, cost in _covers(work):
        ragged_reduction = work.ragged and work.held > 0
        threads = _threads_with(
            48 + chunks * max(2 * _words(work), 4 * work.loaded) + 16 * ragged_reduction
        )
        if lanes > threads:
            continue
        step = max(1, WARP // lanes)  # Whole warps.
        most = 1 if sweep == "split" else threads // lanes
        if work.held and lanes > WARP:
            most = min(most, _NAMED_BARRIERS)
        tile = Tile(lanes, chunks, most - most % step, sweep, 1, True, True, staged=True)
        tile = tile._replace(staged_store=_can_join_rows(work, lanes))
        while tile.groups > step and tile.shared_bytes(work) > min(limit, _ROOMY_SHARED_BYTES):
            tile = tile._replace(groups=tile.groups - step)
        if tile.shared_bytes(work) > limit and tile.groups == 1 and sweep == "resident":
            tile = tile._replace(trimmed=lanes * chunks - work.chunks)
        if tile.shared_bytes(work) > limit:
            tile, cost = tile._replace(staged=False), cost + 0.2
        if tile.shared_bytes(work) > limit:
            tile, cost = tile._replace(shared_sums=False), cost + 1
        if tile.shared_sums or sweep != "split":
            is_widened = work.sums_by_group and chunks == 2 and _has_idle_warps(work, lanes, chunks)
            prefetches = tile.groups == 1 or (work.ragged and lanes > 4) or is_widened
            tile = tile._replace(prefetch=int(prefetches))
            if is_widened:
                cost -= _IDLE_WARP_DISCOUNT
            yield cost + 0.05 * abs(chunks - 2.4) + 0.3 * (1 - tile.threads / threads), tile


def _covers(work: Work) -> Iterator[tuple[int, int, float]]:
    """(lanes, the chunks for each, a cost that is 1 for a perfect fit)."""
    for lanes in (1, 2, 4, 8, 16, *range(WARP, _MAX_THREADS + 1, WARP)):
        chunks = cdiv(work.chunks, lanes)
        if chunks <= _MAX_CHUNKS:
            idle = lanes * chunks / work.chunks
            # With so few lanes, one access to a row covers less than a cache line. Where rows
            # are ragged, a staged store joins them, which repairs that for the stores.
            scattered = {1: 1.0, 2: 0.5, 4: 0.03 if work.ragged else 0.3}.get(lanes, 0)
            # Each thread pays for a row's ends and its set-up, whatever its share.
            yield lanes, chunks, idle + scattered + (0.5 * work.ragged + 0.2 * work.heavy) / chunks


def _has_idle_warps(work: Work, lanes: int, chunks: int) -> bool:
    """Whether some whole warp has a chunk less, and none is spare. That costs only registers."""
    return WARP <= lanes * chunks - work.chunks < WARP * chunks


def _can_join_rows(work: Work, lanes: int) -> bool:
    """Whether `opweld/staged_store.cuh` can serve: it needs every lane to have a whole chunk."""
    return (
        work.ragged
        and lanes < WARP
        and lanes <= work.chunks - 2
        and work.stored <= _MAX_STAGED_STORES
    )


def _words(work: Work) -> int:
    """The registers that a chunk takes once it is unpacked."""
    return max(work.vector, 4)


def _threads_with(registers: int) -> int:
    """How many threads a multiprocessor holds, if each needs this many registers."""
    if registers > _MAX_REGISTERS:
        return 0
    return min(_MAX_THREADS, 4 * WARP * (_PARTITION_REGISTERS // (WARP * registers)))
