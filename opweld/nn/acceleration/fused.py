"""What rewritten code calls. Each function runs an op if it can tell, at this call, that the result
is that of the code that it replaced. Otherwise it runs that code.

Under `torch.compile` they all do the latter, since the compiler fuses such arithmetic itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ... import primitives
from ...generated import api as ops
from ...runtime.frameworks.torch import internals
from ...runtime.frameworks.torch.modes import PLAIN_TYPES
from . import originals
from .forms import activation_of, form_now, known_form

HALVES = (torch.float16, torch.bfloat16)
_DTYPES = (*HALVES, torch.float32)
_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def servable(x: Any, *others: Any) -> bool:
    """Whether these are ordinary floats on one device, and nothing intercepts PyTorch's calls."""
    if type(x) not in PLAIN_TYPES or x.dtype not in _DTYPES or not (x.is_cuda or x.is_cpu):
        return False
    if x.is_nested or x.layout != torch.strided or not x.ndim or _is_jit_tracing():
        return False
    if not is_compiling() and internals.is_intercepted():
        return False
    device = x.device
    for other in others:  # A generator would add a frame for each, to every step of decoding.
        if type(other) not in PLAIN_TYPES or other.dtype not in _DTYPES or other.device != device:
            return False
    return True


def is_transformed() -> bool:
    """Whether anything but autograd's reverse mode has to follow a custom autograd function."""
    return is_compiling() or internals.is_functorch_active() or internals.is_forward_ad_active()


def product_dtype(x: Tensor, *weights: Tensor) -> torch.dtype | None:
    """That in which PyTorch would multiply them, or None if it would refuse."""
    if torch.is_autocast_enabled(device := x.device.type):
        return torch.get_autocast_dtype(device)
    return x.dtype if all(weight.dtype == x.dtype for weight in weights) else None


def _as_given(op: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Autocast would lower an op's inputs, where it leaves elementwise arithmetic alone."""
    if not internals.is_autocasting():
        return op(*args, **options)
    with internals.without_autocast():
        return op(*args, **options)


def _broadcasts(table: Tensor, x: Tensor) -> bool:
    sizes = zip(reversed(table.shape[:-1]), reversed(x.shape[:-1]), strict=False)
    return 0 < table.ndim <= x.ndim and all(a in (1, b) for a, b in sizes)


# Norms


class _Norm(NamedTuple):
    centred: bool
    weights: tuple[Tensor | None, ...]
    epsilon: float
    unit_offset: bool


def _norm(form: str | None, module: Any, x: Any) -> _Norm | None:
    """Its arguments, if it normalises the last axis of `x`, and returns the dtype of `x`."""
    if form is None or not form.endswith("norm") or not servable(x):
        return None
    weights = (module.weight, module.bias) if form == "layer_norm" else (module.weight,)
    epsilon = module.variance_epsilon if form == "llama_norm" else module.eps
    if form in ("layer_norm", "rms_norm"):
        # On a GPU, autocast widens these two.
        is_widened = internals.is_autocasting() and x.dtype in HALVES
        if is_widened or module.normalized_shape != x.shape[-1:]:
            return None
    elif form == "diffusers_norm" and module.bias is not None:
        return None
    dtypes = (x.dtype, torch.float32) if form == "gemma_norm" else (x.dtype,)
    for weight in weights:
        if weight is not None and not (
            servable(weight, x) and weight.dtype in dtypes and weight.shape == x.shape[-1:]
        ):
            return None
    is_plain = isinstance(epsilon, float) and epsilon >= 0
    return _Norm(form == "layer_norm", weights, epsilon, form == "gemma_norm") if is_plain else None


def _rms(norm: _Norm, x: Tensor, residual: Tensor | None = None) -> Any:
    options = {"epsilon": norm.epsilon, "unit_offset": norm.unit_offset}
    return _as_given(ops.fused_rms_norm, x, *norm.weights, residual, **options)


def _layer(norm: _Norm, x: Tensor) -> Tensor:
    return _as_given(ops.skip_layernorm, x, None, *norm.weights, norm.epsilon)


def leaf(module: nn.Module, x: Any) -> Tensor | None:
    """The `forward` of a norm or of a GELU that is spelt out, or None."""
    if (form := known_form(module)) == "gelu_spelt_out":
        return originals.gelu(x, approximate="tanh") if servable(x) else None
    if norm := _norm(form, module, x):
        return _layer(norm, x) if norm.centred else _rms(norm, x)
    return None


def add_norm(module: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """module(a + b), and a + b."""
    norm = not is_compiling() and _norm(form_now(module), module, a)
    if norm and not norm.centred and servable(b, a) and (a.shape, a.dtype) == (b.shape, b.dtype):
        return _rms(norm, b, a)
    total = a + b
    return module(total), total


def dropout_add_norm(dropout: Any, module: Any, x: Any, residual: Any) -> Any:
    """module(dropout(x) + residual)."""
    norm = not is_compiling() and _norm(form_now(module), module, residual)
    if norm and norm.centred and form_now(dropout) == "dropout" and not dropout.inplace:
        fits = servable(x, residual) and x.shape == residual.shape
        if fits and residual.dtype in (x.dtype, torch.float32):
            op, rate = ops.fused_bias_dropout_residual_layer_norm, dropout.p
            return _as_given(
                op, x, residual, None, *norm.weights, rate, norm.epsilon, dropout.training
            )
    return module(dropout(x) + residual)


def modulate(module: Any, x: Any, scale: Any, shift: Any) -> Any:
    """module(x) * (1 + scale) + shift."""
    norm = not is_compiling() and _norm(form_now(module), module, x)
    if norm and norm.centred and norm.weights[0] is norm.weights[1] is None:
        tables = scale, shift
        if servable(x, *tables) and all(
            table.dtype == x.dtype and table.shape[-1:] == x.shape[-1:] and _broadcasts(table, x)
            for table in tables
        ):
            return _as_given(ops.adaptive_layer_norm, x, scale, shift, epsilon=norm.epsilon)
    return module(x) * (1 + scale) + shift


def add_gated(residual: Any, gate: Any, x: Any) -> Any:
    if (
        not is_compiling()
        and servable(x, gate, residual)
        and x.dtype == gate.dtype == residual.dtype
    ):
        return _as_given(torch.addcmul, residual, gate, x)
    return residual + gate * x


# Activations


def activation_now(member: Any) -> str | None:
    return activation_of(form_now(member), member)


def glu(name: str, gate: Tensor, up: Tensor) -> Tensor:
    if name == "silu":
        return _as_given(ops.fused_swiglu, gate, up)
    return _as_given(ops.fused_geglu, gate, up, approximate="none" if name == "gelu" else "tanh")


def gated(activation: Any, gate: Any, up: Any) -> Any:
    """activation(gate) * up."""
    name = not is_compiling() and activation_now(activation)
    if not (name and servable(gate, up) and (gate.shape, gate.dtype) == (up.shape, up.dtype)):
        return activation(gate) * up
    return glu(name, gate, up)


def linear_activation(linear: Any, activation: Any, x: Any) -> Any:
    """activation(linear(x)). With no gradient, a product can apply GELU's tanh form itself."""
    if not (is_compiling() or torch.is_grad_enabled() or internals.is_autocasting()):
        is_known = form_now(linear) == "linear" and activation_now(activation) == "gelu_tanh"
        if is_known and servable(x, weight := linear.weight, bias := linear.bias):
            fits = x.dtype == weight.dtype == bias.dtype and x.shape[-1] == weight.shape[1]
            if fits and x.dtype in HALVES:
                return primitives.linear(x, weight.T, bias, "gelu_tanh")
    return activation(linear(x))


def linear_of_parts(linear: Any, a: Any, b: Any) -> Any:
    """linear(cat([a, b], 2)). With no gradient, two products spare the copy.

    In float16 the first could overflow where the whole does not.
    """
    if not (is_transformed() or torch.is_grad_enabled() or internals.is_autocasting()):
        is_known = form_now(linear) == "linear"
        if is_known and servable(a, b, weight := linear.weight, bias := linear.bias):
            fits = a.ndim == b.ndim == 3 and a.shape[:2] == b.shape[:2] and a.dtype != torch.float16
            fits = fits and a.dtype == b.dtype == weight.dtype == bias.dtype
            if fits and (split := a.shape[2]) + b.shape[2] == weight.shape[1]:
                out = torch.addmm(bias, a.flatten(0, 1), weight[:, :split].T)
                out.addmm_(b.flatten(0, 1), weight[:, split:].T)
                return out.view(*a.shape[:2], len(weight))
    return linear(torch.cat([a, b], dim=2))


# Rotary embeddings


def _turns(x: Tensor, table: Tensor, whole: bool) -> bool:
    """Whether the op takes x[B, L, H, D] with a table of [B, L, 1, R] or [L, 1, R]."""
    (batch, length, _, width), (*rows, _, turned) = x.shape, table.shape
    fits = rows[-1] in (1, length) and (len(rows) == 1 or rows[0] in (1, batch))
    fits = fits and (turned == width if whole else turned <= width) and turned % 2 == 0
    return fits and table.dtype in (x.dtype, torch.float32)


def _are_tables(cos: Tensor, sin: Tensor, ndim: int) -> bool:
    return cos.ndim == ndim and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)


def rotary(plain: Any, whole: bool, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    """transformers' rotation of [B, H, L, D], which lies in memory as [B, L, H, D]."""
    if not is_compiling() and servable(q, k, cos, sin) and _are_tables(cos, sin, 3):
        # Wider tables would widen the results, but under autocast attention narrows them again.
        dtypes = cos.dtype, product_dtype(cos)
        if q.ndim == k.ndim == 4 and q.dtype in dtypes and k.dtype in dtypes:
            op = ops.rotary_embedding
            # One token needs no views, which would take as long as a call.
            is_one = cos.shape[:2] == (1, 1) and q.shape[2] == k.shape[2] == 1
            if is_one and _turns(q, cos, whole) and _turns(k, cos, whole):
                return _as_given(op, q, cos, sin), _as_given(op, k, cos, sin)
            a, b, c, s = q.transpose(1, 2), k.transpose(1, 2), cos.unsqueeze(2), sin.unsqueeze(2)
            if _turns(a, c, whole) and _turns(b, c, whole):
                return _as_given(op, a, c, s).transpose(1, 2), _as_given(op, b, c, s).transpose(
                    1, 2
                )
    return plain(q, k, cos, sin)


def image_rotary(plain: Any, x: Any, tables: Any) -> Any:
    """diffusers' rotation of neighbours in [B, L, H, D]."""
    is_pair = not is_compiling() and isinstance(tables, tuple | list) and len(tables) == 2
    if is_pair and servable(x, *tables) and _are_tables(tables[0], tables[1], 2) and x.ndim == 4:
        cos, sin = (table.unsqueeze(1) for table in tables)
        if _turns(x, cos, whole=True):
            return _as_given(ops.rotary_embedding, x, cos, sin, interleaved=True)
    return plain(x, tables, sequence_dim=1)
