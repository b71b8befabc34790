"""A warpgroup's asynchronous product, D[64, N] += A[64, 16] B[N, 16]^T, on 16-bit elements.

A matrix descriptor has the start address in bits 0-13, LBO in 16-29 and SBO in 32-45, each in
units of 16 bytes, and the swizzle in 62-63: 0 for none, 1 for 128 bytes, 2 for 64, 3 for 32. With a
swizzle of S bytes, a tile is made of rows of S bytes, as a TMA box of that width lays them out, and
element (i, k) is at this offset from the start before the address is swizzled, where `i` runs
along M or N:

    K-major     (i // 8) * SBO + (i % 8) * S + 2 * k
    MN-major    (k // 8) * SBO + (k % 8) * S + (2 * i // S) * LBO + 2 * i % S

So with S = 128, SBO is from one group of 8 rows to the next in both: 1024 when they are dense.

K-major (transpose bit 0): LBO is unused. The next 16 of K are 32 bytes on; after 64 of K, start
again from the next box.

MN-major (transpose bit 1): LBO is from one box of 64 along M or N to the next, and is unused if
there is only one. The next 16 of K are 2 * SBO on.

The swizzle acts on address bits, so boxes are aligned to 8 * S bytes and the base offset is 0.
With no swizzle, the unit is a dense 8x8 matrix of 128 bytes: in both orders, LBO steps along K and
SBO along M or N.
"""

from __future__ import annotations

import functools

import numpy as np

from ..block import Block
from ..decoding import Function, Site, decodes
from ..descriptors import CHUNK_BYTES, swizzled
from ..faults import KernelError, UnmodelledError
from ..ordering import WARP, WARPGROUP
from ..ptx import Operand
from ..scheduler import Mask, Step
from .matrices import accumulate, element_type, left_operand

_M, _K = 64, 16
_SWIZZLES = (0, 128, 64, 32)


class _Fenced(set[int]):
    """The warpgroups that have run `wgmma.fence` since their last wait."""

    def __init__(self, block: Block) -> None:
        pass


@functools.lru_cache(maxsize=1024)
def _chunks(descriptor: int, extent: int, transposed: bool) -> np.ndarray:
    """The address of each 8 elements of a matrix that is [extent, 16], or [16, extent]."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if span and descriptor >> 49 & 7:
        raise UnmodelledError("a matrix descriptor with a base offset")
    rows, columns = (_K, extent) if transposed else (extent, _K)
    row, byte = np.ogrid[:rows, : 2 * columns : CHUNK_BYTES]
    if transposed and not span:
        leading, stride = stride, leading
    width = span or CHUNK_BYTES
    offsets = row // 8 * stride + row % 8 * width + byte // width * leading + byte % width
    return swizzled(start + offsets, span).ravel()


def _groups(mask: Mask) -> list[int]:
    return np.flatnonzero(mask[::WARPGROUP]).tolist()


@decodes("wgmma.mma_async")
def _multiply(site: Site) -> Step:
    block, accumulators = site.block, site.block.accumulators
    dtype = element_type(site, site.types)
    d, a, b, keeps, a_sign, b_sign, *transposes = site.operands
    n, rows = 2 * len(d), accumulators.rows(d)
    site.take(f"m{_M}n{n}k{_K}")
    keeps = site.predicate(keeps)

    def from_shared(operand: Operand, extent: int, transposed: int) -> Function:
        descriptors = site.read(operand, "u64")

        def fetch(threads: slice, time: int) -> np.ndarray:
            descriptor = descriptors[threads.start]
            if np.count_nonzero(descriptors[threads] != descriptor):
                raise KernelError("the threads of a warpgroup give different matrix descriptors")
            chunks = _chunks(int(descriptor), extent, bool(transposed))
            offsets = block.shared.locate(chunks, CHUNK_BYTES, False)
            leaders = np.arange(threads.start, threads.stop, WARP).reshape(-1, 1, 1)
            agent = block.products.agents[threads.start]
            block.ordering.read(site.pc, offsets, CHUNK_BYTES, leaders, agent, time)
            items = block.shared.items(CHUNK_BYTES)[offsets // CHUNK_BYTES]
            values = items.view(dtype).astype(np.float64)
            return values.reshape(_K, extent).T if transposed else values.reshape(extent, _K)

        return fetch

    def from_registers(operand: Operand) -> Function:
        registers = [site.read(register, "b32") for register in operand]
        return lambda threads, _: left_operand([register[threads] for register in registers], dtype)

    left = from_registers(a) if isinstance(a, list) else from_shared(a, _M, transposes[0])
    right = from_shared(b, n, transposes[-1])

    def run(mask: Mask) -> None:
        for group in _groups(mask):
            if group not in block.unit(_Fenced) and not accumulators.in_flight(rows, group):
                raise KernelError(
                    "no wgmma.fence comes between the accumulators' last use and this"
                )
            threads = slice(group * WARPGROUP, (group + 1) * WARPGROUP)
            time = block.products.issue(threads)
            product = left(threads, time).reshape(_M, _K) @ right(threads, time).T
            product = (a_sign * b_sign * product).reshape(-1, 16, n)
            kept = keeps()[threads.start]
            previous = accumulators.peek(rows, group).view(np.float32) if kept else None
            words = accumulate(product, previous).view(np.uint32)
            accumulators.start(site.instruction, rows, group, time, words)

    return site.aligned(run, WARPGROUP)


@decodes("wgmma.fence")
def _fence(site: Site) -> Step:
    return site.aligned(lambda mask: site.block.unit(_Fenced).update(_groups(mask)), WARPGROUP)


@decodes("wgmma.commit_group")
def _commit(site: Site) -> Step:
    return site.aligned(lambda mask: site.block.products.commit(mask), WARPGROUP)


@decodes("wgmma.wait_group")
def _wait(site: Site) -> Step:
    block = site.block

    def run(mask: Mask) -> None:
        block.products.wait(mask, site.operands[0])
        for group in _groups(mask):
            block.accumulators.finish(group, block.products.finished[group * WARPGROUP])
            block.unit(_Fenced).discard(group)

    return site.aligned(run, WARPGROUP)
