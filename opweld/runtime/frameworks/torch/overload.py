"""One of the names that an op has in the dispatcher."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...spec import OpSpec
from . import flops
from .schema import Operands, Schema


class Overload:
    """It returns some of the op's outputs."""

    def __init__(
        self,
        op: OpSpec,
        schema: Schema,
        library: torch.library.Library,
        name: str,
        shown: tuple[bool, ...],
    ) -> None:
        self.shown, self.schema = shown, schema
        self._positions = [i for i, is_shown in enumerate(shown) if is_shown]
        text = schema.text(name, [op.output_names[i] for i in self._positions])
        library.define(text, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(getattr(torch.ops, op.library), name).default

    def __call__(self, call: Operands) -> list[Any]:
        flops.update_counters()
        return self.spread(self.overload(*self.schema.pack(call)))

    def returns(self, outputs: Sequence[Any]) -> Any:
        """What this entry returns, given every output."""
        shown = tuple(outputs[i] for i in self._positions)
        return shown[0] if len(shown) == 1 else shown

    def spread(self, result: Any) -> list[Any]:
        """Every output, with None for those that this entry does not return."""
        values = iter([result] if len(self._positions) == 1 else result)
        return [next(values) if is_shown else None for is_shown in self.shown]
