"""`accelerate`: make one model call the ops, wherever its source shows that they compute the same.

A module that changes gets a subclass of its own class, whose `forward` is the old one with some
statements replaced. Nothing that another model uses is touched.
"""

from __future__ import annotations

import ast
import copy
import inspect
import logging
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from . import fused
from .forms import form_of, kinds_of_member
from .rules import learn_processor, rewrite
from .source import UnreadableError, read
from .stand_ins import stand_in

_Model = TypeVar("_Model", bound=nn.Module)
_LOG = logging.getLogger("opweld")


class Change(NamedTuple):
    """What `accelerate` did to one module."""

    module: str
    """Its name in the model."""
    type: str
    replaced: tuple[str, ...]
    reason: str = ""
    """Why nothing was."""


def accelerate(model: _Model) -> _Model:
    """Make the model's norms, rotary embeddings, gated MLPs, attention and loss run as fused ops.

    The model changes in place, and is returned. `changes` gives the details.
    """
    found = _visit(model, apply=True)
    replaced = _counted(part for change in found for part in change.replaced)
    left = _counted(change.type for change in found if not change.replaced)
    _LOG.info("%s: replaced %s; left %s", type(model).__name__, replaced, left)
    return model


def changes(model: nn.Module) -> list[Change]:
    """For each module that has a `forward`: what `accelerate` replaced in it, or why nothing."""
    return _visit(model, apply=False)


def attn_processor(base: Any = None) -> Any:
    """A processor for diffusers' `set_attn_processor` that computes what `base` does, on the ops.

    By default that is `AttnProcessor2_0()`, which UNets and VAEs have.
    """
    if base is None:
        from diffusers.models.attention_processor import AttnProcessor2_0

        base = AttnProcessor2_0()
    rewritten = None if isinstance(base, type | nn.Module) else learn_processor(type(base))
    if rewritten is None:
        raise TypeError(
            "attn_processor: `base` must be a processor with no weights that calls PyTorch's "
            f"attention or diffusers' dispatcher, got {base!r}"
        )
    new = copy.copy(base)
    new.__class__ = stand_in(base.__class__, "__call__", *rewritten)
    return new


def _visit(model: nn.Module, apply: bool) -> list[Change]:
    if not isinstance(model, nn.Module):
        hint = "; pass a pipeline's `transformer`, `unet` or `vae`"
        hint = hint if hasattr(model, "components") else ""
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}{hint}")
    owners = (m for m in model.modules() if hasattr(type(m), "get_output_embeddings"))
    heads = {id(_output_embeddings(owner)) for owner in owners}
    found = []
    for name, module in model.named_modules():
        if type(module).forward is not nn.Module.forward:
            is_done = hasattr(type(module), "_opweld_parts")
            reason = "" if is_done else _change(module, heads, apply)
            if not (parts := _parts(module)):
                reason = reason or "its attention is not PyTorch's function"
            found.append(Change(name, type(module).__name__, parts, reason))
    return found


def _output_embeddings(model: Any) -> Any:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def _parts(module: nn.Module) -> tuple[str, ...]:
    """Attention counts only while the module's processor or implementation is one that is known."""
    parts: tuple[str, ...] = getattr(type(module), "_opweld_parts", ())
    if "attention" not in parts:
        return parts
    others = tuple(part for part in parts if part != "attention")
    if "processor" in vars(module):
        return (*others, *getattr(_processor_of(module), "parts", ()))
    name = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    return parts if name == "sdpa" else others


def _processor_of(module: nn.Module) -> Any:
    processor = vars(module).get("processor")
    return learn_processor(type(processor)) if callable(processor) else None


def _change(module: nn.Module, heads: set[int], apply: bool) -> str:
    """Gives the reason if the module stays as it is."""
    base: Any = type(module)
    if "forward" in vars(module):
        return "it has a `forward` of its own, as a device map gives it"
    if parametrize.is_parametrized(module):
        return "it is parametrized, which needs its class to stay"
    if (form := form_of(module) or "").endswith("norm") or form == "gelu_spelt_out":
        part = "GELU" if form == "gelu_spelt_out" else "norm"
        new = stand_in(base, "forward", _leaf(base.forward), (part,))
    else:
        try:
            rewritten = rewrite(base.forward, _members(module, heads))
        except UnreadableError as error:
            return f"its `forward` cannot be read: {error}"
        if rewritten is None:
            return "nothing in its `forward` is known to be one of the ops"
        new = stand_in(base, "forward", *rewritten)
    if not apply:
        return "it has not been accelerated"
    module.__class__ = new
    return ""


def _members(module: nn.Module, heads: set[int]) -> frozenset[tuple[str, str]]:
    """The kind of each child and method that the module's `forward` names."""
    kinds = {"processor": "PROCESSOR"} if _processor_of(module) else {}
    tree = read(type(module).forward).tree
    for name in {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}:
        is_method = inspect.isfunction(inspect.getattr_static(module, name, None))
        member = getattr(module, name) if is_method else module._modules.get(name)
        if kind := kinds_of_member(member):
            kinds[name] = "HEAD" if kind == "LINEAR" and id(member) in heads else kind
    return frozenset(kinds.items())


@cache
def _leaf(function: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
        result = fused.leaf(self, *args) if is_plain else None
        return function(self, *args, **kwargs) if result is None else result

    return forward


def _counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "nothing"
