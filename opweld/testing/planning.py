"""Plan an op's kernels with no data, for a card that need not be there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..runtime import planner
from ..runtime.binding import bind
from ..runtime.composite import Composite
from ..runtime.cuda import gpu, variant
from ..runtime.cuda.nvrtc import Unit
from ..runtime.meta import Meta
from ..runtime.op import Op
from ..runtime.outline import InnerCall, outline
from ..runtime.plan import VECTOR_BYTES, Call, Device, Operand, Plan, dense

ARCHITECTURES = {
    "sm_80": Device("A100", 80, 108, 166912, 2048),
    "sm_86": Device("RTX 3090", 86, 82, 101376, 1536),
    "sm_89": Device("RTX 4090", 89, 128, 101376, 1536),
    "sm_90": Device("H100", 90, 132, 232448, 2048),
    "sm_100": Device("B200", 100, 148, 232448, 2048),
    "sm_120": Device("RTX 5090", 120, 170, 101376, 1536),
}
"""A typical card of each architecture."""


class Planned(NamedTuple):
    op: Op
    call: Call
    plan: Plan

    @property
    def unit(self) -> Unit:
        return variant.unit_of(self.op.struct, self.op.generated_folder, self.call, self.plan)


def local_device() -> Device | None:
    """CuPy's current GPU, if there is one that the kernels support."""
    try:
        import cupy

        return gpu.describe_device(cupy.cuda.runtime.getDevice())
    except (ImportError, RuntimeError):
        return None


def plans(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    device: Device,
    *,
    differentiate: bool = True,
    needs: Collection[str] | None = None,
) -> Iterator[Planned]:
    """The plans of `function(**arguments)`, whose tensors are NumPy arrays or `Meta`s.

    An array lends its strides and alignment; a `Meta` is contiguous. With `differentiate`, the
    forward also writes what the gradient saves, and the gradient for the inputs in `needs` (by
    default, all) follows it. Each output's gradient is laid out like it, or is
    `<output>_grad` in `arguments`. A composite's plans are those of the ops that it calls, with
    every gradient.
    """
    op: Op = vars(function)["op"]
    differentiable = op.gradient or isinstance(op, Composite)
    grad_names = [f"{name}_grad" for name in op.outputs._fields] if differentiable else []
    own = {name: each for name, each in arguments.items() if name not in grad_names}
    _, tensors, attributes, _, _ = bind(function, (), own)
    if not isinstance(op, Composite):
        grads = {name: arguments[name] for name in grad_names if name in arguments}
        yield from _plans_of(op, tensors, attributes, grads, device, differentiate, needs)
        return
    operands = [None if each is None else operand_of(each) for each in tensors]
    for step in outline(op, operands, attributes):
        if isinstance(step, InnerCall):
            yield from _plans_of(*step, {}, device, differentiate, None)


def _plans_of(
    op: Op,
    tensors: Sequence[Any],
    attributes: Sequence[Any],
    grads: Mapping[str, Any],
    device: Device,
    differentiate: bool,
    needs: Collection[str] | None,
) -> Iterator[Planned]:
    gradient = op.gradient if differentiate else None
    attributes, draws = op.check_attributes(*attributes)
    known = dict(zip(op.inputs, tensors, strict=True))

    def planned(each: Op, wanted: tuple[bool, ...]) -> Iterator[Planned]:
        given = [known.get(name) for name in each.inputs]
        metas = [None if one is None else Meta(one.shape, one.dtype) for one in given]
        checked = planner.infer(each, metas, attributes, wanted)
        operands = {
            name: operand_of(one)
            for name, one in zip(each.inputs, given, strict=True)
            if one is not None and each.reads(name, given)
        }
        call, plan, _ = planner.plan_for(each, operands, attributes, draws, checked, device)
        for name in checked.outputs.keys() - plan.omit:
            known[name] = known[f"{name}_grad"] = call.outputs[name]
        yield Planned(each, call, plan)

    yield from planned(op, op.kept if gradient else op.public)
    if gradient:
        known |= grads
        present = [name for name in needs or op.inputs if known[name] is not None]
        if any(wanted := gradient.op.wanted(present)):
            yield from planned(gradient.op, wanted)


def operand_of(tensor: Any) -> Operand:
    if isinstance(tensor, Operand):
        return tensor
    if isinstance(tensor, Meta):
        return dense(tensor)
    strides = tuple(stride // tensor.itemsize for stride in tensor.strides)
    return Operand(tensor.shape, tensor.dtype, strides, tensor.ctypes.data % VECTOR_BYTES)
