"""Hold what gives an op's forward-mode and second derivatives to the op's own reference."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

from ..runtime import derivatives
from ..runtime.checking import check_inputs, infer
from ..runtime.frameworks.numpy.framework import FRAMEWORK as NUMPY
from ..runtime.unrolling import grad_name
from .cases import Case, Tensors
from .faults import Fault, blamed_on
from .gradients import check_gradients
from .tensors import is_float, tensor

_TOLERANCE = 1e-7
_DIRECTION_SEED = 1 << 21


def check_higher_order(case: Case) -> None:
    """A twin must give the op's results. A formula's tangents must be its gradient's transpose."""
    op = case.op
    if not (op.is_smooth and case.needs):
        return
    inputs = {k: v.astype(np.float64) if is_float(v) else v for k, v in case.inputs.items()}
    tensors = [*map(inputs.get, op.inputs)]
    try:
        infer(op, check_inputs(op, NUMPY, tensors), case.attributes, op.public)
    except TypeError:  # It refuses float64, and rounding would hide most faults.
        return
    outputs = case.reference(op, inputs, np.float64)
    if op.twin:
        _check_twin(case, tensors, outputs)
    else:
        _check_tangents(case, inputs, outputs)


def _check_twin(case: Case, tensors: list[Any], outputs: Tensors) -> None:
    op = case.op
    with blamed_on("twin", op):
        found = derivatives.run_twin(op, tensors, case.attributes, case.state)
    for name, got, is_public in zip(op.output_names, found, op.public, strict=True):
        want: Any = outputs.get(name) if is_public else None
        if np.shape(got) != np.shape(want) or (got is None) != (want is None):
            raise Fault("twin", f"`{op.twin}` gives `{name}` another shape than `{op.name}` does")
        if want is not None and (error := _error(got, want)) > max(_TOLERANCE, _unit(got)):
            message = f"`{name}` of `{op.twin}` differs from that of `{op.name}` by {error:.2g}"
            raise Fault("twin", f"{message} of its largest value")


def _check_tangents(case: Case, inputs: Tensors, outputs: Tensors) -> None:
    op, tensors = case.op, [*map(inputs.get, case.op.inputs)]
    directions = [
        tensor(inputs[name].shape, np.float64, seed=_DIRECTION_SEED + i)
        if name in case.needs
        else None
        for i, name in enumerate(op.inputs)
    ]
    with blamed_on("gradient", op):
        made, operands = derivatives.tangent_call(op, NUMPY, tensors, directions)
    arguments = made.arguments(operands, case.attributes)
    arguments |= {"generator": case.state} if case.state else {}
    second = Case(getattr(import_module(f"{made.package}.api"), made.name), arguments)
    tangents = second.reference(made, second.inputs, np.float64)
    grads = {k: v.astype(np.float64) for k, v in next(case.output_grads(outputs), {}).items()}
    gradients = case.exact_gradients(inputs, outputs, grads)
    forwards = [grads[grad_name(k)] * v for k, v in tangents.items() if grad_name(k) in grads]
    backwards = [
        gradients[k] * t for k, t in zip(op.inputs, directions, strict=True) if t is not None
    ]
    sums = [sum(np.sum(term) for term in terms) for terms in (forwards, backwards)]
    size = sum(np.sum(np.abs(term)) for term in (*forwards, *backwards))
    if abs(sums[0] - sums[1]) > _TOLERANCE * (1 + size):
        raise Fault(
            "gradient", f"the tangents of `{op.name}` are not the transpose of its gradient"
        )
    check_gradients(second, grads)


def _unit(array: Any) -> float:
    return 8 * float(np.finfo(np.float32).eps) if array.dtype.itemsize < 8 else 0


def _error(got: Any, want: Any) -> float:
    got, want = (np.asarray(array, np.float64) for array in (got, want))
    is_finite = np.isfinite(want)
    gaps = np.where(np.isfinite(got), np.abs(got - want), np.inf)[is_finite]
    return float(gaps.max(initial=0) / max(np.abs(want[is_finite]).max(initial=0), 1e-3))
