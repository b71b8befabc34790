"""Tell PyTorch's `FlopCounterMode` what an op declares under `flops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...checking import check_inputs, infer
from . import internals
from .arrays import ARRAYS
from .schema import Schema

_formulas: dict[Any, Callable[..., int]] = {}


def register(schema: Schema, packet: Any) -> None:
    from torch.utils import flop_counter

    def count(*args: Any, out_val: object = None) -> int:
        call = schema.unpack(args)
        op = call.op
        assert op.flops is not None
        metas = check_inputs(op, ARRAYS, call.tensors)
        attributes, _ = op.check_attributes(*call.attributes)
        symbols = infer(op, metas, attributes, op.everything).symbols
        return op.flops(**symbols | op.arguments(metas, attributes))

    flop_counter.register_flop_formula(packet, get_raw=True)(count)
    _formulas[packet] = flop_counter.flop_registry[packet]


def update_counters() -> None:
    """A counter copies the formulas when it is made, which may be before an op's first call."""
    for mode in internals.dispatch_modes():
        known = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if known is not None:
            known.update(_formulas | known)
