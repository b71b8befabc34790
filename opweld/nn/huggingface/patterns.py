"""Tell which of transformers' own mask functions a mask is made of, by their code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_REMAPPED = _remap and _remap(None, None).__code__
"""Later releases count positions from each document's start, which changes no distance."""
_SIZES = ("sliding_window", "attention_chunk_size")


class Causal(NamedTuple):
    window: int | None = None
    """How many keys a query sees at most, its own included."""
    documents: Tensor | None = None
    """The number of each token's document, as [B, L]."""


def causal_pattern(given: dict[str, Any]) -> Causal | None:
    """From the arguments of a mask's maker. None if it is not causal, or has any other pattern."""
    function, size = (
        given.get("mask_function", masking_utils.causal_mask_function),
        given.get("local_size"),
    )
    # transformers forbids the skip once a pattern is laid over its own.
    is_own = size is not None and given.get("allow_is_causal_skip", True)
    if function is masking_utils.causal_mask_function:
        return Causal()
    if torch.compiler.is_compiling():  # Dynamo reads no closure, so the config has to tell.
        window, chunk = (getattr(given.get("config"), name, None) for name in _SIZES)
        found = Causal(size) if is_own and size == window and size != chunk else None
    else:
        found = _read(function)
    is_too_short = not found and is_own and given.get("q_offset", 0) + given["q_length"] <= size
    return Causal() if is_too_short else found


def _read(function: Any) -> Causal | None:
    found, is_causal = Causal(), False
    for part in _conjuncts(function):
        code = getattr(part, "__code__", None)
        if part is masking_utils.causal_mask_function:
            is_causal = True
        elif code is _WINDOW and found.window is None and _held(part, "sliding_window") > 0:
            found = Causal(_held(part, "sliding_window"), found.documents)
        elif code is _PACKED and found.documents is None:
            found = Causal(found.window, _held(part, "packed_sequence_mask"))
        else:
            return None
    return found if is_causal else None


def _conjuncts(function: Any, is_packed: bool = False) -> Iterator[Any]:
    code = getattr(function, "__code__", False)
    if code is _AND:
        parts = _held(function, "mask_functions")
        is_packed = is_packed or any(getattr(part, "__code__", None) is _PACKED for part in parts)
        for part in parts:
            yield from _conjuncts(part, is_packed)
    elif code is _REMAPPED and is_packed:
        yield from _conjuncts(_held(function, "mask_function"))
    else:
        yield function


def _held(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
