"""`cp.async`, from global to shared memory."""

from __future__ import annotations

import numpy as np

from ..decoding import Site, decodes
from ..faults import KernelError
from ..memory import Allocation, by_slot, check_alignment
from ..ptx import Negated, Register
from ..scheduler import Mask, Step
from .transfers import CACHE_HINTS


@decodes("cp.async.ca", "cp.async.cg")
def _copy(site: Site) -> Step:
    block, pc = site.block, site.pc
    operands = site.operands[:-1] if site.take("L2::cache_hint") else site.operands
    site.ignore(*CACHE_HINTS, "shared*", "global")
    targets, sources = site.address(operands[0], "shared"), site.address(operands[1], "global")
    width, limit = operands[2], operands[-1]
    if isinstance(limit, Negated) or (isinstance(limit, Register) and limit.bits == 1):
        ignored = site.predicate(limit)

        def source_sizes() -> np.ndarray:
            return np.where(ignored(), 0, width)
    else:
        source_sizes = site.read(limit, "u32").view

    def run(mask: Mask) -> None:
        threads = mask.nonzero()[0]
        items = _fetch(sources(threads), source_sizes()[threads], width)
        offsets = block.shared.locate(targets(threads), width, True)
        agents, time = block.copies.agents[threads], block.copies.issue(threads)
        block.store_shared(pc, threads, offsets, items, agents, time)
        block.count_conflicts(pc, threads, offsets, width)

    return run


def _fetch(addresses: np.ndarray, sizes: np.ndarray, width: int) -> np.ndarray:
    """`sizes` bytes from each address, then zeros. An address with no bytes may be anything."""
    if sizes.max() > width:
        raise KernelError(f"a source size of {sizes.max()} is more than the {width} bytes copied")
    items = np.zeros(len(addresses), f"V{width}")
    reading = sizes.nonzero()[0]
    if len(reading):
        check_alignment(addresses[reading], width)
        for address, part in by_slot(addresses[reading]):
            region, accesses = Allocation.at(address), reading[part]
            offsets = addresses[accesses] - region.base
            region.check(offsets.min(), (offsets + sizes[accesses]).max(), False)
            items[accesses] = region.items(width)[offsets // width]
        items.view(np.uint8).reshape(-1, width)[np.arange(width) >= sizes[:, None]] = 0
    return items


@decodes("cp.async.commit_group")
def _commit(site: Site) -> Step:
    return lambda mask: site.block.copies.commit(mask)


@decodes("cp.async.wait_group")
def _wait(site: Site) -> Step:
    return lambda mask: site.block.copies.wait(mask, site.operands[0])


@decodes("cp.async.wait_all")
def _wait_for_all(site: Site) -> Step:
    def run(mask: Mask) -> None:
        site.block.copies.commit(mask)
        site.block.copies.wait(mask, 0)

    return run
