"""An emulated card, behind the interface of a real one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from ...runtime.cuda import cache
from ...runtime.plan import Device, TensorMap, Unit
from ...runtime.protocol import Grid, Launcher
from .banks import BankConflicts
from .descriptors import Descriptor
from .kernel import Kernel, Stream
from .ptx import Module

GPUS: list[EmulatedGpu] = []


class EmulatedGpu:
    """It runs each kernel's PTX on the CPU, at once.

    With `reverse`, the last block of each launch runs first. With `count_conflicts`,
    `stream.conflicts` adds up the wavefronts of shared memory.
    """

    def __init__(
        self, device: Device, reverse: bool = False, count_conflicts: bool = False
    ) -> None:
        self.device, self.index = device, len(GPUS)
        conflicts = BankConflicts() if count_conflicts else None
        self.stream = Stream(device.shared_bytes, reverse, conflicts)
        GPUS.append(self)

    def load(self, unit: Unit, entry_points: Sequence[str], sizes: Sequence[int]) -> Launcher:
        spans = [*pairwise(accumulate(sizes, initial=0))]
        names = tuple(entry_points)
        kernels_of(unit, names)  # A fault in the source shows now, as it does on a real card.

        def launch(parameters: bytes, grids: Sequence[Grid], stream: int) -> None:
            arguments = [parameters[start:stop] for start, stop in spans]
            for kernel, grid in zip(kernels_of(unit, names), grids, strict=True):
                kernel.launch(grid, arguments, self.stream)

        return launch

    def tensor_map(self, description: TensorMap, dtype: str, address: int) -> bytes:
        return Descriptor.of(description, np.dtype(dtype), address).encode()


@lru_cache(maxsize=64)
def kernels_of(unit: Unit, names: tuple[str, ...]) -> tuple[Kernel, ...]:
    module = Module(cache.ptx(unit))
    return tuple(Kernel(module, name) for name in names)
