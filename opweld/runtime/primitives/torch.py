"""torch's primitives: its own differentiable functions, and `torch.distributed` for groups."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from ..adapters import torch_autocast, torch_dispatch
from ..adapters.torch import ADAPTER, PLAIN_TYPES
from ..adapters.torch_autograd import hide_from_dynamo
from ..adapters.torch_random import TensorState
from ..meta import Size
from . import torch_groups
from .base import MULTIPLIER, increment
from .eager import EagerPrimitives

if TYPE_CHECKING:
    from ..composite import Composite
    from ..op import Op


class TorchPrimitives(EagerPrimitives):
    adapter = ADAPTER
    product_name = "torch.addmm"

    def evaluate(
        self, op: Composite, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> list[Any]:
        if not torch._C._is_any_autocast_enabled():
            return op.evaluate(tensors, attributes, generator)
        tensors = torch_autocast.cast(op, tensors)
        with torch._C._DisableAutocast():  # The declaration now decides every dtype.
            return op.evaluate(tensors, attributes, generator)

    def dtype_name(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def place(self, tensor: Any) -> str:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("sparse and nested tensors are not supported")
        return "the CPU" if tensor.is_cpu else str(tensor.device)

    def signature(self, tensor: Any) -> Hashable:
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested:
            return None  # A subclass may have symbolic sizes.
        return tensor.shape, tensor.dtype, tensor.device, tensor.layout

    def detach(self, tensor: Any) -> Any:
        return tensor.detach()

    def epilogues(self, tensors: Sequence[Any]) -> Collection[str]:
        if _is_transformed(tensors) or _needs_gradient(tensors):
            return ()  # `_addmm_activation` has no gradient.
        # Its GELU is the exact one on a CPU, and cuBLASLt does not say how accurate its tanh is.
        x = _first(tensors)
        if not x.numel():
            return ()  # On a GPU it leaves out the activation of a product with no terms.
        return ("relu", "gelu_tanh") if x.is_cuda and x.itemsize == 2 else ("relu",)

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        rows, width = self.rows(x), weight.shape[1]
        if activation != "none":
            bias = x.new_zeros(width) if bias is None else bias
            y = torch._addmm_activation(bias, rows, weight, use_gelu=activation == "gelu_tanh")
        else:
            y = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
        return y.reshape(*x.shape[:-1], width)

    def fan_out(
        self, x: Any, weight: Any, bias: Any, activation: str, parts: int
    ) -> tuple[Sequence[Any], Any]:
        operands = x, weight, bias
        if _is_transformed(operands) or not _needs_gradient(operands):
            return super().fan_out(x, weight, bias, activation, parts)
        *pieces, skip = _FanOut.apply(x, weight, bias, parts)  # type: ignore[no-untyped-call]
        return pieces, skip if x.requires_grad else x

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.to(getattr(torch, dtype.name))

    def permute(self, x: Any, axes: tuple[int, ...]) -> Any:
        return x.permute(axes)

    def split(self, x: Any, parts: int, axis: int) -> Sequence[Any]:
        sizes: list[Size] = [x.shape[axis] // parts] * parts
        return x.split_with_sizes(sizes, axis)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.cat(list(arrays), axis).contiguous()

    def check_group(self, op: str, name: str, group: object) -> None:
        if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
            raise TypeError(
                f"{op}: `{name}` must be a torch.distributed process group that this rank is in, "
                f"or None; got {type(group).__name__}"
            )
        if torch.compiler.is_exporting():
            raise NotImplementedError(
                f"{op}: `{name}` must be None under torch.export, which would drop the "
                "collectives of the gradient"
            )

    def rank(self, group: Any) -> int:
        return distributed.get_rank(group)

    def size(self, group: Any) -> int:
        return distributed.get_world_size(group)

    def all_reduce(self, x: Any, group: Any) -> Any:
        return torch_groups.AllReduce.apply(x, group)  # type: ignore[no-untyped-call]

    def all_reduce_gradient(self, x: Any, group: Any) -> Any:
        return torch_groups.AllReduceGradient.apply(x, group)  # type: ignore[no-untyped-call]

    def refuse_gradient(self, x: Any, group: Any, reason: str) -> Any:
        if _needs_gradient([x]):
            raise ValueError(reason)
        return x

    def random_state(
        self, op: Op, generator: Any, tensors: Sequence[Any], groups: Sequence[Any]
    ) -> Any:
        if isinstance(generator, TensorState) or torch_dispatch.is_needed(tensors):
            state = torch_dispatch.random_state(op, self.adapter, tensors, generator)
        else:
            state = super().random_state(op, generator, tensors, groups)
        for group in groups:
            state = torch_groups.agreed_state(state, group, _first(tensors))
        return state

    def fold(self, state: Any, index: int, group: Any) -> Any:
        if not isinstance(state, TensorState):
            return super().fold(state, index, group)
        step = increment(index, None if group is None else self.rank(group))
        return TensorState(state.words * MULTIPLIER + step)

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        return like.new_empty(shape)

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return like.new_zeros(shape)

    def strides(self, x: Any) -> tuple[int, ...]:
        return x.stride()

    def multiply_into(self, out: Any, a: Any, b: Any, accumulate: bool = False) -> None:
        if accumulate:
            out.addmm_(a, b)
        else:
            torch.mm(a, b, out=out)

    def sum_rows_into(self, out: Any, matrix: Any) -> None:
        groups = math.gcd(len(matrix), _SUM_GROUPS)
        if matrix.is_cuda and matrix.nbytes >= _LARGE_SUM_BYTES and groups >= _SUM_GROUPS // 2:
            # In one step, torch keeps too few loads in flight, and takes nearly twice as long.
            wide = torch.promote_types(matrix.dtype, torch.float32)
            out.copy_(matrix.unflatten(0, (groups, -1)).sum(0, dtype=wide).sum(0))
        else:
            torch.sum(matrix, 0, out=out)


PRIMITIVES = TorchPrimitives()

_SUM_GROUPS = 128
_LARGE_SUM_BYTES = 16 << 20


class _FanOut(torch.autograd.Function):
    """Autograd would join the parts' gradients, and add the two of `x` in a pass of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, parts: int) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        y = PRIMITIVES.linear(x, weight, bias, "none")
        # Detached, because autograd forbids in-place work on an output that is a view.
        return *(each.detach() for each in PRIMITIVES.split(y, parts, y.ndim - 1)), x

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        x, weight = ctx.saved_tensors
        *parts, skip_grad = grads
        needs = ctx.needs_input_grad[:3]
        if not (torch.is_grad_enabled() or _is_transformed(grads)):
            return *PRIMITIVES.product_gradients(x, weight, parts, skip_grad, needs), None
        # This gradient is itself being differentiated or traced, so it may write to nothing.
        shape = (*x.shape[:-1], weight.shape[1] // len(parts))
        joined = torch.cat([x.new_zeros(shape) if each is None else each for each in parts], -1)
        rows, x_grad = PRIMITIVES.rows(joined), joined @ weight.T
        found = x_grad if skip_grad is None else x_grad + skip_grad, PRIMITIVES.rows(x).T @ rows
        results = zip((*found, rows.sum(0)), needs, strict=True)
        return *(each if needed else None for each, needed in results), None


hide_from_dynamo(_FanOut.backward)


def _first(tensors: Sequence[Any]) -> Tensor:
    return next(each for each in tensors if each is not None)


def _needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in tensors
    )


def _is_transformed(tensors: Sequence[Any]) -> bool:
    """Whether anything but plain autograd is at work, which only torch's own functions suit."""
    return (
        torch.compiler.is_compiling()
        or torch_dispatch.is_recorded()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_any_autocast_enabled()
        or any(
            type(each) not in PLAIN_TYPES or torch._C._functorch.is_legacy_batchedtensor(each)
            for each in tensors
            if each is not None
        )
    )
