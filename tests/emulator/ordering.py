"""Find accesses to shared memory that nothing orders, with vector clocks.

An *agent* is whatever touches shared memory in its own time: a warp, a warp's queue of `cp.async`
or of bulk stores, a warpgroup's queue of `wgmma`, or the copies that complete on one mbarrier.
Each access is stamped with its agent and that agent's time. A warp's *clock* holds, for every
agent, the time up to which it knows that the agent has finished; barriers pass clocks on, and a
wait advances the waiting warp's clock for its queue.

So an asynchronous operation can move its data at once. Whoever touches that data without the right
wait and barrier is caught in every run, whichever order the warps happened to take.

The lanes of one warp are taken to be ordered among themselves.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .faults import Fault, Unmodelled
from .ptx import Instruction

WARP = 32
WARPGROUP = 128

_MOST_MBARRIERS = 64
_DEEPEST_WAIT = 15
_PC_BITS = 20
"""A stamp is a time, above the pc of the access."""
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
        self._mbarrier_addresses: list[int] = []
        self._clocks = np.zeros((self.warps, 2, self._mbarriers + _MOST_MBARRIERS), np.int64)
        self._known = self._clocks[:, _KNOWN]
        self.now = np.einsum("ii->i", self._known[:, : self.warps])
        """Each warp's own time: a view of the diagonal."""
        self.now += 1

    # Synchronisation

    def blank_clock(self) -> np.ndarray:
        return np.zeros_like(self._clocks[0])

    def release(self, warps: np.ndarray, clock: np.ndarray) -> None:
        """Add to `clock` all that the warps have done and know of."""
        np.maximum(clock, self._clocks[warps].max(axis=0), out=clock)
        self.now[warps] += 1

    def acquire(self, warps: np.ndarray, clock: np.ndarray) -> None:
        self._clocks[warps] = np.maximum(self._clocks[warps], clock)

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
                raise Unmodelled(f"more than {_MOST_MBARRIERS} mbarriers")
            self._mbarrier_addresses.append(address)
        return self._mbarriers + self._mbarrier_addresses.index(address)

    # Accesses. Each offset is touched on behalf of the warp at the same position in `warps`, by
    # that warp itself or by an agent at a time.

    def read(self, pc, offsets, width, warps, agents=None, times=None) -> None:
        granules = self._granules(offsets, width)
        writers, written = self._writer[granules], self._written[granules]
        self._require(_KNOWN, "read", "write", granules, warps, writers, written)
        if agents is None:
            agents, times = warps, self.now[warps]
        else:
            generic = np.where(writers < self._mbarriers, written, 0)
            self._require(_FENCED, "read", "write", granules, warps, writers, generic)
            if len(self._read) < self.copies:
                self._read = np.pad(self._read, ((0, self.copies - self.warps), (0, 0)))
        self._read[agents, granules] = times << _PC_BITS | pc

    def write(self, pc, offsets, width, warps, agents=None, times=None) -> np.ndarray:
        """Gives which of the accesses another agent's overwrites in this same instruction."""
        granules = self._granules(offsets, width)
        self._require(
            _KNOWN,
            "write",
            "write",
            granules,
            warps,
            self._writer[granules],
            self._written[granules],
        )
        readers = np.arange(len(self._read)).reshape(-1, 1, 1)
        self._require(_KNOWN, "write", "read", granules, warps, readers, self._read[:, granules])
        if agents is None:
            agents, times = warps, self.now[warps]
        self._writer[granules] = agents
        self._written[granules] = times << _PC_BITS | pc
        return self._writer[granules[0]] != agents

    def _granules(self, offsets: np.ndarray, width: int) -> np.ndarray:
        """A column of granules for each access."""
        if width < self._granule:
            pieces, self._granule = self._granule // width, width
            self._writer = self._writer.repeat(pieces)
            self._written = self._written.repeat(pieces)
            self._read = self._read.repeat(pieces, axis=1)
        return offsets // self._granule + np.arange(width // self._granule)[:, None]

    def _require(self, row, access, earlier, granules, warps, agents, stamps) -> None:
        """The warps' clocks must cover the agents' earlier accesses."""
        late = stamps >> _PC_BITS > self._clocks[:, row][warps, agents]
        if not np.count_nonzero(late):
            return
        granule, warp, agent, stamp = (
            int(np.broadcast_to(values, late.shape)[late][0])
            for values in (granules, warps, agents, stamps)
        )
        name, remedy = self._describe(agent)
        if row == _FENCED:
            remedy = "fence.proxy.async"
        raise Fault(
            f"race on shared byte {granule * self._granule}: no {remedy} orders warp {warp}'s "
            f"{access} after the {earlier} by {name}, "
            f"{self._instructions[stamp % (1 << _PC_BITS)]}"
        )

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
