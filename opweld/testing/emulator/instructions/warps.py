"""Instructions in which the lanes of a warp exchange values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..decoding import Function, Site, decodes
from ..faults import KernelError
from ..ordering import WARP
from ..ptx import Pair
from ..scheduler import Mask, Step

_REDUCERS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_VOTES: dict[str, Function] = {
    "ballot": lambda ayes, voters: ayes,
    "any": lambda ayes, voters: ayes != 0,
    "all": lambda ayes, voters: ayes == voters,
    "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
}


def _ballot(mask: Mask) -> np.ndarray:
    """For each thread, its warp's part of `mask` as a word."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def _members(site: Site) -> np.ndarray:
    return site.read(site.operands[-1], "u32")


def _among_members(site: Site, action: Callable[[Mask], None]) -> Step:
    """A step that waits for the live lanes in the member mask, which is the last operand."""
    scheduler, members = site.block.scheduler, _members(site)
    own = site.block.special["%lanemask_eq"]

    def ready(mask: Mask) -> Mask:
        if np.count_nonzero(mask & (members & own == 0)):
            raise KernelError("a lane is not in its own member mask")
        if np.count_nonzero(mask) == scheduler.live_count:
            return mask
        return mask & (members & _ballot(scheduler.live ^ mask) == 0)

    return scheduler.gated(site.pc, ready, action, lambda warp: "the other lanes in their mask")


def _value_and_predicate(site: Site) -> tuple[np.ndarray, np.ndarray]:
    first = site.operands[0]
    value, predicate = first if isinstance(first, Pair) else (first, "_")
    return site.write(value, "b32"), site.write(predicate, "pred")


@decodes("bar.warp.sync")
def _synchronise(site: Site) -> Step:
    return _among_members(site, site.block.ordering.synchronise_lanes)


@decodes("activemask")
def _active_mask(site: Site) -> Step:
    target = site.write(site.operands[0], "b32")
    return lambda mask: np.copyto(target, _ballot(mask), where=mask)


@decodes("shfl.sync")
def _shuffle(site: Site) -> Step:
    mode = site.choose({name: name for name in ("up", "down", "bfly", "idx")})
    target, in_range = _value_and_predicate(site)
    value = site.read(site.operands[1], "b32")
    selector, bounds = (site.read(operand, "s32") for operand in site.operands[2:4])
    thread = np.arange(site.block.lanes)
    lane = thread % WARP

    def sources() -> tuple[np.ndarray, Mask]:
        step, segment = selector & 31, bounds >> 8 & 31
        limit = lane & segment | bounds & 31 & ~segment
        other = {
            "up": lane - step,
            "down": lane + step,
            "bfly": lane ^ step,
            "idx": lane & segment | step & ~segment,
        }[mode]
        valid = other >= limit if mode == "up" else other <= limit
        return np.where(valid, thread - lane + other, thread), valid

    def run(mask: Mask) -> None:
        source, valid = sources()
        # What comes from a lane that takes no part is undefined.
        np.copyto(target, np.where(mask[source], value[source], ~np.uint32(0)), where=mask)
        np.copyto(in_range, valid, where=mask)

    return _among_members(site, run)


@decodes("vote.sync")
def _vote(site: Site) -> Step:
    outcome = site.choose(_VOTES)
    target, members = site.write(site.operands[0], site.type), _members(site)
    predicate = site.predicate(site.operands[1])

    def run(mask: Mask) -> None:
        voters = _ballot(mask) & members
        np.copyto(target, outcome(_ballot(predicate()) & voters, voters), where=mask)

    return _among_members(site, run)


@decodes("redux.sync")
def _reduce(site: Site) -> Step:
    reducer = site.choose(_REDUCERS)
    target, members = site.write(site.operands[0], site.type), _members(site)
    value = site.read(site.operands[1], site.type)

    def run(mask: Mask) -> None:
        threads = mask.nonzero()[0]
        teams = threads // WARP << 32 | members[threads]
        for team in np.unique(teams):
            lanes = threads[teams == team]
            target[lanes] = reducer.reduce(value[lanes], dtype=value.dtype)

    return _among_members(site, run)


@decodes("elect.sync")
def _elect(site: Site) -> Step:
    (leader, elected), members = _value_and_predicate(site), _members(site)
    lane = site.block.special["%laneid"]

    def run(mask: Mask) -> None:
        voters = _ballot(mask) & members
        lowest = np.bitwise_count(~voters & voters - 1)
        np.copyto(leader, lowest, where=mask)
        np.copyto(elected, lane == lowest, where=mask)

    return _among_members(site, run)
