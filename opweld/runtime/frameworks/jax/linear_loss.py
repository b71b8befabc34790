"""A `LinearLoss` as a `jax.custom_vjp`."""

from __future__ import annotations

from typing import Any

import jax

from ...dtype_names import FLOAT_NAMES
from ...linear_loss import LinearLoss, Pullback, dtypes_of
from ...protocol import Primitives, Tensors
from ...spec import Mask
from .staging import varying_alike


def apply(arrays: Primitives, loss: LinearLoss, tensors: Tensors) -> Any:
    dtypes = dtypes_of(tensors)
    # Under `jit`, a gradient that nothing reads is dropped, with its products.
    needs = tuple(dtype is not None and dtype.name in FLOAT_NAMES for dtype in dtypes)

    def differentiate(inputs: Tensors, needs: Mask) -> tuple[Any, Pullback]:
        value, pullback = jax.vjp(loss.losses, inputs)
        return value, lambda cotangent: [
            gradient if needed else None
            for gradient, needed in zip(pullback(cotangent)[0], needs, strict=True)
        ]

    def backward(saved: Tensors, cotangent: Any) -> tuple[Tensors]:
        return (loss.backward(arrays, saved, dtypes, cotangent, needs, differentiate),)

    call: Any = jax.custom_vjp(lambda tensors: loss.value(arrays, tensors))
    call.defvjp(lambda tensors: loss.forward(arrays, tensors, needs, differentiate), backward)
    # This is outside the gradient's rule, so that JAX sums a shared weight's over devices.
    return call(varying_alike(tensors))
