"""Say how a call would run, without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import planner
from .abi import BACKEND
from .binding import bind
from .composite import Composite
from .cuda import gpu
from .meta import Meta
from .op import Op
from .outline import InnerCall, outline
from .plan import Device, Launch, Operand, dense


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read its fields."""

    op: str
    backend: str
    """`cuda`, `numpy` or `composite`."""
    device: str
    body: str
    """The CUDA source's name, or the Python function's."""
    launches: tuple[Launch, ...]
    notes: tuple[str, ...]
    kernel: str | None = None
    """Which of the op's named kernels it is."""
    steps: tuple[Explanation | str, ...] = ()
    """A composite's inner ops, and in words its products, copies and collectives."""

    def __repr__(self) -> str:
        if self.backend == "composite":
            inner = (f"  {line}" for step in self.steps for line in str(step).splitlines())
            return "\n".join([f"{self.op} on {self.device}: composite {self.body}", *inner])
        name = f" `{self.kernel}`" if self.kernel else ""
        kind = f"CUDA kernel{name} from" if self.backend == "cuda" else "NumPy reference"
        lines = [f"{self.op} on {self.device}: {kind} {self.body}"]
        lines += [
            f"  {each.function}: {each.blocks} blocks of {each.threads} threads, "
            f"{each.shared_bytes} bytes of dynamic shared memory"
            for each in self.launches
        ]
        return "\n".join(lines + [f"  - {note}" for note in self.notes])

    def __contains__(self, text: str) -> bool:
        return text in repr(self)


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernel `op(*args, **kwargs)` would run, its launch shape, and why not a faster one.

    The call is checked as it would be, but nothing is compiled, launched or drawn.
    """
    declared, tensors, attributes, _, needs = bind(op, args, kwargs)
    adapter = declared.adapter_for(tensors)
    is_raw = op.__module__.endswith(".raw")
    tracks = not is_raw and adapter.tracks_gradient(tensors)
    attributes, draws = declared.check_attributes(*attributes)
    if isinstance(declared, Composite):
        return _explain_composite(declared, tensors, attributes, is_raw, tracks)
    wanted = declared.wanted(needs) if is_raw else declared.kept if tracks else declared.public
    tensors = declared.without_unread_data(adapter, tensors)
    index, checked = planner.check(declared, adapter, tensors, attributes, wanted)
    if index is None:
        return _on_cpu(declared)
    operands = planner.operands_of(declared, adapter, tensors)
    return _on_gpu(declared, operands, attributes, draws, checked, gpu.describe_device(index))


def _on_cpu(op: Op) -> Explanation:
    note = "the CUDA kernel was passed over: the inputs are in host memory"
    return Explanation(op.name, "numpy", "the CPU", op.reference, (), (note,))


def _on_gpu(
    op: Op,
    operands: Mapping[str, Operand],
    attributes: Sequence[Any],
    draws: bool,
    checked: planner.Checked,
    device: Device,
) -> Explanation:
    call, plan, copies = planner.plan_for(op, operands, attributes, draws, checked, device)
    copied = (f"`{name}` is copied first: the kernel cannot index its layout" for name in copies)
    notes = (*plan.notes, *copied)
    kernel = None if isinstance(op.kernel, str) else call.attributes[BACKEND]
    return Explanation(op.name, "cuda", device.name, plan.source.name, plan.launches, notes, kernel)


def _explain_composite(
    op: Composite, tensors: Sequence[Any], attributes: Sequence[Any], is_raw: bool, tracks: bool
) -> Explanation:
    arrays = op.primitives_for(tensors)
    tensors = arrays.adapter.views(op, op.inputs, tensors)
    op.check(arrays, tensors, attributes)
    if is_raw:
        tensors = [None if each is None else arrays.detach(each) for each in tensors]
    index = arrays.adapter.device(next(each for each in tensors if each is not None))
    device = None if index is None else gpu.describe_device(index)
    operand = arrays.adapter.operand if device else lambda each: dense(arrays.meta(each))
    operands = [None if each is None else operand(each) for each in tensors]
    steps = tuple(
        step if isinstance(step, str) else _explain_inner(step, device, tracks)
        for step in outline(op, operands, attributes, arrays, arrays.epilogues(tensors))
    )
    place = device.name if device else "the CPU"
    return Explanation(op.name, "composite", place, op.body, (), (), steps=steps)


def _explain_inner(call: InnerCall, device: Device | None, tracks: bool) -> Explanation:
    op, operands, attributes = call
    if device is None:
        return _on_cpu(op)
    metas = [each and Meta(each.shape, each.dtype) for each in operands]
    checked = planner.infer(op, metas, attributes, op.kept if tracks else op.public)
    given = {name: each for name, each in zip(op.inputs, operands, strict=True) if each}
    return _on_gpu(op, given, attributes, op.check_attributes(*attributes)[1], checked, device)
