"""The tensor memory accelerator: bulk copies, plain and by tensor map."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ....runtime.abi import TENSOR_MAP_BYTES
from ..block import Block
from ..decoding import DTYPES, Site, decodes
from ..descriptors import CHUNK_BYTES, Descriptor, swizzled
from ..faults import KernelError, UnmodelledError
from ..memory import Allocation, check_alignment
from ..ordering import WARP
from ..ptx import Address
from ..scheduler import Mask, Step
from .mbarriers import Mbarriers
from .transfers import COMBINERS

_TILE_ALIGNMENT = 128
_DESCRIPTOR_ALIGNMENT = 64


class _Transfer(NamedTuple):
    """One thread's copy."""

    chunks: np.ndarray
    """The shared address of each 16 bytes."""
    tensor: np.ndarray
    """A view of the global memory that it touches."""
    box: tuple[int, ...]
    inside: tuple[slice, ...]
    """The part of the box that `tensor` is. A load fills the rest with zeros."""


_Locator = Callable[[np.ndarray, int, bool], _Transfer]
"""Takes one thread, the shared address, and whether global memory is written."""


def _span(site: Site, operand: Address, size_at: int = 2) -> _Locator:
    addresses, sizes = site.address(operand, "global"), site.read(site.operands[size_at], "u32")
    dtype = DTYPES[site.type or "u8"]

    def locate(thread: np.ndarray, start: int, writing: bool) -> _Transfer:
        address, size = addresses(thread).item(), sizes[thread].item()
        if size % CHUNK_BYTES or not size:
            raise KernelError(f"a bulk copy's size must be a positive multiple of 16, got {size}")
        check_alignment(np.array([address]), CHUNK_BYTES)
        region = Allocation.at(address)
        offset = address - region.base
        region.check(offset, offset + size, writing)
        tensor = region.bytes[offset : offset + size].view(dtype)
        return _Transfer(start + np.arange(0, size, CHUNK_BYTES), tensor, tensor.shape, ())

    return locate


@decodes("cp.async.bulk.prefetch")
def _prefetch(site: Site) -> Step:
    """It moves nothing that is modelled, but its run must be one that a copy could read."""
    site.ignore("L2", "global", "L2::cache_hint")
    locate = _span(site, site.operands[0], size_at=1)

    def run(mask: Mask) -> None:
        for thread in np.argwhere(mask):
            locate(thread, 0, False)

    return run


def _tile(site: Site, operand: Address) -> _Locator:
    site.ignore("tile", f"{len(operand.coordinates)}d")
    addresses = site.address(operand, "generic")
    coordinates = [site.read(coordinate, "s32") for coordinate in operand.coordinates]

    def locate(thread: np.ndarray, start: int, writing: bool) -> _Transfer:
        described = _descriptor(site.block, thread, addresses(thread))
        dtype, swizzle, address, sizes, strides, box = described
        corner = [coordinate[thread].item() for coordinate in coordinates]
        if len(corner) != len(sizes):
            raise KernelError(f"{len(corner)} coordinates for a tensor map of {len(sizes)} axes")
        if corner[0] * dtype.itemsize % CHUNK_BYTES:
            raise KernelError(f"a box must start on a multiple of 16 bytes, got column {corner[0]}")
        if writing and min(corner) < 0:
            raise KernelError(f"a store's coordinates cannot be negative, got {corner}")
        if swizzle and box[0] * dtype.itemsize != swizzle:
            raise UnmodelledError("a box whose rows are narrower than its swizzle's span")
        check_alignment(np.array([start]), _TILE_ALIGNMENT)
        chunks = swizzled(start + np.arange(0, described.box_bytes, CHUNK_BYTES), swizzle)

        first = np.maximum(corner, 0)
        shape = np.maximum(np.minimum(np.add(corner, box), sizes) - first, 0)
        inside = tuple(map(slice, first - corner, first - corner + shape))
        tensor = np.empty(shape, dtype)
        if tensor.size:
            region = Allocation.at(address)
            offset = address - region.base + int(first @ strides)
            region.check(offset, offset + int((shape - 1) @ strides) + dtype.itemsize, writing)
            tensor = np.ndarray(shape, dtype, region.bytes, offset, strides)
        return _Transfer(chunks, tensor.T, box[::-1], inside[::-1])

    return locate


def _descriptor(block: Block, thread: np.ndarray, address: np.ndarray) -> Descriptor:
    ((region, (offset,), _),) = block.locate(
        "generic", thread, address, _DESCRIPTOR_ALIGNMENT, False
    )
    if region in (block.local, block.shared):
        raise KernelError(
            f"a tensor map must be a __grid_constant__ or global, and is in {region.name}"
        )
    return _decoded(region.bytes[offset : offset + TENSOR_MAP_BYTES].tobytes())


_decoded = functools.lru_cache(Descriptor.decode)


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def _copy(site: Site) -> Step:
    site.ignore("L2::cache_hint")
    locator = _tile if site.take("tensor") else _span
    spaces = site.space(), site.space()
    if spaces == ("shared", "global") and site.take("mbarrier::complete_tx::bytes"):
        copy = _load(site, locator(site, site.operands[1]), 2 if locator is _tile else 3)
    elif spaces == ("global", "shared") and site.take("bulk_group"):
        copy = _store(site, locator(site, site.operands[0]))
    else:
        raise UnmodelledError("a bulk copy that is not between global and shared memory")

    def run(mask: Mask) -> None:
        for thread in np.argwhere(mask):
            copy(thread)

    return run


def _load(site: Site, locate: _Locator, mbarrier_at: int) -> Callable[[np.ndarray], None]:
    block = site.block
    starts = site.address(site.operands[0], "shared")
    mbarriers = site.address(site.operands[mbarrier_at], "shared")

    def copy(thread: np.ndarray) -> None:
        chunks, tensor, box, inside = locate(thread, starts(thread).item(), False)
        mbarrier = block.unit(Mbarriers).use(mbarriers(thread).item(), thread)
        offsets = block.shared.locate(chunks, CHUNK_BYTES, True)
        tile = np.zeros(box, tensor.dtype)
        tile[inside] = tensor
        items = tile.ravel().view(f"V{CHUNK_BYTES}")
        block.store_shared(site.pc, thread, offsets, items, mbarrier.agent, mbarrier.phase + 1)
        mbarrier.expect(-tile.nbytes)

    return copy


def _store(site: Site, locate: _Locator) -> Callable[[np.ndarray], None]:
    block, starts = site.block, site.address(site.operands[1], "shared")
    site.ignore("noftz")
    combine = COMBINERS[site.take(*COMBINERS) or "exch"]

    def copy(thread: np.ndarray) -> None:
        chunks, tensor, box, inside = locate(thread, starts(thread).item(), True)
        offsets = block.shared.locate(chunks, CHUNK_BYTES, False)
        agent, time = block.bulk_stores.agents[thread], block.bulk_stores.issue(thread)
        block.ordering.read(site.pc, offsets, CHUNK_BYTES, thread, agent, time)
        items = block.shared.items(CHUNK_BYTES)[offsets // CHUNK_BYTES]
        tensor[...] = combine(tensor, items.view(tensor.dtype).reshape(box)[inside])

    return copy


@decodes("cp.async.bulk.commit_group")
def _commit(site: Site) -> Step:
    return lambda mask: site.block.bulk_stores.commit(mask)


@decodes("cp.async.bulk.wait_group")
def _wait(site: Site) -> Step:
    site.ignore("read")
    return lambda mask: site.block.bulk_stores.wait(mask, site.operands[0])


@decodes("fence.proxy.async")
def _fence(site: Site) -> Step:
    ordering, covers_shared = site.block.ordering, site.space() != "global"

    def run(mask: Mask) -> None:
        if covers_shared:
            ordering.fence_async_proxy(np.flatnonzero(mask.reshape(-1, WARP).any(axis=1)))

    return run
