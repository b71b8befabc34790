"""An op and its gradient op as a `jax.custom_vjp`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
from jax.custom_derivatives import SymbolicZero

from ..dtype_names import FLOAT_NAMES
from ..meta import Meta
from .jax_primitive import stage

if TYPE_CHECKING:
    from ..op import Op


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Saved:
    arrays: dict[str, Any]
    state: Any
    metas: tuple[tuple[str, Meta], ...] = field(metadata={"static": True})
    """What the gradient op needs only the shape of."""
    needs: tuple[str, ...] = field(metadata={"static": True})


@partial(jax.custom_vjp, nondiff_argnums=(0, 2))
def _call(op: Op, tensors: Sequence[Any], attributes: Sequence[Any], state: Any) -> list[Any]:
    return stage(op, tensors, attributes, state, op.public)


def _forward(
    op: Op, primals: Sequence[Any], attributes: Sequence[Any], state: Any
) -> tuple[list[Any], _Saved]:
    assert op.gradient is not None
    tensors = [each and each.value for each in primals]
    state = state and state.value
    outputs = stage(op, tensors, attributes, state, op.kept)
    grad_op = op.gradient.op
    known = dict(zip((*op.inputs, *op.outputs._fields), (*tensors, *outputs), strict=True))
    operands = [known.get(name) for name in grad_op.inputs]
    arrays, metas = {}, {}
    for name, each in zip(grad_op.inputs, operands, strict=True):
        if each is not None and grad_op.reads(name, operands):
            arrays[name] = each
        elif each is not None:
            metas[name] = Meta(each.shape, each.dtype)
    # Not just the `perturbed` inputs: JAX 0.10 keeps one trace of this rule for each set of them,
    # but only the last one's static fields. Gradients that nothing reads are dropped later.
    needs = tuple(
        name
        for name, each in zip(op.inputs, tensors, strict=True)
        if each is not None and each.dtype.name in FLOAT_NAMES
    )
    shown = [each if public else None for each, public in zip(outputs, op.public, strict=True)]
    return shown, _Saved(arrays, state, tuple(metas.items()), needs)


def _backward(
    op: Op, attributes: Sequence[Any], saved: _Saved, grads: Sequence[Any]
) -> tuple[tuple[Any, ...], None]:
    assert op.gradient is not None
    grad_op, sources = op.gradient.op, op.gradient.sources
    found = {
        f"{name}_grad": grad
        for name, grad in zip(op.outputs._fields, grads, strict=True)
        if not isinstance(grad, SymbolicZero | None) and grad.dtype != jax.dtypes.float0
    }
    if found:
        known = saved.arrays | dict(saved.metas) | found
        # An output goes back in the order it was written in, so that XLA cancels the transposes.
        layouts = {
            f"{name}{suffix}": layout
            for name, layout in op.layouts.items()
            for suffix in ("", "_grad")
        }
        operands = [known.get(name) for name in grad_op.inputs]
        wanted = grad_op.wanted(saved.needs)
        results = stage(grad_op, operands, attributes, saved.state, wanted, layouts)
        found.update(zip(grad_op.outputs._fields, results, strict=True))
    needed = {name: op.gradient.of(name, found) for name in saved.needs if name in sources}
    return tuple(map(needed.get, op.inputs)), None


_call.defvjp(_forward, _backward, symbolic_zeros=True)


# Outside `jit`, unread gradients would be computed, and `shard_map` refuses symbolic zeros.
@partial(jax.jit, static_argnums=(0, 2, 3))
def _traced(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], spelling: str, state: Any
) -> list[Any]:
    return _call(op, tensors, attributes, state)


def differentiate(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], state: Any
) -> list[Any]:
    """The public outputs, with None for the rest."""
    return _traced(op, tuple(tensors), attributes, repr(attributes), state)
