"""A function whose derivatives, of any order and in either mode, run it again from its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...derivatives import of_some, scattered
from ...protocol import State, Tensors
from . import internals
from .random import join_state, split_state

Function = Callable[..., Tensors]


def call(function: Function, tensors: Tensors, state: State, fast: Function | None = None) -> Any:
    """`function(state, *tensors)`, or the same values from `fast`. Any tensor may be None."""
    host, words = split_state(state)

    def with_state(function: Function) -> Function:
        return lambda words, *tensors: function(join_state(host, words), *tensors)

    return _apply(with_state(fast or function), with_state(function), words, *tensors)


def pull_back(
    function: Function, positions: Sequence[int], tensors: Tensors, cotangents: Tensors
) -> Tensors:
    """The gradients of the tensors at those positions, by `torch.func`."""

    def used(tensors: Tensors) -> list[Tensor]:
        return [y for y, dy in zip(function(*tensors), cotangents, strict=True) if dy is not None]

    _, pullback, *_ = torch.func.vjp(
        of_some(used, tensors, positions), *(tensors[i] for i in positions)
    )
    return pullback([cotangent for cotangent in cotangents if cotangent is not None])


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(fast: Function, function: Function, *tensors: Tensor) -> tuple[Any, ...]:
        return tuple(unshared(fast(*tensors), tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _, ctx.function, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        function, tensors, count = ctx.function, ctx.saved_tensors, len(ctx.saved_tensors)
        needed = [i for i in range(count) if ctx.needs_input_grad[2 + i]]
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (2 + count)

        def gradients(*given: Tensor) -> Tensors:
            return pull_back(function, needed, given[:count], given[count:])

        found = _apply(gradients, gradients, *tensors, *cotangents)
        return None, None, *scattered(found, needed, count)

    @staticmethod
    def jvp(ctx: Any, _fast: None, _function: None, *tangents: Tensor) -> Any:
        """It transposes the gradient, since PyTorch's forward mode cannot be entered again."""
        function, tensors, count = ctx.function, ctx.saved_tensors, len(tangents)
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

        def pushed(*given: Tensor) -> Tensors:
            zeros = [y if y is None else torch.zeros_like(y) for y in function(*given[:count])]
            shown = [i for i, y in enumerate(zeros) if y is not None]
            pull = partial(pull_back, function, moving, given[:count])
            found = pull_back(lambda *dys: pull(dys), shown, zeros, given[count:])
            return scattered(found, shown, len(zeros))

        return _apply(pushed, pushed, *tensors, *(tangents[i] for i in moving))


_apply: Any = _Recomputed.apply


def unshared(results: Tensors, inputs: Tensors) -> list[Any]:
    """Autograd would take a result that is an input, or another result, for a view of that."""
    found: list[Any] = []
    for result in results:
        is_shared = result is not None and (
            internals.base_of(result) is not result
            or any(result is other for other in (*inputs, *found))
        )
        found.append(result.clone() if is_shared else result)
    return found
