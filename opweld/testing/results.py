"""What was checked of an op, and what was not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..codegen.source.diagnostics import count

Kernels = Literal["run", "emulated", "compiled", "planned", "skipped", "absent"]
"""How far the kernels were tested."""


@dataclass(frozen=True)
class Result:
    """What was checked. `str()` says it in a line."""

    op: str
    calls: int
    gradients: tuple[str, ...]
    """The inputs whose gradient matched finite differences."""
    kernels: Kernels
    kernel_calls: int = 0
    """On how many calls the kernels matched the reference."""
    not_run: tuple[str, ...] = ()
    """Each reason for which the kernels of some call were not run."""
    composite: bool = False
    untried: tuple[str, ...] = ()
    """The declared choices that InferMeta or `require` refused in every call that was drawn."""

    def __str__(self) -> str:
        gradients = "gradients match finite differences" if self.gradients else "no gradient"
        if self.composite and not self.gradients:
            gradients = "gradients NOT CHECKED (that takes float64, and ops that have one)"
        parts = ["shapes match InferMeta", gradients]
        if self.kernels == "run":
            parts.append("kernels match the reference")
        elif self.kernels == "emulated":
            parts.append(
                f"kernels match the reference (emulated, {count(self.kernel_calls, 'call')})"
            )
        if self.not_run:
            which = "some kernels" if self.kernels in ("run", "emulated") else "kernels"
            parts.append(f"{which} NOT RUN ({', '.join(self.not_run)})")
        if self.untried:
            parts.append(f"NOT TRIED (no valid call was drawn): {', '.join(self.untried)}")
        return f"{self.op}: {count(self.calls, 'call')}; {'; '.join(parts)}"
