"""Plan an op's kernels with no data, for a card that need not be there."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ..runtime import planner
from ..runtime.binding import bind
from ..runtime.checking import infer
from ..runtime.cuda import driver
from ..runtime.meta import Meta
from ..runtime.op import Op
from ..runtime.plan import VECTOR_BYTES, Device, Operand, dense
from ..runtime.planner import Planned
from ..runtime.tracing.layouts import InnerCall, inner_work
from ..runtime.tracing.tracer import trace
from ..runtime.unrolling import declared_name, grad_name

ARCHITECTURES = {
    "sm_80": Device("A100", 80, 108, 166912, 2048),
    "sm_86": Device("RTX 3090", 86, 82, 101376, 1536),
    "sm_89": Device("RTX 4090", 89, 128, 101376, 1536),
    "sm_90": Device("H100", 90, 132, 232448, 2048),
    "sm_100": Device("B200", 100, 148, 232448, 2048),
    "sm_120": Device("RTX 5090", 120, 170, 101376, 1536),
}
"""A typical card of each architecture."""


def local_device() -> Device | None:
    """CuPy's current GPU, if there is one that the kernels support."""
    try:
        import cupy

        return driver.gpu(cupy.cuda.runtime.getDevice()).device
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
    declared: Op = vars(function)["op"]
    grad_names = (
        [*map(grad_name, declared.output_names)] if declared.gradient or declared.body else []
    )
    grads = {name: x for name, x in arguments.items() if declared_name(name) in grad_names}
    own = {name: argument for name, argument in arguments.items() if name not in grads}
    op, tensors, attributes, _, _ = bind(function, (), own)
    if not op.body:
        yield from _plans_of(op, tensors, attributes, grads, device, differentiate, needs)
        return
    for call in inner_calls(op, tensors, attributes):
        yield from _plans_of(*call[:3], {}, device, differentiate, None)


def inner_calls(op: Op, tensors: Sequence[Any], attributes: Sequence[Any]) -> list[InnerCall]:
    """Those of a composite's body, on NumPy arrays or `Meta`s. Any group has one rank."""
    operands = [None if tensor is None else operand_of(tensor) for tensor in tensors]
    graph = trace(
        op, [operand and Meta(operand.shape, operand.dtype) for operand in operands], attributes
    )
    return [work for work in inner_work(graph, operands) if isinstance(work, InnerCall)]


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

    def planned(entry: Op, wanted: tuple[bool, ...]) -> Iterator[Planned]:
        given = [known.get(name) for name in entry.inputs]
        metas = [None if tensor is None else Meta(tensor.shape, tensor.dtype) for tensor in given]
        checked = infer(entry, metas, attributes, wanted)
        operands = {
            name: operand_of(tensor)
            for name, tensor in zip(entry.inputs, given, strict=True)
            if tensor is not None and entry.reads(name, given)
        }
        found = planner.plan_for(entry, operands, attributes, draws, checked, device)
        for name in checked.outputs.keys() - found.plan.omit:
            known[name] = known[grad_name(name)] = found.call.outputs[name]
        yield found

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
