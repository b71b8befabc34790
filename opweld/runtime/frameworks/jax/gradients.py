"""An op and its gradient op as a `jax.custom_vjp`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from ...dtype_names import FLOAT_NAMES
from ...op import Op
from ...spec import Mask, Saving
from ...unrolling import grad_name
from .staging import stage


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Saved:
    arrays: tuple[jax.Array, ...]
    state: Any
    saving: Saving = field(metadata={"static": True})
    needs: Mask = field(metadata={"static": True})


@partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def _call(op: Op, tensors: Sequence[Any], attributes: Sequence[Any], state: Any) -> list[Any]:
    return stage(op, tensors, attributes, state, op.public)


def _forward(
    op: Op, primals: Sequence[Any], attributes: Sequence[Any], state: Any
) -> tuple[list[Any], _Saved]:
    assert op.wiring is not None
    tensors = [primal and primal.value for primal in primals]
    state = state and state.value
    outputs = stage(op, tensors, attributes, state, op.kept)
    values = (*tensors, *outputs)
    saving = op.wiring.saving(values)
    # Not just the `perturbed` inputs: JAX 0.10 keeps one trace of this rule for each set of them,
    # but only the last one's static fields. Gradients that nothing reads are dropped later.
    needs = tuple(tensor is not None and tensor.dtype.name in FLOAT_NAMES for tensor in tensors)
    shown = [output if public else None for output, public in zip(outputs, op.public, strict=True)]
    return shown, _Saved(saving.select(values), state, saving, needs)


def _backward(
    op: Op, attributes: Sequence[Any], saved: _Saved, grads: Sequence[Any]
) -> tuple[tuple[Any, ...], None]:
    assert op.gradient is not None and op.wiring is not None
    cotangents = [
        None
        if isinstance(grad, SymbolicZero | None) or grad.dtype.name not in FLOAT_NAMES
        else grad
        for grad in grads
    ]
    if all(cotangent is None for cotangent in cotangents):
        return (None,) * len(op.inputs), None
    # An output goes back in the order it was written in, so that XLA cancels the transposes.
    layouts = {**op.layouts, **{grad_name(name): order for name, order in op.layouts.items()}}
    operands = saved.saving.gather((*cotangents, *saved.arrays, *saved.saving.metas))
    wanted, route = op.wiring.routes(saved.needs)
    results = stage(op.gradient.op, operands, attributes, saved.state, wanted, layouts)
    return route(results, cotangents), None


_call.defvjp(_forward, _backward, symbolic_zeros=True)


# Outside `jit`, unread gradients would be computed, and `shard_map` refuses symbolic zeros.
@partial(jax.jit, static_argnums=(0, 2, 3))
def _traced(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], attribute_text: str, state: Any
) -> list[Any]:
    return _call(op, tensors, attributes, state)


def differentiate(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], state: Any
) -> list[Any]:
    """The public outputs, with None for the rest."""
    return _traced(op, tuple(tensors), attributes, repr(attributes), state)
