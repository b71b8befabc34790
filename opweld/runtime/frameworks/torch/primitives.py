"""torch's primitives: its own differentiable functions, and `torch.distributed` for groups."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from ...meta import Size
from ...protocol import EagerPrimitives, Group, State, Tensors
from ...random import MULTIPLIER, RandomState, fold, increment
from . import dtensor, groups, internals, modes, recomputing
from .random import TensorState, from_tensor

_SUM_GROUPS = 128
_LARGE_SUM_BYTES = 16 << 20
# The epilogue's GELU is the exact one on a CPU, and cuBLASLt does not say how accurate its tanh is.
_CPU_EPILOGUES = frozenset(("relu", itemsize) for itemsize in (2, 4, 8))
_GPU_EPILOGUES = _CPU_EPILOGUES | {("gelu_tanh", 2)}


class TorchPrimitives(EagerPrimitives):
    product_name = "torch.addmm"
    namespace = torch
    # These are torch's own functions, with no frame of Python's around them.
    multiply = staticmethod(torch.mm)  # type: ignore[assignment]
    permute = staticmethod(Tensor.permute)  # type: ignore[assignment]
    reshape = staticmethod(Tensor.reshape)  # type: ignore[assignment]

    def epilogues(self, tensors: Tensors) -> frozenset[tuple[str, int]]:
        """The function that has them has no derivative, and profilers do not count it."""
        if (
            internals.dispatch_mode_count()
            or internals.is_functorch_active()
            or internals.is_torch_function_mode_active()
            or internals.is_forward_ad_active()
            or internals.is_autocasting()
        ):
            return frozenset()
        on_gpu = False
        for tensor in tensors:
            if tensor is not None:
                if type(tensor) not in modes.PLAIN_TYPES:
                    return frozenset()
                on_gpu = on_gpu or tensor.is_cuda
        return _GPU_EPILOGUES if on_gpu else _CPU_EPILOGUES

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        rows, width = self.rows(x), weight.shape[1]
        if activation != "none":
            bias = x.new_zeros(width) if bias is None else bias
            y = internals.addmm_activation(bias, rows, weight, use_gelu=activation == "gelu_tanh")
        else:
            y = torch.mm(rows, weight) if bias is None else torch.addmm(bias, rows, weight)
        return y if rows is x else y.view(*x.shape[:-1], width)

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return x.to(getattr(torch, dtype.name))

    def split(self, x: Tensor, parts: int, axis: int) -> Tensors:
        sizes: list[Size] = [x.shape[axis] // parts] * parts
        return x.split_with_sizes(sizes, axis)

    def concatenate(self, arrays: Tensors, axis: int) -> Tensor:
        return torch.cat(list(arrays), axis).contiguous()

    def arange(self, like: Tensor, count: Size) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        nearest = indices.clamp(0, table.shape[0] - 1)
        rows = torch.nn.functional.embedding(nearest, table)
        return rows.masked_fill((nearest != indices)[..., None], math.nan)

    def linear_loss(self, loss: Any, tensors: Tensors) -> Tensor:
        from .linear_loss import apply  # It is built on this class.

        if mesh := dtensor.mesh_of("linear_loss", tensors):
            return dtensor.linear_loss(loss, mesh, tensors, partial(apply, loss))
        return apply(loss, tensors)

    def recomputed(
        self, function: Callable[..., Tensors], arrays: Tensors, state: State
    ) -> Tensors:
        if not internals.reverse_levels(arrays):  # Forward mode keeps nothing.
            return function(state, *arrays)
        return recomputing.call(function, arrays, state)

    def ones(self, like: Tensor) -> Tensor:
        return torch.ones_like(like)

    def wide_product(self, a: Tensor, b: Tensor, total: Tensor | None) -> Tensor:
        if a.is_cuda and a.itemsize == 2:
            if total is None:
                return torch.mm(a, b, out_dtype=torch.float32)
            return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
        a, b = a.to(_wide(a)), b.to(_wide(a))
        return torch.mm(a, b) if total is None else torch.addmm(total, a, b, out=total)

    def wide_sum(self, x: Tensor) -> Tensor:
        return x.sum(0, dtype=_wide(x))

    def scaled(self, x: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
        if factor is None:
            return x.to(dtype)
        return torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype))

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

    def rank(self, group: Group) -> int:
        return distributed.get_rank(group)

    def size(self, group: Group) -> int:
        return distributed.get_world_size(group)

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        return groups.AllReduce.apply(x, group)  # type: ignore[no-untyped-call]

    def all_reduce_gradient(self, x: Tensor, group: Group) -> Tensor:
        return groups.AllReduceGradient.apply(x, group)  # type: ignore[no-untyped-call]

    def refuse_gradient(self, x: Tensor, group: Group, reason: str) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(reason)
        return x

    def agreed_state(self, op: str, state: State, group: Group, like: Tensor) -> State:
        return groups.agreed_state(state, group, like)

    def fold(self, state: State, index: int, group: Group) -> State:
        rank = None if group is None else self.rank(group)
        if type(state) is RandomState:
            return fold(state, index, rank)
        step = increment(index, rank)  # int64 wraps, as the host's arithmetic does.
        if isinstance(state, TensorState):
            return TensorState(state.words * MULTIPLIER + step)
        return from_tensor(state.owner * MULTIPLIER + step)

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_empty(shape)

    def zeros(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        return like.new_zeros(shape)

    def add_rows(self, rows: Tensor, indices: Tensor, count: int) -> Tensor:
        places = indices.where((indices >= 0) & (indices < count), count).flatten()
        total = rows.new_zeros((count + 1, rows.shape[-1]), dtype=_wide(rows))
        return total.index_add_(0, places, self.rows(rows).to(total.dtype))[:count].to(rows.dtype)

    def is_contiguous(self, x: Tensor) -> bool:
        return x.is_contiguous()

    def rows(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x[None]

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False) -> None:
        if accumulate:
            torch.addmm(out, a, b, out=out)  # `FlopCounterMode` does not count `addmm_`.
        else:
            torch.mm(a, b, out=out)

    def sum_rows_into(self, out: Tensor, matrix: Tensor) -> None:
        parts = math.gcd(len(matrix), _SUM_GROUPS)
        if matrix.is_cuda and matrix.nbytes >= _LARGE_SUM_BYTES and parts >= _SUM_GROUPS // 2:
            # In one step, torch keeps too few loads in flight, and takes nearly twice as long.
            out.copy_(self.wide_sum(matrix.unflatten(0, (parts, -1))).sum(0))
        else:
            torch.sum(matrix, 0, out=out)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
