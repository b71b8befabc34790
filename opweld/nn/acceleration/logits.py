"""Logits that are computed only if something reads them.

To autograd they are an ordinary tensor. They can be widened, flattened and capped without being
read, and `cross_entropy` of them is then `linear_cross_entropy`. So a model's own loss function
runs unchanged, whatever it is.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...generated import api as ops
from ...runtime.frameworks.torch import internals
from . import originals
from .forms import form_now
from .fused import is_transformed, product_dtype, servable

aten = torch.ops.aten

_NEED_MEMORY = {
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__format__,
    Tensor.data_ptr,
    Tensor.numpy,
    Tensor.share_memory_,
    Tensor.storage,
    Tensor.tolist,
    Tensor.untyped_storage,
}
_NEED_GRADIENT = {
    Tensor.register_hook,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.requires_grad_,
    Tensor.retain_grad,
    torch.autograd.grad,
}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class _Head(NamedTuple):
    """The logits are `after * tanh(before * linear(...))`, or with no `after` just the product."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    watchers: list[Any]
    """The calls that asked for the gradient of these logits, or of any made from them."""
    before: float = 1
    after: float | None = None


class _Storage:
    """What the logits and their views share."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = make
        self.value: Tensor | None = None


class Logits(Tensor):
    storage_: _Storage
    head: _Head | None
    """None if they are more than a head's output, or have been cut off from its gradient."""

    @staticmethod
    def __new__(cls, like: Tensor, storage: _Storage, head: _Head | None, device: Any) -> Logits:
        new: Logits = internals.wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        new.storage_, new.head = storage, head
        return new

    def read(self) -> Tensor:
        storage = self.storage_
        with torch.inference_mode(False), torch.no_grad(), internals.without_autocast():
            storage.value = storage.make() if storage.value is None else storage.value
            return storage.value.as_strided(self.shape, self.stride(), self.storage_offset())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.cross_entropy:
            given = _CROSS_ENTROPY.bind(*args, **(kwargs or {}))
            given.apply_defaults()
            if (loss := _fused_loss(**given.arguments)) is not None:
                return loss
        elif function in _NEED_GRADIENT:
            # FSDP hooks every output, only to learn that a backward has begun.
            if not getattr(args[-1], "__module__", "").startswith("torch.distributed."):
                internals.tree_map_only(cls, lambda x: x.head and x.head.watchers.append(1), args)
        elif function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise _refusal(".data = ...")
        elif function in _NEED_MEMORY:
            args = (args[0].read().requires_grad_(args[0].requires_grad), *args[1:])
        with internals.without_subclass_overrides():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if function is aten.to.dtype:  # It arrives whole in inference mode.
            return function.decompose(*args, **kwargs)
        if (
            type(first) is cls
            and (later := _postponed(function, first, args[1:], kwargs)) is not None
        ):
            return later
        dense, options = internals.tree_map_only(cls, cls.read, (args, kwargs))
        result = function(*dense, **options)
        if torch.Tag.inplace_view in function.tags:
            if result.untyped_storage() is not first.read().untyped_storage():
                raise _refusal(function)
            return internals.with_aliasing(function, args, kwargs, first)
        return first if result is dense[0] else result


def _refusal(function: Any) -> RuntimeError:
    return RuntimeError(f"these logits are computed when read, so clone them before `{function}`")


def _postponed(function: Any, x: Logits, args: Any, kwargs: Any) -> Logits | None:
    """The result of a step that need not read them, or None."""
    if x.storage_.value is not None:  # They may have been written to since.
        return None
    head, make, shape = x.head, x.storage_.make, x.shape
    number = args[0] if len(args) == 1 and type(args[0]) in (int, float) and args[0] else None
    if function is aten.detach.default or (x.requires_grad and not torch.is_grad_enabled()):
        head = None
    if function in (aten.view.default, aten.detach.default):
        like = function(torch.empty(shape, dtype=x.dtype, device="meta"), *args)
        return Logits(like, x.storage_, head if like.shape[-1:] == shape[-1:] else None, x.device)
    if function is aten._to_copy.default and kwargs == {"dtype": torch.float32}:
        pass
    elif function in (aten.mul.Tensor, aten.div.Tensor) and number and head:
        factor = number if function is aten.mul.Tensor else 1 / number
        key = "before" if head.after is None else "after"
        head = head._replace(**{key: getattr(head, key) * factor})
    elif function is aten.tanh.default and head and head.after is None:
        head = head._replace(after=1)
    else:
        return None
    like = torch.empty(shape, dtype=kwargs.get("dtype", x.dtype), device="meta")
    storage = _Storage(lambda: function(make().view(shape), *args, **kwargs))
    return Logits(like, storage, head, x.device)


def _fused_loss(
    input: Any,
    target: Any,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **others: Any,
) -> Tensor | None:
    if type(input) is not Logits or input.head is None or input.storage_.value is not None:
        return None
    hidden, weight, bias, watchers, before, after = input.head
    is_capped = after is not None and after > 0 and math.isclose(before * after, 1, rel_tol=1e-12)
    if (
        not (is_capped or (before, after) == (1, None))
        or any(other is not None for other in others.values())
        or type(target) is not Tensor
        or (target.dtype, target.shape, target.device)
        != (torch.int64, input.shape[:1], input.device)
        or input.ndim != 2
        or isinstance(label_smoothing, Tensor)
    ):
        return None
    counts = target != ignore_index
    is_class = (target >= 0) & (target < len(weight))
    internals.assert_on_device((is_class | ~counts).all(), "a target is out of bounds")
    dtype = torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype
    tracks = torch.is_grad_enabled() and input.requires_grad
    with internals.without_autocast(), torch.set_grad_enabled(tracks):
        loss = ops.linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            target,
            bias,
            ignore_index=ignore_index,
            reduction=reduction,  # type: ignore[arg-type]
            label_smoothing=label_smoothing,
            softcap=after,
        )
    if reduction == "mean":  # PyTorch's mean of no targets is NaN, with a gradient of 0.
        loss = loss + torch.where(counts.any(), 0, torch.nan)
    if not tracks:
        return loss.to(dtype)
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    plain = partial(functional.cross_entropy, target=target, reduction=reduction, **options)  # type: ignore[arg-type]
    return _Either.apply(loss.to(dtype), input, plain, watchers)  # type: ignore[no-untyped-call]


class _Either(torch.autograd.Function):
    """The loss's gradient goes straight to the head, unless something wants that of the logits."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Logits, plain: Any, watchers: list[Any]) -> Tensor:
        ctx.parts = logits.storage_.make, logits.shape, plain, watchers
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        make, shape, plain, watchers = ctx.parts
        if ctx.needs_input_grad[0] and not watchers:
            return grad, None, None, None
        if torch.is_grad_enabled():
            raise NotImplementedError("linear_cross_entropy: second derivatives are not supported")
        with internals.without_autocast():
            logits = make().view(shape)
            with torch.enable_grad():
                loss = plain(logits.requires_grad_().to(grad.dtype))
            return None, *torch.autograd.grad(loss, logits, grad), None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Logits:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        like = torch.empty(*hidden.shape[:-1], len(weight), dtype=weight.dtype, device="meta")
        storage = _Storage(lambda: originals.linear(hidden, weight, bias))
        return Logits(like, storage, _Head(hidden, weight, bias, []), weight.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (hidden, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            grad @ weight if needs[0] else None,
            rows.T @ hidden.flatten(0, -2) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def head(linear: Any, hidden: Any, has_loss: bool) -> Any:
    """linear(hidden). It waits if a loss may follow, and the logits would outweigh the weight."""
    if not has_loss or is_transformed() or form_now(linear) != "linear":
        return linear(hidden)
    if not originals.is_in_place("cross_entropy"):
        return linear(hidden)
    tensors = [x for x in (hidden, linear.weight, linear.bias) if x is not None]
    if not servable(*tensors) or math.prod(hidden.shape[:-1]) <= hidden.shape[-1]:
        return linear(hidden)
    if hidden.shape[-1] != linear.weight.shape[1] or not (dtype := product_dtype(*tensors)):
        return linear(hidden)
    # They are copies, since the logits may be read after an optimizer has changed the weight.
    copies = [x.to(dtype, copy=True) for x in tensors]
    return _Product.apply(*copies, *[None] * (3 - len(copies)))  # type: ignore[no-untyped-call]
