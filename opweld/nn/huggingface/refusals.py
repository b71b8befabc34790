"""Which models are refused when they are loaded, and the error that says why."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

NAME = "opweld"

LACKING = {
    "block_indices": "a choice of blocks of keys",
    "output_attentions": "the attention weights",
}
"""Keywords of the attention function that the op has no match for."""

_BLOCK_SPARSE_LAYERS = {"indexed_attention", "minimax_m3_sparse"}


def refusal(culprit: type, cause: str) -> ValueError:
    return ValueError(
        f'attn_implementation="{NAME}" cannot serve {culprit.__name__}: {cause}. Use "eager"'
    )


def lacking(culprit: type, keyword: str) -> ValueError:
    return refusal(culprit, f"`{keyword}` asks for {LACKING[keyword]}, which the op lacks")


def check_model(model: Any) -> None:
    """Raises for a model that would fail at its first call, or that would never call the op."""
    config = model.config
    if getattr(config, "output_attentions", False):
        raise lacking(type(model), "output_attentions")
    # A model that is being built has no layers yet, and each inner model asks for itself. When the
    # name is changed, those that share this config are not asked.
    for inner in model.modules():
        if isinstance(inner, PreTrainedModel) and inner.config is config:
            _check_class(type(inner), config)


def _check_class(model: Any, config: Any) -> None:
    parts = list(_parts(model, set()))
    if any(isinstance(part, dict) and "eager" in part and NAME not in part for part in parts):
        raise refusal(model, "it picks its attention from a table of its own, by the name")
    layers = [part for part in parts if isinstance(part, type)]
    own = [layer for layer in layers if "Attention" in layer.__name__]
    if own and not model._supports_attention_backend and not any(map(_knows_interface, layers)):
        raise refusal(model, f"{own[0].__name__} does not use transformers' AttentionInterface")

    if _BLOCK_SPARSE_LAYERS & set(getattr(config, "layer_types", None) or ()) and any(
        "block_indices" in _mentions(getattr(layer, "forward", None)) for layer in own
    ):
        raise lacking(model, "block_indices")


def _parts(cls: type, seen: set[type]) -> Iterator[Any]:
    """The classes of layers, and the tables, that building a `cls` names, short of inner models."""
    for base in cls.__mro__:
        if base is PreTrainedModel or base is torch.nn.Module:
            break
        for part in _mentions(vars(base).get("__init__")).values():
            is_layer = isinstance(part, type) and issubclass(part, torch.nn.Module)
            if isinstance(part, dict):
                yield part
            elif is_layer and part not in seen and not issubclass(part, PreTrainedModel):
                seen.add(part)
                yield part
                yield from _parts(part, seen)


def _knows_interface(layer: type) -> bool:
    """Whether this layer, or the code beside it, can look an implementation up."""
    modules = [sys.modules.get(base.__module__) for base in layer.__mro__]
    beside = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    return "ALL_ATTENTION_FUNCTIONS" in _mentions(getattr(layer, "forward", None)) or any(
        type(value) is AttentionInterface for value in beside
    )


def _mentions(function: object) -> dict[str, Any]:
    """The names and strings in a function and in those it wraps, each with its global value.

    They come from the compiled code, since a class from a notebook has no source to read.
    """
    found: dict[str, Any] = {}
    functions = [function]
    for inner in functions:
        if not isinstance(inner, FunctionType):
            continue
        wrapped = [cell.cell_contents for cell in inner.__closure__ or () if cell != CellType()]
        functions += [f for f in wrapped if isinstance(f, FunctionType) and f not in functions]
        found |= {word: inner.__globals__.get(word) for word in _words(inner.__code__)}
    return found


def _words(code: object) -> list[str]:
    if isinstance(code, CodeType):
        code = (*code.co_names, *code.co_consts)
    if isinstance(code, tuple):
        return [word for item in code for word in _words(item)]
    return [code] if isinstance(code, str) else []
