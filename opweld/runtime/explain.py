"""Say how a call would run, without running it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import gpu, planner
from .abi import BACKEND
from .binding import bind
from .plan import Launch


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read its fields."""

    op: str
    backend: str
    """`cuda` or `numpy`."""
    device: str
    body: str
    """The CUDA source's name, or the reference function's."""
    launches: tuple[Launch, ...]
    notes: tuple[str, ...]
    kernel: str | None = None
    """Which of the op's named kernels it is."""

    def __repr__(self) -> str:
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
    if op.__module__.endswith(".raw"):
        wanted = declared.wanted(needs)
    else:
        wanted = declared.kept if adapter.tracks_gradient(tensors) else declared.public
    tensors = declared.without_unread_data(adapter, tensors)
    attributes, draws = declared.check_attributes(*attributes)
    index, checked = planner.check(declared, adapter, tensors, attributes, wanted)
    if index is None:
        note = "the CUDA kernel was passed over: the inputs are in host memory"
        return Explanation(declared.name, "numpy", "the CPU", declared.reference, (), (note,))
    device = gpu.describe_device(index)
    operands = planner.operands_of(declared, adapter, tensors)
    call, plan, copies = planner.plan_for(declared, operands, attributes, draws, checked, device)
    copied = (f"`{name}` is copied first: the kernel cannot index its layout" for name in copies)
    notes = (*plan.notes, *copied)
    kernel = None if isinstance(declared.kernel, str) else call.attributes[BACKEND]
    return Explanation(
        declared.name, "cuda", device.name, plan.source.name, plan.launches, notes, kernel
    )
