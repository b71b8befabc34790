"""A `LinearLoss` as a `jax.custom_jvp`, whose transpose is the loss's own gradient."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from ...derivatives import of_some
from ...linear_loss import LinearLoss, Pullback, dtypes_of
from ...protocol import Primitives, Tensors
from ...spec import Mask
from . import linear
from .staging import varying_alike


def apply(arrays: Primitives, loss: LinearLoss, tensors: Tensors) -> Any:
    def differentiate(inputs: Tensors, needs: Mask) -> tuple[Any, Pullback]:
        value, pullback = jax.vjp(loss.losses, inputs)
        return value, lambda cotangent: [
            gradient if needed else None
            for gradient, needed in zip(pullback(cotangent)[0], needs, strict=True)
        ]

    def rule(primals: Any, tangents: Any) -> Any:
        (tensors,), dtypes = primals, dtypes_of(primals[0])
        needs = tuple(not isinstance(tangent, SymbolicZero | None) for tangent in tangents[0])
        moving = [i for i, is_needed in enumerate(needs) if is_needed]
        value, saved = loss.forward(arrays, tensors, needs, differentiate)

        def forward(constants: Any, vectors: list[Any]) -> list[Any]:
            function = of_some(partial(loss.smooth, arrays), constants[0], moving)
            return [jax.jvp(function, [constants[0][i] for i in moving], vectors)[1]]

        def transposed(constants: Any, vectors: list[Any]) -> list[Any]:
            found = loss.backward(arrays, constants[1], dtypes, vectors[0], needs, differentiate)
            return [found[i] for i in moving]

        vectors = [tangents[0][i] for i in moving]
        return value, *linear.apply(forward, transposed, (tensors, saved), vectors, [value])

    call: Any = jax.custom_jvp(partial(loss.value, arrays))
    call.defjvp(rule, symbolic_zeros=True)
    # The marks are outside the rule, so that JAX sums a shared weight's gradient over devices.
    return jax.jit(call)(varying_alike(tensors))
