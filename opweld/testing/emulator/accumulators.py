"""The registers that a `wgmma` in flight has yet to write.

PTX copies such registers freely, since the assembler merges the copies. So each holds a *ticket*,
a signalling NaN that names the product and its place in it. A `mov` carries the ticket along, the
next `wgmma` looks through it, and the wait exchanges every copy of it for the value. Any other use
of a ticket is a fault.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .faults import KernelError
from .ordering import WARPGROUP
from .ptx import Instruction, Register

_INFINITY = 0x7F800000
_PLACE_BITS = 7
_SERIALS = 1 << 15


class _Product(NamedTuple):
    instruction: Instruction
    group: int
    time: int
    values: np.ndarray


class Accumulators:
    def __init__(self, instructions: Sequence[Instruction], lanes: int) -> None:
        reached = _reached_by_tickets(instructions)
        self._bank = ~np.zeros((len(reached), lanes), np.uint32)
        self._rows = {register: row for row, register in enumerate(reached)}
        self.registers = dict(zip(reached, self._bank, strict=True))
        """The storage of each register that may come to hold a ticket."""

    def reset(self) -> None:
        self._in_flight: dict[int, _Product] = {}
        self._serial = 0

    def rows(self, registers: Sequence[Register]) -> np.ndarray:
        return np.array([self._rows[register] for register in registers])

    def in_flight(self, rows: np.ndarray, group: int) -> bool:
        return _serial_of(int(self._bank[rows[0], group * WARPGROUP])) in self._in_flight

    def peek(self, rows: np.ndarray, group: int) -> np.ndarray:
        """What a warpgroup's registers will hold, once all that is in flight has finished."""
        words = self._bank[rows, _threads(group)]
        serials, places = _serial_of(words[:, 0]), words[:, 0] % (1 << _PLACE_BITS)
        for serial in self._in_flight.keys() & set(serials.tolist()):
            holding = serials == serial
            words[holding] = self._in_flight[serial].values[places[holding]]
        return words

    def start(
        self, instruction: Instruction, rows: np.ndarray, group: int, time: int, words: np.ndarray
    ) -> None:
        self._serial = self._serial % (_SERIALS - 1) + 1
        self._in_flight[self._serial] = _Product(instruction, group, time, words)
        tickets = _INFINITY + (self._serial << _PLACE_BITS) + np.arange(len(rows))
        self._bank[rows, _threads(group)] = tickets[:, None]

    def finish(self, group: int, time: int) -> None:
        """Deliver a warpgroup's products that were started by `time`."""
        done = [
            serial
            for serial, product in self._in_flight.items()
            if product.group == group and product.time <= time
        ]
        rows = np.flatnonzero(np.isin(_serial_of(self._bank[:, group * WARPGROUP]), done))
        self._bank[rows, _threads(group)] = self.peek(rows, group)
        for serial in done:
            del self._in_flight[serial]

    def check_usable(self, registers: Sequence[Register], mask: np.ndarray) -> None:
        if self._in_flight:
            thread = mask.argmax()
            for register in registers:
                if product := self._in_flight.get(
                    _serial_of(int(self.registers[register][thread]))
                ):
                    raise KernelError(
                        f"{register.name} is used before a wgmma.wait_group covers "
                        f"{product.instruction}"
                    )


def is_copy(instruction: Instruction) -> bool:
    """Whether it moves one whole register to another."""
    return instruction.opcode.startswith("mov.") and all(
        isinstance(operand, Register) for operand in instruction.operands
    )


def _reached_by_tickets(instructions: Sequence[Instruction]) -> list[Register]:
    products = [
        instruction
        for instruction in instructions
        if instruction.opcode.startswith("wgmma.mma_async")
    ]
    reached = list(
        dict.fromkeys(register for product in products for register in product.operands[0])
    )
    copies = defaultdict(list)
    for move in filter(is_copy, instructions if products else ()):
        copies[move.operands[1]].append(move.operands[0])
    for register in reached:  # It grows as it is walked.
        reached += copies.pop(register, ())
    return list(dict.fromkeys(reached))


def _serial_of(word: Any) -> Any:
    return (word ^ _INFINITY) >> _PLACE_BITS


def _threads(group: int) -> slice:
    return slice(group * WARPGROUP, (group + 1) * WARPGROUP)
