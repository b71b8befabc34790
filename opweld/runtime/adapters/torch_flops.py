"""Tell PyTorch's `FlopCounterMode` what an op declares under `flops`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .. import planner
from ..meta import Meta
from .torch_schema import Schema

if TYPE_CHECKING:
    from ..op import Op

_formulas: dict[Any, Callable[..., int]] = {}


def register(op: Op, schema: Schema, packet: Any) -> None:
    from torch.utils import flop_counter

    def count(*args: Any, out_val: object = None) -> int:
        assert op.flops is not None
        call = schema.unpack(args)
        metas: Sequence[Any] = [
            Meta(each.shape, each.dtype) if isinstance(each, Tensor) else each
            for each in call.tensors
        ]
        attributes, _ = op.check_attributes(*call.attributes)
        arguments = zip((*op.inputs, *op.attributes), (*metas, *attributes), strict=True)
        symbols = planner.infer(op, metas, attributes, op.everything).symbols
        return op.flops(**{**symbols, **dict(arguments)})

    flop_counter.register_flop_formula(packet, get_raw=True)(count)
    _formulas[packet] = flop_counter.flop_registry[packet]


def update_counters() -> None:
    """A counter copies the formulas when it is made, which may be before an op's first call."""
    for mode in _get_current_dispatch_mode_stack():
        known = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if known is not None:
            known.update(_formulas | known)
