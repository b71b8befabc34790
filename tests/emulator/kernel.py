"""Launch a kernel: its blocks, one after another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from . import instructions  # noqa: F401  (Importing it registers the decoders.)
from .banks import BankConflicts
from .block import Block
from .decoding import decode
from .faults import Fault
from .ptx import Module


@dataclass
class Stream:
    """How kernels are run, and what was counted while they ran."""

    shared_limit: int
    reverse: bool = False
    """Run the last block first."""
    conflicts: BankConflicts | None = None
    instruction_limit: int = 5_000_000
    """For one block. It turns an endless loop into a fault."""
    executed: int = 0


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        self.entry = module.entry(name)

    def __call__(
        self,
        blocks: tuple[int, ...],
        threads: tuple[int],
        arguments: Sequence[np.ndarray],
        shared_bytes: int,
        stream: Stream,
    ) -> None:
        """It takes what a CuPy kernel takes."""
        grid = (*blocks, 1, 1)[:3]
        block = _block(self, *threads, shared_bytes)
        where = ""
        try:
            if threads[0] > self.entry.max_threads:
                raise Fault(f"{threads[0]} threads, over its bound of {self.entry.max_threads}")
            if block.shared.size > stream.shared_limit:
                raise Fault(
                    f"{block.shared.size} bytes of shared memory, "
                    f"over the device's {stream.shared_limit}"
                )
            block.conflicts = stream.conflicts
            block.bind(grid, [each.tobytes() for each in arguments])
            indices = [each[::-1] for each in itertools.product(*map(range, grid[::-1]))]
            with np.errstate(all="ignore"):
                for index in reversed(indices) if stream.reverse else indices:
                    where = f", block {index[0] if len(blocks) == 1 else index}"
                    stream.executed += block.run(index, stream.instruction_limit)
        except Fault as fault:
            raise type(fault)(f"{self.entry.name}{where}: {fault}") from None


@lru_cache(maxsize=8)
def _block(kernel: Kernel, threads: int, shared_bytes: int) -> Block:
    """Only a few are kept, since a block's registers can take tens of megabytes."""
    return Block(kernel.entry, threads, shared_bytes, decode)
