"""The block's sixteen barriers. They count whole warps, however many of their lanes are live."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..block import Block
from ..decoding import Site, decodes
from ..faults import KernelError
from ..ordering import WARP
from ..scheduler import Mask, Step

_BARRIERS = 16


@dataclass
class _Meeting:
    """One use of a barrier, from its first arrival to its last."""

    barrier: int
    expected: int | None
    """Threads, or None for all that have not exited."""
    clock: np.ndarray
    arrived: int = 0
    voters: int = 0
    ayes: int = 0
    over: bool = False


class _Barriers:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._open: dict[int, _Meeting] = {}
        self.attending: dict[int, _Meeting] = {}
        """By warp."""

    def arrive(self, warp: int, barrier: int, expected: int | None) -> _Meeting:
        if barrier >= _BARRIERS:
            raise KernelError(f"there are {_BARRIERS} barriers, and no barrier {barrier}")
        if expected is not None and (expected % WARP or not expected):
            raise KernelError(
                f"a barrier's count must be a positive multiple of 32, got {expected}"
            )
        ordering = self._block.ordering
        if barrier not in self._open:
            self._open[barrier] = _Meeting(barrier, expected, ordering.blank_clock())
        meeting = self._open[barrier]
        if (meeting.expected or self._block.lanes) != (expected or self._block.lanes):
            raise KernelError(
                f"barrier {barrier} is given a count of {expected or 'all'} while others wait "
                f"at it for {meeting.expected or 'all'} threads"
            )
        ordering.release(warp, meeting.clock)
        meeting.arrived += WARP
        if meeting.arrived == meeting.expected:
            self._open.pop(barrier).over = True
        return meeting

    def end_meetings_of_everyone(self) -> None:
        live_warps = np.count_nonzero(self._block.scheduler.live.reshape(-1, WARP).any(axis=1))
        for barrier, meeting in list(self._open.items()):
            if meeting.expected is None and meeting.arrived >= live_warps * WARP:
                self._open.pop(barrier).over = True


@decodes("bar", "barrier")
def _barrier(site: Site) -> Step:
    site.ignore("cta", "aligned")
    block, scheduler, operands = site.block, site.block.scheduler, site.operands
    mode = site.take("sync", "arrive", "red")
    if mode == "red":
        reduction = site.take("popc", "and", "or") or ""
        target, vote = site.write(operands[0], site.type), site.predicate(operands[-1])
        operands = operands[1:-1]
    number, *count = (site.read(operand, "u32") for operand in operands)

    def ready(mask: Mask) -> Mask:
        barriers = block.unit(_Barriers)
        lanes = scheduler.converged(mask).reshape(-1, WARP)
        warps = np.flatnonzero(lanes.any(axis=1)).tolist()
        for warp in warps:
            if warp not in barriers.attending:
                thread = warp * WARP + lanes[warp].argmax()
                expected = int(count[0][thread]) if count else None
                meeting = barriers.arrive(warp, int(number[thread]), expected)
                barriers.attending[warp] = meeting
                if mode == "red":
                    meeting.voters += int(lanes[warp].sum())
                    meeting.ayes += int((vote().reshape(-1, WARP)[warp] & lanes[warp]).sum())
        barriers.end_meetings_of_everyone()
        passing = np.zeros_like(lanes)
        for warp in warps:
            if mode == "arrive" or barriers.attending[warp].over:
                passing[warp] = lanes[warp]
        return passing.ravel()

    def leave(mask: Mask) -> None:
        lanes = mask.reshape(-1, WARP)
        for warp in np.flatnonzero(lanes.any(axis=1)).tolist():
            meeting = block.unit(_Barriers).attending.pop(warp)
            if mode != "arrive":
                block.ordering.acquire(warp, meeting.clock)
            if mode == "red":
                ayes = meeting.ayes
                outcomes = {"popc": ayes, "and": ayes == meeting.voters, "or": ayes > 0}
                target.reshape(-1, WARP)[warp, lanes[warp]] = outcomes[reduction]

    def reason(warp: int) -> str:
        if meeting := block.unit(_Barriers).attending.get(warp):
            expected = meeting.expected or "all"
            return f"barrier {meeting.barrier}, where {meeting.arrived} of {expected} have arrived"
        return "the rest of their warp"

    return scheduler.gated(site.pc, ready, leave, reason)
