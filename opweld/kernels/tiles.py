"""Choose how threads share out rows. `opweld/row.cuh` explains the tile."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ..runtime.plan import Device
from ..runtime.rules import cdiv

WARP = 32
MAX_THREADS = 1024
MAX_CHUNKS = 4
"""For each thread. More would not fit the 64 registers that let 1,024 threads be resident."""

_NAMED_BARRIERS = 15
_STATIC_SHARED_BYTES = 2048  # What the reductions use, at most.
_LANES = (1, 2, 4, 8, 16, *range(WARP, MAX_THREADS + 1, WARP))


class Tile(NamedTuple):
    lanes: int
    chunks: int
    groups: int
    sweep: Literal["resident", "split", "streamed"]
    blocks_per_multiprocessor: int
    shared_sums: bool = False
    persistent: bool = False
    prefetch: int = 0

    @property
    def threads(self) -> int:
        return self.lanes * self.groups


def choose(row_chunks: int, reduces: bool, sum_bytes: int, ragged: bool, device: Device) -> Tile:
    """`sum_bytes` is the room that the column sums of one chunk take."""
    if sum_bytes:
        return _for_column_sums(row_chunks, reduces, sum_bytes, device)
    sweep: Literal["resident", "split", "streamed"] = "resident"
    if reduces and row_chunks > MAX_THREADS * MAX_CHUNKS:
        return Tile(MAX_THREADS, 2, 1, "streamed", 1)
    if not reduces and row_chunks > 256 * MAX_CHUNKS:
        sweep, row_chunks = "split", cdiv(row_chunks, cdiv(row_chunks, 128 * MAX_CHUNKS))
    lanes, chunks = _cover(row_chunks, preferred=4)
    groups = max(1, 128 // lanes) if lanes <= WARP else 1
    return Tile(lanes, chunks, groups, sweep, min(16, MAX_THREADS // (lanes * groups)))


def _for_column_sums(row_chunks: int, reduces: bool, sum_bytes: int, device: Device) -> Tile:
    """One large, persistent block on each multiprocessor: the fewer blocks, the fewer partial sums."""
    room = (device.shared_bytes - _STATIC_SHARED_BYTES) // sum_bytes
    if not reduces and row_chunks > min(room, MAX_THREADS * 2):
        lanes, chunks = _cover(
            cdiv(row_chunks, cdiv(row_chunks, min(room, MAX_THREADS * 2) - 2 * WARP)), preferred=2
        )
        return Tile(lanes, chunks, 1, "split", 1, True, True, 1)
    if row_chunks > MAX_THREADS * MAX_CHUNKS:
        return Tile(MAX_THREADS, 2, 1, "streamed", 1, False, True)
    lanes, chunks = _cover(row_chunks, preferred=2)
    groups = min(MAX_THREADS // lanes, room // (lanes * chunks))
    if lanes > WARP:
        groups = min(groups, _NAMED_BARRIERS)
    elif lanes < WARP:
        groups -= groups % (WARP // lanes)
    return Tile(lanes, chunks, max(groups, 1), "resident", 1, groups > 0, True, 1)


def _cover(row_chunks: int, preferred: int) -> tuple[int, int]:
    """The lanes, and the chunks for each, that cover a row with least waste, near `preferred`."""

    def cost(lanes: int) -> float:
        chunks = cdiv(row_chunks, lanes)
        return lanes * chunks / row_chunks + 0.1 * abs(chunks - preferred)

    lanes = min((lanes for lanes in _LANES if lanes * MAX_CHUNKS >= row_chunks), key=cost)
    return lanes, cdiv(row_chunks, lanes)
