"""Barriers in shared memory, which count arrivals and the bytes of bulk copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ..block import Block
from ..decoding import Site, decodes
from ..faults import KernelError
from ..memory import WINDOWS
from ..ordering import WARP
from ..ptx import Address
from ..scheduler import Mask, Step
from .transfers import SCOPES, SEMANTICS

_BYTES = 8
_MOST_COUNT = 2**20 - 1
_SIGNATURE = np.void(b"mbarrier")
"""What its bytes hold, to tell when something else has been stored over them."""


class Mbarrier:
    def __init__(self, block: Block, address: int, count: int, warp: int) -> None:
        if not 0 < count <= _MOST_COUNT:
            raise KernelError(f"an mbarrier's count must be from 1 to {_MOST_COUNT}, got {count}")
        self._ordering = block.ordering
        self.address = address
        self.agent = block.ordering.mbarrier_agent(address)
        self.origin = warp, int(block.ordering.now[warp])
        self.phase = 0
        self.count = self.pending = count
        self.bytes_due = 0
        self.gathering = block.ordering.blank_clock()
        """The clocks of all who have arrived."""
        self.completed = self.gathering.copy()
        """`gathering`, as it was when the last phase completed."""

    def __str__(self) -> str:
        return (
            f"the mbarrier at {self.address:#x}, whose phase {self.phase} lacks "
            f"{self.pending} of {self.count} arrivals and {self.bytes_due} bytes"
        )

    def arrive(self, count: int) -> None:
        while count:
            if not self.pending:
                raise KernelError(f"one arrival too many at {self}")
            arriving = min(count, self.pending)
            count -= arriving
            self.pending -= arriving
            self._advance()

    def expect(self, size: int) -> None:
        """Bytes that will come, or that have come if it is negative."""
        self.bytes_due += size
        if abs(self.bytes_due) > _MOST_COUNT:
            raise KernelError(f"the count of bytes overflows in {self}")
        self._advance()

    def _advance(self) -> None:
        if not self.pending and not self.bytes_due:
            self.phase += 1
            self.pending = self.count
            self._ordering.promise(self.gathering, self.agent, self.phase)
            self.completed = self.gathering.copy()


class Mbarriers(dict[int, Mbarrier]):
    """By shared address."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def initialise(self, address: int, count: int, warp: int) -> None:
        shared = self._block.shared
        (offset,) = shared.locate(np.array([address]), _BYTES, True)
        shared.items(_BYTES)[offset // _BYTES] = _SIGNATURE
        self[address] = Mbarrier(self._block, address, count, warp)

    def use(self, address: int, threads: np.ndarray) -> Mbarrier:
        shared = self._block.shared
        if address not in self:
            raise KernelError(f"no mbarrier has been initialised at {address:#x}")
        if shared.items(_BYTES)[(address - shared.base) // _BYTES] != _SIGNATURE:
            raise KernelError(f"the mbarrier at {address:#x} has been overwritten")
        if not self._block.ordering.knows(threads // WARP, *self[address].origin):
            raise KernelError(f"no barrier orders this after the mbarrier.init of {address:#x}")
        return self[address]


def _addresses(site: Site, operand: Address) -> Callable[[np.ndarray], np.ndarray]:
    site.ignore(*SEMANTICS, *SCOPES)
    space = site.space()
    addresses = site.address(operand, space)
    return addresses if space == "shared" else lambda t: addresses(t) - WINDOWS["shared"]


def _users(site: Site, operand: Address) -> Callable[[Mask], Iterator[tuple[Mbarrier, np.ndarray]]]:
    """A function from a mask to each mbarrier that it names, with the threads that name it."""
    addresses = _addresses(site, operand)

    def users(mask: Mask) -> Iterator[tuple[Mbarrier, np.ndarray]]:
        threads = mask.nonzero()[0]
        named = addresses(threads)
        for address in dict.fromkeys(named.tolist()):
            some = threads[named == address]
            yield site.block.unit(Mbarriers).use(address, some), some

    return users


def _warps(threads: np.ndarray) -> np.ndarray:
    return np.unique(threads // WARP)


@decodes("mbarrier.init")
def _initialise(site: Site) -> Step:
    addresses, counts = _addresses(site, site.operands[0]), site.read(site.operands[1], "u32")

    def run(mask: Mask) -> None:
        threads = mask.nonzero()[0]
        for thread, address in zip(threads.tolist(), addresses(threads).tolist(), strict=True):
            site.block.unit(Mbarriers).initialise(address, int(counts[thread]), thread // WARP)

    return run


@decodes("mbarrier.inval")
def _invalidate(site: Site) -> Step:
    users = _users(site, site.operands[0])

    def run(mask: Mask) -> None:
        for mbarrier, _ in users(mask):
            del site.block.unit(Mbarriers)[mbarrier.address]

    return run


@decodes("mbarrier.expect_tx")
def _expect(site: Site) -> Step:
    users, sizes = _users(site, site.operands[0]), site.read(site.operands[1], "u32")

    def run(mask: Mask) -> None:
        for mbarrier, threads in users(mask):
            mbarrier.expect(int(sizes[threads].sum()))

    return run


@decodes("mbarrier.arrive")
def _arrive(site: Site) -> Step:
    expects = site.take("expect_tx")
    state, users = site.write(site.operands[0], "b64"), _users(site, site.operands[1])
    amounts = site.read(site.operands[2] if site.operands[2:] else 1, "u32")

    def run(mask: Mask) -> None:
        for mbarrier, threads in users(mask):
            state[threads] = mbarrier.phase
            site.block.ordering.release(_warps(threads), mbarrier.gathering)
            amount = int(amounts[threads].sum())
            if expects:
                mbarrier.expect(amount)
            mbarrier.arrive(len(threads) if expects else amount)

    return run


@decodes("cp.async.mbarrier.arrive")
def _arrive_after_copies(site: Site) -> Step:
    block, counts = site.block, site.take("noinc")
    users = _users(site, site.operands[0])

    def run(mask: Mask) -> None:
        for mbarrier, threads in users(mask):
            copies = block.copies
            block.ordering.promise(
                mbarrier.gathering, copies.agents[threads], copies.issued[threads]
            )
            mbarrier.arrive(len(threads) if counts else 0)

    return run


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(site: Site) -> Step:
    """`try_wait` may block for as long as it likes, so here it never fails."""
    block = site.block
    site.ignore("parity")  # An arrival's state is the number of its phase, which serves as one.
    target, users = site.write(site.operands[0], "pred"), _users(site, site.operands[1])
    parities = site.read(site.operands[2], "u32")
    awaited: dict[int, Mbarrier] = {}

    def ready(mask: Mask) -> Mask:
        passing = np.zeros_like(mask)
        for mbarrier, threads in users(mask):
            passing[threads] = parities[threads] & 1 != mbarrier.phase & 1
            awaited.update(dict.fromkeys(_warps(threads).tolist(), mbarrier))
        return passing

    def proceed(mask: Mask) -> None:
        target[mask] = True
        for mbarrier, threads in users(mask):
            block.ordering.acquire(_warps(threads), mbarrier.completed)

    def test(mask: Mask) -> None:
        passing = ready(mask)
        target[mask] = False
        proceed(passing)

    if site.name == "mbarrier.test_wait":
        return test
    return block.scheduler.gated(site.pc, ready, proceed, lambda warp: str(awaited[warp]))
