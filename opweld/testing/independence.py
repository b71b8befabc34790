"""Hold an op to its independent axes: half of a call must give half of its results."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import axes
from ..runtime.checking import infer
from .cases import Case
from .faults import Fault

_TOLERANCE = 1e-9


def check_independence(case: Case) -> None:
    """Calls take turns at the axes, by their sizes."""
    op = case.op
    if case.state is not None or not op.independent:
        return
    metas = [case.metas.get(name) for name in op.inputs]
    found = axes.independent_axes(op, infer(op, metas, case.attributes, op.everything))
    if not found:
        return
    wanted = found[sum(sum(x.shape) for x in case.inputs.values()) % len(found)]
    mesh = [axes.MeshAxis(2, [*wanted.items()])]
    (axis,) = axes.cuts(op, metas, case.attributes, op.everything, mesh, may_be_uneven=True)

    def half(name: str, array: NDArray[Any]) -> NDArray[Any]:
        return np.array_split(array, 2, axis[name])[1] if name in axis else array

    halves = {name: half(name, array) for name, array in case.inputs.items()}
    part = Case(case.function, case.arguments | halves)
    whole = case.reference(op, case.inputs, np.float64)
    for name, got in part.reference(op, part.inputs, np.float64).items():
        want = half(name, whole[name]).astype(np.float64)
        largest = np.abs(want).max(initial=1, where=np.isfinite(want))
        if not np.allclose(got.astype(np.float64), want, 0, _TOLERANCE * largest, equal_nan=True):
            raise Fault(
                "independent",
                f"`{name}` of `{op.name}` changes when the call is cut in two along its axis "
                f"{axis[name]}, so that axis is not independent",
            )
