"""Tell what a small module or a helper function computes, from its source and never its name."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from ...runtime.frameworks.torch import internals
from . import originals
from .patterns import is_function
from .source import Source, UnreadableError, read

_MODULES = {
    "linear": "def _(self, x): return F.linear(x, self.weight, self.bias)",
    "dropout": "def _(self, x): return F.dropout(x, self.p, self.training, self.inplace)",
    "layer_norm": """
        def _(self, x):
            return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
    """,
    "rms_norm": """
        def _(self, x):
            return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
    """,
    "llama_norm": """
        def _(self, x):
            dtype = x.dtype
            x = x.to(torch.float32)
            square = x.pow(2).mean(-1, keepdim=True)
            x = x * torch.rsqrt(square + self.variance_epsilon)
            return self.weight * x.to(dtype)
    """,
    "gemma_norm": """
        def _(self, x):
            y = self._norm(x.float())
            y = y * (1.0 + self.weight.float())
            return y.type_as(x)
    """,
    "gemma_scaling": """
        def _(self, x): return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    """,
    "diffusers_norm": """
        def _(self, x):
            if NPU() and self.weight is not None:
                ...
            else:
                dtype = x.dtype
                square = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
                x = x * torch.rsqrt(square + self.eps)
                if self.weight is not None:
                    if self.weight.dtype in [torch.float16, torch.bfloat16]:
                        x = x.to(self.weight.dtype)
                    x = x * self.weight
                    if self.bias is not None:
                        x = x + self.bias
                else:
                    x = x.to(dtype)
            return x
    """,
    "silu": "def _(self, x): return F.silu(x)",
    "silu_maybe_in_place": "def _(self, x): return F.silu(x, inplace=self.inplace)",
    "gelu": "def _(self, x): return F.gelu(x)",
    "gelu_either": "def _(self, x): return F.gelu(x, approximate=self.approximate)",
    "gelu_spelt_out": """
        def _(self, x):
            return 0.5 * x * (
                1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))
            )
    """,
    "calls_act": "def _(self, x): return self.act(x)",
}

_FUNCTIONS = {
    "TURN": """
        def _(x):
            a = x[..., : x.shape[-1] // 2]
            b = x[..., x.shape[-1] // 2 :]
            return torch.cat((-b, a), dim=-1)
    """,
    "ROTARY": """
        def _(q, k, cos, sin, axis=1):
            cos = cos.unsqueeze(axis)
            sin = sin.unsqueeze(axis)
            a = q * cos + TURN(q) * sin
            b = k * cos + TURN(k) * sin
            return a, b
    """,
    "PARTIAL_ROTARY": """
        def _(q, k, cos, sin, axis=1):
            cos = cos.unsqueeze(axis)
            sin = sin.unsqueeze(axis)
            n = cos.shape[-1]
            q1, q2 = q[..., :n], q[..., n:]
            k1, k2 = k[..., :n], k[..., n:]
            a = torch.cat([q1 * cos + TURN(q1) * sin, q2], dim=-1)
            b = torch.cat([k1 * cos + TURN(k1) * sin, k2], dim=-1)
            return a, b
    """,
}

_IMAGE_ROTARY = """
    def _(x, tables, is_real=True, pair_axis=-1, axis=2):
        if is_real:
            cos, sin = tables
            if axis == 2:
                cos = cos[None, None, :, :]
                sin = sin[None, None, :, :]
            elif axis == 1:
                cos = cos[None, :, None, :]
                sin = sin[None, :, None, :]
            else:
                ...
            cos, sin = cos.to(x.device), sin.to(x.device)
            if pair_axis == -1:
                a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
                turned = torch.stack([-b, a], dim=-1).flatten(3)
            else:
                ...
            {}
            return y
        else:
            ...
"""
_WIDENINGS = (
    "y = (x.float() * cos + turned.float() * sin).to(x.dtype)",
    "wide = torch.promote_types(torch.float32, cos.dtype); cos, sin = cos.to(wide), sin.to(wide); "
    "y = (x * cos + turned * sin).to(x.dtype)",
)
"""diffusers 0.43 widens x, and 0.44 the tables."""
_HELPERS = [*_FUNCTIONS.items(), *(("IMAGE_ROTARY", _IMAGE_ROTARY.format(w)) for w in _WIDENINGS)]

_CALLED = {
    **{form: form for form in ("linear", "dropout", "layer_norm", "rms_norm", "silu", "gelu")},
    "silu_maybe_in_place": "silu",
    "gelu_either": "gelu",
}
"""The function of `torch.nn.functional` that a form calls."""
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}

_FORMS: dict[Any, str | None] = {}
"""The form of each `forward`, and of each other method, that has been read."""


def form_of(member: Any) -> str | None:
    """That of a child or a method of a module."""
    is_module = isinstance(member, nn.Module) and type(member).__call__ is nn.Module.__call__
    if not (is_module or inspect.ismethod(member)):
        return None
    if (function := _function(member)) not in _FORMS:
        _FORMS[function] = _first(function, _MODULES.items())
    if _FORMS[function] == "gemma_norm":
        form_of(getattr(member, "_norm", None))
    return known_form(member)


def known_form(member: Any) -> str | None:
    """The same, with nothing read. It has none if its class or what it calls is patched."""
    form = _FORMS.get(_function(member))
    if form in _CALLED:
        return form if originals.is_in_place(_CALLED[form]) else None
    if form == "gemma_norm":
        return form if known_form(getattr(member, "_norm", None)) == "gemma_scaling" else None
    return form


def _function(member: Any) -> Any:
    if not isinstance(member, nn.Module):
        return member.__func__ if type(member) is MethodType else None
    forward = type(member).forward
    return forward.stands_for.forward if hasattr(forward, "stands_for") else forward


def activation_of(form: str | None, member: Any) -> str | None:
    """As the ops name it."""
    owner: Any = member.__self__ if type(member) is MethodType else member
    if form == "calls_act":
        act = owner.act
        is_partial = type(act) is partial and not act.args and [*act.keywords] == ["approximate"]
        function, kind = (act.func, act.keywords["approximate"]) if is_partial else (act, "none")
        return _GELUS.get(kind) if function is originals.gelu else None
    if form == "gelu_either":
        return _GELUS.get(owner.approximate)
    if form == "silu_maybe_in_place":
        return None if owner.inplace else "silu"
    return "gelu_tanh" if form == "gelu_spelt_out" else form if form in ("silu", "gelu") else None


def kinds_of_member(member: Any) -> str | None:
    """The words by which a pattern can ask for it."""
    form = form_of(member)
    if activation := activation_of(form, member):
        return "ACTIVATION TANH_GELU" if activation == "gelu_tanh" else "ACTIVATION"
    if form == "layer_norm":
        return "LAYER_NORM BARE_NORM" if member.weight is member.bias is None else "LAYER_NORM"
    if form in ("linear", "dropout"):
        return form.upper()
    return "RMS_NORM" if form and form.endswith("norm") else None


def kind_of_function(function: Any) -> str | None:
    function = _unwrapped(function)
    return _first(function, _HELPERS) if inspect.isfunction(function) else None


def helpers_of(function: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its globals, and the functions among them that it calls now."""
    function = _unwrapped(function)
    scope, names = function.__globals__, function.__code__.co_names
    return scope, {name: scope[name] for name in names if inspect.isfunction(scope.get(name))}


def _unwrapped(function: Any) -> Any:
    """The package `kernels` wraps a function in a module, so that a hub's kernel can replace it."""
    if isinstance(function, nn.Module) and "forward" not in vars(function):
        forward = type(function).forward
        if forward.__globals__["__name__"].startswith("kernels."):
            return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def form_now(member: Any) -> str | None:
    """Its form, if calling it now would run that and nothing else."""
    if isinstance(member, nn.Module) and (internals.has_hooks(member) or "forward" in vars(member)):
        return None
    return known_form(member)


def _first(function: Any, patterns: Iterable[tuple[str, str]]) -> str | None:
    try:
        source = read(function)
    except UnreadableError:
        return None

    def kind_of(node: ast.expr) -> str | None:
        return _kind_of_global(source, node)

    return next((form for form, text in patterns if is_function(source, text, kind_of)), None)


def _kind_of_global(source: Source, node: ast.expr) -> str | None:
    found = source.resolve(node)
    if getattr(found, "__qualname__", "") == "is_torch_npu_available":
        return "NPU" if not found() else None
    return kind_of_function(found) if found is not source.function else None
