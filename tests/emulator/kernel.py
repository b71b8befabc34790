"""Launch a kernel: its blocks, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from opweld.runtime.protocol import Grid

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

    def launch(self, grid: Grid, arguments: Sequence[bytes], stream: Stream) -> None:
        blocks, threads, shared_bytes = grid
        block = _block(self, threads, shared_bytes)
        where = ""
        try:
            if threads > self.entry.max_threads:
                raise Fault(f"{threads} threads, over its bound of {self.entry.max_threads}")
            if block.shared.size > stream.shared_limit:
                raise Fault(
                    f"{block.shared.size} bytes of shared memory, "
                    f"over the device's {stream.shared_limit}"
                )
            block.conflicts = stream.conflicts
            block.bind((blocks, 1, 1), list(arguments))
            indices = range(blocks)
            with np.errstate(all="ignore"):
                for index in reversed(indices) if stream.reverse else indices:
                    where = f", block {index}"
                    stream.executed += block.run((index, 0, 0), stream.instruction_limit)
        except Fault as fault:
            raise type(fault)(f"{self.entry.name}{where}: {fault}") from None


@lru_cache(maxsize=8)
def _block(kernel: Kernel, threads: int, shared_bytes: int) -> Block:
    """Only a few are kept, since a block's registers can take tens of megabytes."""
    return Block(kernel.entry, threads, shared_bytes, decode)
