"""Run an op's kernels on the emulator, and count what that costs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.cuda import cache
from ..runtime.cuda.variant import unit_of
from ..runtime.op import Op
from ..runtime.plan import Unit
from ..runtime.planner import Planned
from .cases import Case, Tensors
from .emulator import FRAMEWORK, Array, EmulatedGpu
from .faults import blamed_on
from .planning import ARCHITECTURES

DEVICE = ARCHITECTURES["sm_90"]._replace(multiprocessors=2)
"""With so few multiprocessors, a persistent block takes a second turn within 20,000 elements."""
MAX_ELEMENTS = 8400
"""Two of the widest rows that are drawn."""

_CARD = EmulatedGpu(DEVICE)

# The seconds that one core takes. They are fixed, so that every machine checks the same calls.
_FOR_VARIANT = 0.1
_FOR_STATEMENT = 2.5e-4
_FOR_INSTRUCTION = 1.5e-5


def upload(array: NDArray[Any], name: str = "") -> Array:
    return Array.mirroring(_CARD.index, array, name)


def download(array: Array) -> NDArray[Any]:
    return array.get()


def compile_unit(unit: Unit) -> None:
    cache.ptx(unit)


def run_kernel(case: Case, op: Op, known: Tensors, wanted: tuple[bool, ...]) -> Tensors:
    with blamed_on("kernel", op):
        tensors = [
            upload(operand, name) if isinstance(operand, np.ndarray) else operand
            for name, operand in zip(op.inputs, case.operands(op, known), strict=True)
        ]
        results = op.run(FRAMEWORK, tensors, case.attributes, case.state, wanted)
    outputs = zip(op.output_names, results, strict=True)
    return {name: result.get() for name, result in outputs if result is not None}


class Meter:
    """An estimate of the time spent on compiling and emulating since it was made."""

    def __init__(self) -> None:
        self._executed = _CARD.stream.executed
        self._statements: dict[Unit, int] = {}

    def add(self, plans: Iterable[Planned]) -> None:
        for unit in map(unit_of, plans):
            self._statements[unit] = cache.ptx(unit).count(";")

    @property
    def seconds(self) -> float:
        compiling = sum(_FOR_VARIANT + _FOR_STATEMENT * n for n in self._statements.values())
        return compiling + _FOR_INSTRUCTION * (_CARD.stream.executed - self._executed)
