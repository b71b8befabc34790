"""Count the wavefronts that accesses to shared memory take."""

from __future__ import annotations

from collections import Counter

import numpy as np

from .ordering import WARP
from .ptx import Instruction

_BANKS = 32
_BANK_BYTES = 4


class BankConflicts:
    """Print it for the lines with conflicts, the worst first.

    A warp's access is served in phases of 128 bytes: the whole warp for up to 4 bytes a lane, each
    half for 8, each quarter for 16. A phase takes one wavefront for each distinct word in its
    busiest bank.
    """

    def __init__(self) -> None:
        self.wavefronts: Counter[str] = Counter()
        self.excess: Counter[str] = Counter()
        """The wavefronts beyond one for each phase. Both are by opcode and source line."""

    def count(
        self, instruction: Instruction, threads: np.ndarray, offsets: np.ndarray, width: int
    ) -> None:
        phases = threads // min(WARP, _BANKS * _BANK_BYTES // width)
        # Wide accesses are aligned, so their first words conflict exactly when the others do.
        phases, words = np.divmod(np.unique(phases << 32 | offsets // _BANK_BYTES), 1 << 32)
        loads = np.zeros((phases[-1] + 1, _BANKS), int)
        np.add.at(loads, (phases, words % _BANKS), 1)
        busiest = loads.max(axis=1)
        line = f"{instruction.opcode} at {instruction.location}"
        self.wavefronts[line] += int(busiest.sum())
        self.excess[line] += int(busiest.sum() - np.count_nonzero(busiest))

    def __str__(self) -> str:
        lines = [f"{self.excess.total()} of {self.wavefronts.total()} wavefronts are conflicts"]
        lines += [
            f"  {excess} of {self.wavefronts[line]}: {line}"
            for line, excess in self.excess.most_common()
            if excess
        ]
        return "\n".join(lines)
