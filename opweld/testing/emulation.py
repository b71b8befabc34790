"""Run an op's kernels on the emulator."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.cuda import cache
from ..runtime.op import Op
from ..runtime.plan import Unit
from .cases import Case, Tensors
from .emulator import FRAMEWORK, Array, EmulatedGpu
from .faults import blamed_on
from .planning import ARCHITECTURES

DEVICE = ARCHITECTURES["sm_90"]._replace(multiprocessors=2)
"""With so few multiprocessors, a persistent block takes a second turn within 20,000 elements."""

_CARD = EmulatedGpu(DEVICE)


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


def executed() -> int:
    """How many instructions the emulator has run."""
    return _CARD.stream.executed
