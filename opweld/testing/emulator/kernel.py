"""Launch a kernel: its blocks, one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...runtime.cuda.variant import entry_point
from ...runtime.protocol import Grid
from . import instructions  # noqa: F401  (Importing it registers the decoders.)
from .banks import BankConflicts
from .block import Block
from .decoding import decode
from .faults import KernelError
from .ptx import Module

_MOST_THREADS = 1024
_MOST_STATIC_BYTES = 48 * 1024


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
            if threads > (most := min(self.entry.max_threads, _MOST_THREADS)):
                raise KernelError(f"{threads} threads in a block, over the limit of {most}")
            if (static := block.shared.size - shared_bytes) > _MOST_STATIC_BYTES:
                raise KernelError(f"{static} bytes of static shared memory, over 48 KiB")
            if block.shared.size > stream.shared_limit:
                raise KernelError(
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
        except KernelError as fault:
            fault.launch = f"`{self.entry.name.removeprefix(entry_point(''))}`{where}"
            raise


@lru_cache(maxsize=8)
def _block(kernel: Kernel, threads: int, shared_bytes: int) -> Block:
    """Only a few are kept, since a block's registers can take tens of megabytes."""
    return Block(kernel.entry, threads, shared_bytes, decode)
