"""Say how a call would run, without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import planner
from .abi import BACKEND
from .binding import bind
from .checking import Checked, check_inputs, infer
from .composite import Composite
from .cuda import tables
from .meta import Meta
from .op import Op
from .plan import Device, Launch, Operand, dense
from .protocol import Framework, Tensor
from .spec import Attributes
from .tracing.graph import as_bits
from .tracing.layouts import InnerCall, inner_work
from .unrolling import declared_name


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
            f"  {launch.function}: {launch.blocks} blocks of {launch.threads} threads, "
            f"{launch.shared_bytes} bytes of dynamic shared memory"
            for launch in self.launches
        ]
        return "\n".join(lines + [f"  - {note}" for note in self.notes])

    def __contains__(self, text: str) -> bool:
        return text in repr(self)


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which kernel `op(*args, **kwargs)` would run, its launch shape, and why not a faster one.

    The call is checked as it would be, but nothing is compiled, launched or drawn.
    """
    declared, tensors, attributes, _, needs = bind(op, args, kwargs)
    framework, is_raw = declared.framework(tensors), vars(op)["is_raw"]
    attributes, _ = declared.check_attributes(*attributes)
    with framework.scope(declared, declared.inputs, tensors) as tensors:
        tracked = (False,) * len(tensors) if is_raw else framework.needs_gradient(tensors)
        tensors = declared.operands(framework, tensors)
        metas = check_inputs(declared, framework, tensors, readable=True)
        index = next(
            (framework.device(tensor) for tensor in tensors if framework.owns(tensor)), None
        )
        device = None if index is None else framework.gpu(index).device
        operands = [_operand(framework, tensor, device) for tensor in tensors]
        if isinstance(declared, Composite):
            graph = declared.graph(framework, tensors, attributes, tracked)
            steps = tuple(
                step if isinstance(step, str) else _inner(framework, step, device, as_bits(tracked))
                for step in inner_work(graph, operands, framework.primitives.product_name)
            )
            place = device.name if device else "the CPU"
            return Explanation(
                declared.name, "composite", place, declared.body, (), (), steps=steps
            )
    wanted = (
        declared.wanted(needs) if is_raw else declared.kept if any(tracked) else declared.public
    )
    checked = infer(declared, metas, attributes, wanted)
    return _explained(framework, declared, operands, attributes, checked, device)


def _operand(framework: Framework, tensor: Tensor, device: Device | None) -> Operand | None:
    if not framework.owns(tensor):
        return None
    if device is None:
        return dense(framework.meta(tensor))
    key: list[Any] = []
    framework.describe([tensor], key)
    return framework.operand(key[0])


def _inner(
    framework: Framework, call: InnerCall, device: Device | None, tracked: int
) -> Explanation:
    op, operands, attributes, sources = call
    metas = [operand and Meta(operand.shape, operand.dtype) for operand in operands]
    checked = infer(op, metas, attributes, op.kept if sources & tracked else op.public)
    return _explained(framework, op, operands, attributes, checked, device)


def _explained(
    framework: Framework,
    op: Op,
    operands: Sequence[Operand | None],
    attributes: Attributes,
    checked: Checked,
    device: Device | None,
) -> Explanation:
    _, draws = op.check_attributes(*attributes)
    reason = "a mask follows its own random state" if draws else "it has no independent axes"
    looping = [f"`vmap` would be a loop: {reason}"] if draws or not op.independent else []
    given = dict.fromkeys(declared_name(name) for name in op.inplace if name in checked.inputs)
    written = [f"`{name}` is written in place" for name in given if op.writes]
    if device is None:
        planner.check_on_cpu(op, attributes)
        note = "the CUDA kernel was passed over: the inputs are in host memory"
        return Explanation(
            op.name, "numpy", "the CPU", op.reference, (), (note, *written, *looping)
        )
    inputs = {name: operand for name, operand in zip(op.inputs, operands, strict=True) if operand}
    deterministic = framework.deterministic()
    planned = planner.plan_for(op, inputs, attributes, draws, checked, device, deterministic)
    _, call, plan, copies, positions = planned
    copied = (f"`{name}` is copied first: the kernel cannot index its layout" for name in copies)
    staged = (name for name in call.inplace if name in copies or name not in planned.aliases)
    written += [
        f"the new `{name}` is written elsewhere, and then copied into it" for name in staged
    ]
    launches = tuple(launch for one in tables.launched(planned) for launch in one.plan.launches)
    shared = [f"{len(positions)} positions of its lists share these launches"] if positions else []
    notes = (*plan.notes, *copied, *written, *shared, *looping)
    kernel = None if isinstance(op.kernel, str) else call.attributes[BACKEND]
    return Explanation(op.name, "cuda", device.name, plan.source.name, launches, notes, kernel)
