"""The bytes that a call must move."""

from __future__ import annotations

import math

from ...runtime.checking import infer
from ...runtime.plan import Device
from ...testing.case_specs import CaseSpec
from ...testing.faults import blamed_on
from ...testing.planning import plans
from ...testing.tensors import is_float


def bytes_moved(spec: CaseSpec, device: Device, *, differentiate: bool) -> int:
    """Every tensor that the kernels read or write, once for each kernel. Scratch is left out."""
    function, (op, inputs) = spec.subject.function, spec.flat()
    if spec.subject.op.composite:  # Its own tensors, and a gradient as large as each.
        checked = infer(op, inputs, [*spec.attributes.values()], op.everything)
        metas = [*checked.inputs.values(), *checked.outputs.values()]
        metas += filter(is_float, metas.copy() if differentiate else ())
        return sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in metas)
    total = 0
    with blamed_on("plan", op):
        arguments = spec.arguments(data=False)
        for _, call, plan, *_ in plans(function, arguments, device, differentiate=differentiate):
            for name, operand in {**call.inputs, **call.outputs}.items():
                tensor = call.metas.get(name, operand)  # As given, even if a plan copies it.
                total += (name not in plan.omit) * math.prod(tensor.shape) * tensor.dtype.itemsize
    return total
