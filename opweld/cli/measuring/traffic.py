"""The bytes that a call must move."""

from __future__ import annotations

import math

from ...runtime.plan import Device
from ...testing.case_specs import CaseSpec
from ...testing.faults import blamed_on
from ...testing.planning import plans
from ...testing.tensors import is_float


def bytes_moved(spec: CaseSpec, device: Device, *, differentiate: bool) -> int:
    """Every tensor that the kernels read or write, once for each kernel. Scratch is left out."""
    function = spec.subject.function
    if spec.subject.op.composite:  # Its own tensors, and a gradient as large as each.
        outputs = vars(function)["op"].infer_meta(**spec.arguments(data=False))
        metas = [*spec.metas.values(), *filter(None, outputs)]
        metas += filter(is_float, metas.copy() if differentiate else ())
        return sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in metas)
    total = 0
    with blamed_on("plan", vars(function)["op"]):
        arguments = spec.arguments(data=False)
        for _, call, plan, _ in plans(function, arguments, device, differentiate=differentiate):
            for name, operand in {**call.inputs, **call.outputs}.items():
                tensor = spec.metas.get(name, operand)  # As given, even if a plan copies it.
                total += (name not in plan.omit) * math.prod(tensor.shape) * tensor.dtype.itemsize
    return total
