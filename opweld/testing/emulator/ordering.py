"""Find accesses to shared memory that nothing orders, with vector clocks.

An *agent* is whatever touches shared memory in its own time: a warp, a warp's queue of `cp.async`
or of bulk stores, a warpgroup's queue of `wgmma`, or the copies that complete on one mbarrier.
Each access is stamped with its agent and that agent's time. A warp's *clock* holds, for every
agent, the time up to which it knows that the agent has finished; barriers pass clocks on, and a
wait advances the waiting warp's clock for its queue.

So an asynchronous operation can move its data at once. Whoever touches that data without the right
wait and barrier is caught in every run, whichever order the warps happened to take.

A warp's time moves on at every barrier, `__syncwarp` included. Two of its lanes race if they touch
the same bytes at one time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .faults import KernelError, UnmodelledError
from .ptx import Instruction

WARP = 32
WARPGROUP = 128

_MOST_MBARRIERS = 64
_DEEPEST_WAIT = 15
_PC_BITS, _TIME_SHIFT = 20, 26
"""A stamp is the time of an access, above its lane, above its pc."""
_SEVERAL = WARP
"""In place of a lane: several lanes of the warp made the access."""
_KNOWN, _FENCED = 0, 1
"""A clock's two rows: what is done, and what of that a `fence.proxy.async` has published."""


class Ordering:
    def __init__(self, warps: int, size: int, instructions: Sequence[Instruction]) -> None:
        self._instructions = instructions
        self._size = size
        self._granule = 16
        """The bytes that share a record. It shrinks to the narrowest access so far."""
        self.warps = warps
        # The first agent of each kind. Those that read come first.
        self.wgmma = warps
        self.bulk = self.wgmma + -(-warps * WARP // WARPGROUP)
        self.copies = self.bulk + warps
        self._mbarriers = self.copies + warps

    def reset(self) -> None:
        granules = -(-self._size // self._granule)
        self._writer = np.zeros(granules, np.intp)
        self._written = np.zeros(granules, np.int64)
        self._read = np.zeros((self.warps, granules), np.int64)
        self._updated = self._read[:0]
        """Each warp's last atomic. It gets its rows at the first one."""
        self._mbarrier_addresses: list[int] = []
        self._clocks = np.zeros((self.warps, 2, self._mbarriers + _MOST_MBARRIERS), np.int64)
        self._known = self._clocks[:, _KNOWN]
        self.now = np.einsum("ii->i", self._known[:, : self.warps])
        """Each warp's own time: a view of the diagonal."""
        self.now += 1

    # Synchronisation

    def blank_clock(self) -> np.ndarray:
        return np.zeros_like(self._clocks[0])

    def release(self, warps: np.ndarray | int, clock: np.ndarray) -> None:
        """Add to `clock` all that the warps have done and know of."""
        np.maximum(clock, self._clocks[np.atleast_1d(warps)].max(axis=0), out=clock)
        self.now[warps] += 1

    def acquire(self, warps: np.ndarray | int, clock: np.ndarray) -> None:
        self._clocks[warps] = np.maximum(self._clocks[warps], clock)

    def synchronise_lanes(self, mask: np.ndarray) -> None:
        self.now[np.flatnonzero(mask.reshape(-1, WARP).any(axis=1))] += 1

    def fence_async_proxy(self, warps: np.ndarray) -> None:
        self._clocks[warps, _FENCED] = self._known[warps]
        self.now[warps] += 1

    def learn(self, warps: np.ndarray, agents: np.ndarray, times: np.ndarray) -> None:
        np.maximum.at(self._known, (warps, agents), times)

    def knows(self, warps: np.ndarray, agents: np.ndarray | int, times: np.ndarray | int) -> bool:
        return bool((self._known[warps, agents] >= times).all())

    @staticmethod
    def promise(clock: np.ndarray, agents: np.ndarray | int, times: np.ndarray | int) -> None:
        """Whoever acquires `clock` will know that the agents have reached these times."""
        np.maximum.at(clock[_KNOWN], agents, times)

    def mbarrier_agent(self, address: int) -> int:
        if address not in self._mbarrier_addresses:
            if len(self._mbarrier_addresses) == _MOST_MBARRIERS:
                raise UnmodelledError(f"more than {_MOST_MBARRIERS} mbarriers")
            self._mbarrier_addresses.append(address)
        return self._mbarriers + self._mbarrier_addresses.index(address)

    # Accesses. Each offset is touched by the thread at the same position in `threads`, or on its
    # behalf by an agent at a time.

    def read(
        self,
        pc: int,
        offsets: np.ndarray,
        width: int,
        threads: np.ndarray,
        agents: np.ndarray | int | None = None,
        time: int = 0,
    ) -> None:
        granules, warps = self._granules(offsets, width), threads // WARP
        writers, written = self._writer[granules], self._written[granules]
        self._require(_KNOWN, "read", "write", granules, warps, writers, written)
        self._require_all("read", "atomic", granules, warps, self._updated)
        if agents is None:
            own = np.where(writers == warps, written, 0)
            self._require_one_lane("read", "write", granules, threads, own, shared_is_safe=True)
            self._stamp(self._read, (warps, granules), pc, threads, keeps=True)
            return
        generic = np.where(writers < self._mbarriers, written, 0)
        self._require(_FENCED, "read", "write", granules, warps, writers, generic)
        if len(self._read) < self.copies:
            self._read = np.pad(self._read, ((0, self.copies - self.warps), (0, 0)))
        self._read[agents, granules] = time << _TIME_SHIFT | pc

    def write(
        self,
        pc: int,
        offsets: np.ndarray,
        width: int,
        threads: np.ndarray,
        agents: np.ndarray | int | None = None,
        time: int = 0,
    ) -> None:
        granules, warps = self._granules(offsets, width), threads // WARP
        writers, written = self._writer[granules], self._written[granules]
        self._require(_KNOWN, "write", "write", granules, warps, writers, written)
        self._require_all("write", "read", granules, warps, self._read)
        self._require_all("write", "atomic", granules, warps, self._updated)
        if agents is None:
            own = np.where(writers == warps, written, 0)
            self._require_one_lane("write", "write", granules, threads, own, shared_is_safe=True)
            self._require_one_lane("write", "read", granules, threads, self._read[warps, granules])
            self._writer[granules] = warps
            self._stamp(self._written, (granules,), pc, threads, keeps=False)
        else:
            self._writer[granules] = agents
            self._written[granules] = time << _TIME_SHIFT | pc

    def update(self, pc: int, offsets: np.ndarray, width: int, threads: np.ndarray) -> None:
        """An atomic races with every access but another atomic."""
        granules, warps = self._granules(offsets, width), threads // WARP
        writers, written = self._writer[granules], self._written[granules]
        self._require(_KNOWN, "atomic", "write", granules, warps, writers, written)
        self._require_all("atomic", "read", granules, warps, self._read)
        if not len(self._updated):
            self._updated = np.zeros_like(self._read[: self.warps])
        self._updated[warps, granules] = self.now[warps] << _TIME_SHIFT | pc

    def _require_all(
        self, access: str, earlier: str, granules: np.ndarray, warps: np.ndarray, table: np.ndarray
    ) -> None:
        """`table` has a row of stamps for each agent."""
        if len(table):
            agents = np.arange(len(table)).reshape(-1, 1, 1)
            self._require(_KNOWN, access, earlier, granules, warps, agents, table[:, granules])

    def _stamp(
        self, table: np.ndarray, at: tuple[Any, ...], pc: int, threads: np.ndarray, keeps: bool
    ) -> None:
        """With `keeps`, another lane's access at this same time is not forgotten."""
        base = self.now[threads // WARP] << _TIME_SHIFT | pc
        stamps = base | threads % WARP << _PC_BITS
        before = table[at]
        table[at] = stamps
        several = table[at] != stamps
        if keeps:
            difference = (before ^ stamps) >> _PC_BITS
            several |= (difference > 0) & (difference >> _TIME_SHIFT - _PC_BITS == 0)
        if several.any():
            places = tuple(np.broadcast_to(index, several.shape)[several] for index in at)
            table[places] = np.broadcast_to(base | _SEVERAL << _PC_BITS, several.shape)[several]

    def _require_one_lane(
        self,
        access: str,
        earlier: str,
        granules: np.ndarray,
        threads: np.ndarray,
        stamps: np.ndarray,
        shared_is_safe: bool = False,
    ) -> None:
        """`stamps` are of the warps' own accesses. Lanes that all wrote one value may read it."""
        lanes = (stamps >> _PC_BITS) % (1 << _TIME_SHIFT - _PC_BITS)
        racing = (stamps >> _TIME_SHIFT == self.now[threads // WARP]) & (lanes != threads % WARP)
        if shared_is_safe:
            racing &= lanes != _SEVERAL
        if racing.any():
            granule, thread, stamp = _first(racing, granules, threads, stamps)
            who = f"thread {thread}'s {access} after the {earlier} by another lane of its warp"
            raise self._race(granule, f"no __syncwarp orders {who}", stamp)

    def _race(self, granule: int, cause: str, stamp: int) -> KernelError:
        other = self._instructions[stamp % (1 << _PC_BITS)]
        message = f"race on shared byte {granule * self._granule}: {cause}, {other}"
        return KernelError(message, other.location)

    def _granules(self, offsets: np.ndarray, width: int) -> np.ndarray:
        """A column of granules for each access."""
        if width < self._granule:
            pieces, self._granule = self._granule // width, width
            self._writer = self._writer.repeat(pieces)
            self._written = self._written.repeat(pieces)
            self._read = self._read.repeat(pieces, axis=1)
            self._updated = self._updated.repeat(pieces, axis=1)
        return offsets // self._granule + np.arange(width // self._granule)[:, None]

    def _require(
        self,
        row: int,
        access: str,
        earlier: str,
        granules: np.ndarray,
        warps: np.ndarray,
        agents: np.ndarray,
        stamps: np.ndarray,
    ) -> None:
        """The warps' clocks must cover the agents' earlier accesses."""
        late = stamps >> _TIME_SHIFT > self._clocks[:, row][warps, agents]
        if not np.count_nonzero(late):
            return
        granule, warp, agent, stamp = _first(late, granules, warps, agents, stamps)
        name, remedy = self._describe(agent)
        remedy = "fence.proxy.async" if row == _FENCED else remedy
        cause = f"no {remedy} orders warp {warp}'s {access} after the {earlier} by {name}"
        raise self._race(granule, cause, stamp)

    def _describe(self, agent: int) -> tuple[str, str]:
        """Who an agent is, and what it takes to wait for it."""
        if agent >= self._mbarriers:
            address = self._mbarrier_addresses[agent - self._mbarriers]
            return "a bulk copy", f"wait on the mbarrier at {address:#x}"
        for first, owner, wait in (
            (self.copies, "warp", "cp.async.wait_group"),
            (self.bulk, "warp", "cp.async.bulk.wait_group"),
            (self.wgmma, "warpgroup", "wgmma.wait_group"),
        ):
            if agent >= first:
                return f"{owner} {agent - first}", f"{wait} (with a barrier, between warps)"
        return f"warp {agent}", "barrier"


def _first(mask: np.ndarray, *arrays: np.ndarray) -> list[int]:
    """Each array's element at the first place where the mask holds."""
    return [int(np.broadcast_to(array, mask.shape)[mask][0]) for array in arrays]


class Queue:
    """The commit groups of one kind of asynchronous operation. Each thread has its own."""

    def __init__(self, ordering: Ordering, first_agent: int, threads_per_agent: int) -> None:
        threads = np.arange(ordering.warps * WARP)
        self._ordering = ordering
        self._time = 0
        self.agents = first_agent + threads // threads_per_agent
        self.issued = np.zeros_like(threads)
        """The time of each thread's last operation."""
        self.finished = np.zeros_like(threads)
        """The time of the last that it has waited for."""
        self._groups = np.zeros((_DEEPEST_WAIT + 1, len(threads)), np.int64)
        """The time of the last operation in each committed group, newest first."""

    def issue(self, threads: np.ndarray | slice) -> int:
        self._time += 1
        self.issued[threads] = self._time
        return self._time

    def commit(self, mask: np.ndarray) -> None:
        self._groups[1:, mask] = self._groups[:-1, mask]
        self._groups[0, mask] = self.issued[mask]

    def wait(self, mask: np.ndarray, pending: int) -> None:
        threads = mask.nonzero()[0]
        times = self._groups[min(pending, _DEEPEST_WAIT), threads]
        self.finished[threads] = np.maximum(self.finished[threads], times)
        self._ordering.learn(threads // WARP, self.agents[threads], times)
