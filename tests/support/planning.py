"""Plan an op's kernels for a card that is not there."""

import numpy as np

from opweld import Meta
from opweld.runtime import planner, variant
from opweld.runtime.binding import bind
from opweld.runtime.plan import VECTOR_BYTES, Device, Operand

H100 = Device("H100", 90, 132, 232448, 2048)
A100 = Device("A100", 80, 108, 166912, 2048)
RTX_3090 = Device("RTX 3090", 86, 82, 101376, 1536)


def plans(case, arguments, device):
    """(op, call, plan) for the forward and for the gradient. Inputs are NumPy arrays."""
    op, tensors, attributes, _, _ = bind(case.op, (), arguments)
    attributes, draws = op.check_attributes(*attributes)
    known = {name: each for name, each in zip(op.inputs, tensors, strict=True) if each is not None}
    for each_op in (op, op.gradient.op):
        given = [known.get(name) for name in each_op.inputs]
        metas = [None if each is None else Meta(each.shape, each.dtype) for each in given]
        checked = planner.infer(each_op, metas, attributes, each_op.everything)
        operands = {
            name: _operand(each)
            for name, each in zip(each_op.inputs, given, strict=True)
            if each is not None and each_op.reads(name, given)
        }
        call, plan, _ = planner.plan_for(each_op, operands, attributes, draws, checked, device)
        yield each_op, call, plan
        for name, meta in checked.outputs.items():
            known[name] = known[f"{name}_grad"] = np.empty(meta.shape, meta.dtype)


def units(case, arguments, device):
    for op, call, plan in plans(case, arguments, device):
        yield variant.unit_of(op.struct, op.generated_folder, call, plan)


def _operand(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Operand(array.shape, array.dtype, strides, array.ctypes.data % VECTOR_BYTES)
