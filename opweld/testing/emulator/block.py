"""One thread block's state. A kernel's blocks take turns in it, so its decoded steps are kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .accumulators import Accumulators
from .banks import BankConflicts
from .faults import KernelError
from .memory import (
    FIRST_SHARED_ADDRESS,
    POISON,
    SLOT_BITS,
    WINDOWS,
    Allocation,
    Region,
    by_slot,
    round_up,
)
from .ordering import WARP, WARPGROUP, Ordering, Queue
from .ptx import EntryPoint, Register, Variable
from .scheduler import Scheduler, Step

_Unit = TypeVar("_Unit")
_WINDOW_NAMES = {base >> SLOT_BITS: space for space, base in WINDOWS.items()}


class Block:
    def __init__(
        self,
        entry: EntryPoint,
        threads: int,
        dynamic_bytes: int,
        decode: Callable[[Block, int], Step],
    ) -> None:
        self.entry = entry
        self.lanes = round_up(threads, WARP)
        """The length of every register: the threads, with the last warp filled up."""
        self.scheduler = Scheduler(entry.instructions, lambda pc: decode(self, pc), threads)
        self.conflicts: BankConflicts | None = None
        self.accumulators = Accumulators(entry.instructions, self.lanes)
        self._registers: dict[Register, np.ndarray] = dict(self.accumulators.registers)
        self._addresses: dict[Variable, int] = {}
        self._globals: list[Allocation] = []

        size = self._lay_out(entry.parameters, 0)
        self._parameters = Region("the kernel's parameters", 0, size)
        self._parameters.read_only = True

        size = self._lay_out(
            [variable for variable in entry.variables if variable.space == "local"], 0
        )
        self.local = Region("local memory", 0, size, copies=self.lanes)

        shared = [variable for variable in entry.variables if variable.space == "shared"]
        shared.sort(key=lambda variable: (variable.size == 0, -variable.alignment))
        size = self._lay_out(shared, FIRST_SHARED_ADDRESS) + dynamic_bytes - FIRST_SHARED_ADDRESS
        self.shared = Region("shared memory", FIRST_SHARED_ADDRESS, size)
        self.ordering = Ordering(self.lanes // WARP, size, entry.instructions)

        self.special = _special_registers(self.lanes, threads, dynamic_bytes)

    def _lay_out(self, variables: Sequence[Variable], address: int) -> int:
        for variable in variables:
            self._addresses[variable] = address = round_up(address, variable.alignment)
            address += variable.size
        return address

    def bind(self, grid: tuple[int, int, int], arguments: Sequence[bytes]) -> None:
        """Start a launch."""
        sizes = [parameter.size for parameter in self.entry.parameters]
        if sizes != (given := [len(argument) for argument in arguments]):
            raise KernelError(
                f"the kernel takes parameters of {sizes} bytes, and was given {given}"
            )
        for parameter, argument in zip(self.entry.parameters, arguments, strict=True):
            start = self._addresses[parameter]
            self._parameters.bytes[start : start + len(argument)] = bytearray(argument)
        for axis, size in zip("xyz", grid, strict=True):
            self.special[f"%nctaid.{axis}"][:] = size

    def run(self, index: tuple[int, int, int], limit: int) -> int:
        for axis, position in zip("xyz", index, strict=True):
            self.special[f"%ctaid.{axis}"][:] = position
        self.shared.bytes[:] = POISON
        self.local.bytes[:] = POISON
        ordering = self.ordering
        ordering.reset()
        self.accumulators.reset()
        self.copies = Queue(ordering, ordering.copies, WARP)
        self.bulk_stores = Queue(ordering, ordering.bulk, WARP)
        self.products = Queue(ordering, ordering.wgmma, WARPGROUP)
        self._units: dict[object, Any] = {}
        executed = self.scheduler.run(limit)
        if (self.bulk_stores.finished < self.bulk_stores.issued).any():
            raise KernelError(
                "the block exits while a bulk store may still read its shared memory: "
                "it needs cp.async.bulk.commit_group and wait_group"
            )
        return executed

    def unit(self, kind: Callable[[Block], _Unit]) -> _Unit:
        """State that one family of instructions keeps, made anew for each block that runs."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]

    def register(self, register: Register) -> np.ndarray:
        if register not in self._registers:
            dtype = np.dtype(bool if register.bits == 1 else f"u{register.bits // 8}")
            self._registers[register] = ~np.zeros(self.lanes, dtype)
        return self._registers[register]

    def address_of(self, variable: Variable) -> int:
        if variable not in self._addresses:
            content = variable.initial.ljust(variable.size, b"\0")
            self._globals.append(Allocation.holding(f"`{variable.name}`", content))
            self._addresses[variable] = self._globals[-1].base
        return self._addresses[variable]

    # Memory. `threads` and `addresses` have an element for each access.

    def locate(
        self, space: str, threads: np.ndarray, addresses: np.ndarray, width: int, writing: bool
    ) -> Iterator[tuple[Region, np.ndarray, slice | np.ndarray]]:
        """Check accesses. Gives each region that they touch, the offsets, and which they are."""
        if space in ("shared", "param"):
            region = self.shared if space == "shared" else self._parameters
            yield region, region.locate(addresses, width, writing), slice(None)
        elif space == "local":
            start = threads * (len(self.local.bytes) // self.lanes)
            yield self.local, start + self.local.locate(addresses, width, writing), slice(None)
        else:
            for address, part in by_slot(addresses):
                if space == "generic" and (window := _WINDOW_NAMES.get(address >> SLOT_BITS)):
                    inside = addresses[part] - WINDOWS[window]
                    ((region, offsets, _),) = self.locate(
                        window, threads[part], inside, width, writing
                    )
                else:
                    region = Allocation.at(address)
                    offsets = region.locate(addresses[part], width, writing)
                yield region, offsets, part

    def load(
        self, pc: int, space: str, threads: np.ndarray, addresses: np.ndarray, width: int
    ) -> np.ndarray:
        """An opaque item of `width` bytes from each address."""
        items = np.empty(len(threads), f"V{width}")
        for region, offsets, part in self.locate(space, threads, addresses, width, False):
            if region is self.shared:
                self.ordering.read(pc, offsets, width, threads[part])
                self.count_conflicts(pc, threads[part], offsets, width)
            items[part] = region.items(width)[offsets // width]
        return items

    def store(
        self, pc: int, space: str, threads: np.ndarray, addresses: np.ndarray, items: np.ndarray
    ) -> None:
        width = items.itemsize
        for region, offsets, part in self.locate(space, threads, addresses, width, True):
            if region is self.shared:
                self.store_shared(pc, threads[part], offsets, items[part])
                self.count_conflicts(pc, threads[part], offsets, width)
            else:
                region.items(width)[offsets // width] = items[part]

    def store_shared(
        self,
        pc: int,
        threads: np.ndarray,
        offsets: np.ndarray,
        items: np.ndarray,
        agents: np.ndarray | int | None = None,
        time: int = 0,
    ) -> None:
        """Store at checked offsets: by the threads themselves, or by `agents` on their behalf."""
        width = items.itemsize
        self.ordering.write(pc, offsets, width, threads, agents, time)
        memory = self.shared.items(width)
        memory[offsets // width] = items
        if (lost := memory[offsets // width] != items).any():
            byte = offsets[lost][0]
            raise KernelError(f"race on shared byte {byte}: two threads write different values")

    def count_conflicts(
        self, pc: int, threads: np.ndarray, offsets: np.ndarray, width: int
    ) -> None:
        if self.conflicts is not None:
            self.conflicts.count(self.entry.instructions[pc], threads, offsets, width)


def _special_registers(lanes: int, threads: int, dynamic_bytes: int) -> dict[str, np.ndarray]:
    thread = np.arange(lanes)
    bit = 1 << thread % WARP
    values = {
        **{f"%{name}.{axis}": 0 for name in ("tid", "ctaid") for axis in "xyz"},
        **{f"%{name}.{axis}": 1 for name in ("ntid", "nctaid") for axis in "xyz"},
        "%tid.x": thread,
        "%ntid.x": threads,
        "%laneid": thread % WARP,
        "%warpid": thread // WARP,
        "%nwarpid": math.ceil(threads / WARP),
        "%lanemask_eq": bit,
        "%lanemask_lt": bit - 1,
        "%lanemask_le": 2 * bit - 1,
        "%lanemask_ge": -bit,
        "%lanemask_gt": -2 * bit,
        "%cluster_ctarank": 0,
        "%dynamic_smem_size": dynamic_bytes,
        "WARP_SZ": WARP,
    }
    return {name: np.full(lanes, value).astype(np.uint32) for name, value in values.items()}
