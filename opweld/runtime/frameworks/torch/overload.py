"""One of the names that an op has in the dispatcher."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from ...checking import check_inputs, infer
from ...op import Op
from ...spec import Mask
from ...unrolling import declared_name
from . import flops
from .arrays import ARRAYS
from .schema import Operands, Schema


class Overload:
    """It returns some of the op's outputs, but none that it writes in place.

    A list holds those of its tensors that there are.
    """

    def __init__(
        self, op: Op, schema: Schema, library: torch.library.Library, name: str, shown: Mask
    ) -> None:
        self.schema = schema
        self._shown = [*compress(op.output_names, shown)]
        written = op.inplace.values() if op.writes else ()
        self._returned = [output for output in self._shown if output not in written]
        library.define(schema.text(name, self._returned), tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(getattr(torch.ops, op.library), name).default

    def __call__(self, call: Operands) -> list[Any]:
        flops.update_counters()
        return self.spread(call, self.overload(*self.schema.pack(call)))

    def wanted(self, call: Operands) -> Mask:
        names = call.op.output_names
        if call.wanted is None:
            return tuple(declared_name(name) in self._shown for name in names)
        if len(call.wanted) != len(names):
            raise ValueError(
                f"{call.op.name}: `output_mask` must have one entry for each of {list(names)}, "
                f"got {len(call.wanted)}"
            )
        return tuple(call.wanted)

    def returns(self, op: Op, outputs: Sequence[Any]) -> Any:
        """What this entry returns, given every output."""
        named = op.named(outputs)._asdict()
        shown = [
            [x for x in named[name] or () if x is not None] if name in op.lists else named[name]
            for name in self._returned
        ]
        return shown[0] if len(shown) == 1 else tuple(shown) or None

    def spread(self, call: Operands, result: Any) -> list[Any]:
        """Every output, with None for those that this entry does not give."""
        op, results = call.op, [result] if len(self._returned) == 1 else result or ()
        found = dict(zip(self._returned, results, strict=True))
        if op.lists:
            metas = check_inputs(op, ARRAYS, call.tensors)
            present = infer(op, metas, call.attributes, self.wanted(call)).outputs
            lists = {name: iter(items) for name, items in found.items() if name in op.lists}
            found |= {
                n: next(lists[declared_name(n)]) for n in present if declared_name(n) in lists
            }
        outputs = [found.get(name) for name in op.output_names]
        for i, o in op.aliased if op.writes else ():
            outputs[o] = call.tensors[i]
        return outputs
