"""Run a block's threads: all that are at one instruction together, and the lowest pc first.

Threads that diverge are split into groups, which merge again when they meet. A group runs until
it branches apart or must wait; the waiting ones are tried again once nothing else can run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .faults import KernelError
from .ordering import WARP
from .ptx import Instruction

Mask = np.ndarray
"""A boolean for each thread of the block. Masks are never changed in place."""

Step = Callable[[Mask], bool | None]
"""Runs one instruction. It returns True if it has itself said where the threads go next."""

_TIME_SLICE = 20_000
"""Instructions after which a group gives way, in case it is spinning on another's flag."""


class Scheduler:
    def __init__(
        self, instructions: Sequence[Instruction], decode: Callable[[int], Step], threads: int
    ) -> None:
        self._instructions = instructions
        self._decode = decode
        self._steps: list[Step | None] = [None] * len(instructions)
        self._guards: dict[int, Callable[[], Mask]] = {}
        self._launched = np.arange(-(-threads // WARP) * WARP) < threads

    def run(self, limit: int) -> int:
        """Run every thread to its exit. Gives the number of instructions, at most `limit`."""
        self.live = self._launched
        self.live_count = np.count_nonzero(self.live)
        self._runnable: dict[int, Mask] = {0: self.live}
        self._waiting: dict[int, Mask] = {}
        self._reasons: dict[int, Callable[[int], str]] = {}
        self._progressed = True
        runnable, steps = self._runnable, self._steps
        executed, slice_end = 0, _TIME_SLICE
        while runnable or self._wake():
            pc = min(runnable)
            mask = runnable.pop(pc)
            try:
                if executed > slice_end:
                    if executed > limit:
                        raise KernelError(f"still running after {limit} instructions")
                    slice_end = executed + _TIME_SLICE
                    self._waiting[pc] = mask | self._waiting.get(pc, False)
                    self._progressed = True
                    continue
                while True:
                    executed += 1
                    step = steps[pc]
                    if step is None:
                        step = steps[pc] = self._decode(pc)
                    if step(mask):
                        break
                    pc += 1
                    if pc in runnable:
                        mask = mask | runnable.pop(pc)
            except KernelError as fault:
                instruction = self._instructions[pc]
                culprits = mask & self._guards[pc]() if pc in self._guards else mask
                fault.details += [f"in {instruction}", f"by {_name(culprits)}"]
                fault.locations = (instruction.location, *fault.locations)
                raise
        return executed

    def move(self, mask: Mask, pc: int) -> bool:
        there = self._runnable.get(pc)
        self._runnable[pc] = mask if there is None else mask | there
        return True

    def retire(self, mask: Mask) -> bool:
        self.live = self.live & ~mask
        self.live_count = np.count_nonzero(self.live)
        self._progressed = True
        return True

    def guarded(self, pc: int, predicate: Callable[[], Mask], step: Step) -> Step:
        """A step that only the threads with a true predicate take."""
        self._guards[pc] = predicate

        def run(mask: Mask) -> bool | None:
            taking = mask & predicate()
            count = np.count_nonzero(taking)
            if count == np.count_nonzero(mask):
                return step(mask)
            if count and step(taking):
                return self.move(mask ^ taking, pc + 1)
            return None

        return run

    def gated(
        self,
        pc: int,
        ready: Callable[[Mask], Mask],
        action: Callable[[Mask], None],
        reason: Callable[[int], str],
    ) -> Step:
        """A step at which threads wait until they are `ready`. `reason` says why a warp is not."""

        def run(arriving: Mask) -> bool:
            mask = arriving | self._waiting.pop(pc) if pc in self._waiting else arriving
            passing = ready(mask)
            count = np.count_nonzero(passing)
            if count < np.count_nonzero(mask):
                self._waiting[pc] = mask ^ passing
                self._reasons[pc] = reason
            if count:
                self._progressed = True
                action(passing)
                self.move(passing, pc + 1)
            return True

        return run

    def converged(self, mask: Mask, span: int = WARP) -> Mask:
        """The threads of `mask` whose warp, or warpgroup, has no live thread elsewhere."""
        if np.count_nonzero(mask) == self.live_count:
            return mask
        incomplete = np.logical_or.reduceat(self.live ^ mask, np.arange(0, len(mask), span))
        return mask & ~incomplete.repeat(span)[: len(mask)]

    def _wake(self) -> bool:
        if self._waiting and not self._progressed:
            places = (self._instructions[pc].location for pc in sorted(self._waiting))
            deadlock = KernelError("deadlock", *places)
            deadlock.details += self._waits()
            raise deadlock
        self._progressed = False
        self._runnable.update(self._waiting)
        self._waiting.clear()
        return bool(self._runnable)

    def _waits(self) -> list[str]:
        lines = []
        for pc, mask in sorted(self._waiting.items()):
            warps = np.arange(len(mask)) // WARP
            reasons = {warp: self._reasons[pc](warp) for warp in np.unique(warps[mask])}
            for reason in dict.fromkeys(reasons.values()):
                alike = np.isin(warps, [warp for warp in reasons if reasons[warp] == reason])
                lines.append(f"{_name(mask & alike)} wait for {reason}: {self._instructions[pc]}")
        return lines


def _name(mask: Mask) -> str:
    """As in `threads 0-31, 64 (warps 0, 2)`."""
    return f"threads {_runs(mask)} (warps {_runs(np.asarray(mask.reshape(-1, WARP).any(axis=1)))})"


def _runs(flags: np.ndarray) -> str:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start}-{stop - 1}" if stop - start > 1 else f"{start}" for start, stop in edges]
    return ", ".join(runs if len(runs) <= 8 else [*runs[:8], "..."])
