"""Autocast, read from an op's dtype symbols.

The first symbol that allows the active dtype takes it, unless the op declares `autocast: keep`.
Every other tensor keeps its dtype if the declaration allows that, as it does for a norm's float32
weights and for a residual, and otherwise takes float32 or the active dtype. So a float32 stream
stays so in either place. As in PyTorch, float64 is left alone, and so is an op that works in place
or on lists.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...spec import DType, OpSpec

_ELIGIBLE = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}


def cast(op: OpSpec, tensors: Sequence[Any]) -> Sequence[Any]:
    """The inputs as autocast wants them. Autograd casts their gradients back."""
    first = next((tensor for tensor in tensors if isinstance(tensor, Tensor)), None)
    if first is None or first.is_meta or op.inplace or op.lists:
        return tensors
    device = "cuda" if first.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    given = tuple([tensor.dtype if isinstance(tensor, Tensor) else None for tensor in tensors])
    targets = _targets(op, torch.get_autocast_dtype(device), given)
    return [
        tensor if dtype is None else tensor.to(dtype)
        for tensor, dtype in zip(tensors, targets, strict=True)
    ]


@lru_cache(maxsize=1024)
def _targets(
    op: OpSpec, active_dtype: torch.dtype, given: tuple[torch.dtype | None, ...]
) -> tuple[torch.dtype | None, ...]:
    """The dtype that each input is cast to, or None."""
    active = _ELIGIBLE[active_dtype]
    if torch.float64 in given:
        return (None,) * len(given)
    lowered = (symbol for symbol, choices in op.dtypes.items() if DType(active) in choices)
    leading = next(lowered, None) if op.autocast == "lower" else None
    leading = None if _is_stream(op, leading, given) else leading
    bound: dict[str, str] = {}
    for symbol, choices in op.dtypes.items():
        present = {
            _ELIGIBLE[dtype]
            for declared, dtype in zip(op.inputs.values(), given, strict=True)
            if declared == DType(symbol) and dtype in _ELIGIBLE
        }
        allowed = [_resolve(choice, bound) for choice in choices]
        kept = [*present] if len(present) == 1 and symbol != leading else []
        preferred = [active] if symbol == leading else [*kept, "float32", active]
        if found := next((choice for choice in preferred if choice in allowed), None):
            bound[symbol] = found
    by_name = {name: dtype for dtype, name in _ELIGIBLE.items()}
    wanted = (by_name.get(_resolve(tensor, bound)) for tensor in op.inputs.values())
    return tuple(
        target if dtype in _ELIGIBLE and target != dtype else None
        for dtype, target in zip(given, wanted, strict=True)
    )


def _is_stream(op: OpSpec, symbol: str | None, given: tuple[torch.dtype | None, ...]) -> bool:
    """Whether a float32 input of that symbol has a residual beside it that is narrower."""
    inputs = [
        (op.shapes.get(name), rule, dtype)
        for (name, rule), dtype in zip(op.inputs.items(), given, strict=True)
    ]
    wide = {shape for shape, rule, dtype in inputs if (rule.name, dtype) == (symbol, torch.float32)}
    return any(
        shape and shape in wide and rule.name != symbol and dtype in (torch.float16, torch.bfloat16)
        for shape, rule, dtype in inputs
    )


def _resolve(declared: DType, bound: Mapping[str, str]) -> str:
    return "float32" if declared.acc else bound.get(declared.name, declared.name)
