"""A staged call under `jax.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ... import axes
from .staged import Staged, from_memory, to_memory

Bind = Callable[[Sequence[Any], Staged], Sequence[Any]]


def batch(bind: Bind, operands: Sequence[Any], dims: Sequence[int | None], *, call: Staged) -> Any:
    """One call for all samples, unless it draws: a mask follows its own key."""
    mapped = {
        i: jnp.moveaxis(operand, dim, 0)
        for i, (operand, dim) in enumerate(zip(operands, dims, strict=True))
        if dim is not None
    }
    results = None if call.draws else _folded(bind, call, operands, mapped)
    if results is None:
        results = jax.lax.map(
            lambda one: bind([one.get(i, operand) for i, operand in enumerate(operands)], call),
            mapped,
        )
    return results, [0] * len(results)


def _folded(
    bind: Bind, call: Staged, operands: Sequence[Any], mapped: dict[int, Any]
) -> list[Any] | None:
    count, names = next(iter(mapped.values())).shape[0], [call.orders[i][0] for i in mapped]
    if not (
        joining := axes.joining(call.op, call.metas, call.attributes, call.wanted, names, count)
    ):
        return None
    call, plan = replace(call, op=joining[0]), joining[1]
    whole, arrays = call.resized({name: tensor.shape for name, tensor in plan.items()}), []
    for i, (name, order) in enumerate(call.orders):
        array = operands[i]
        if name in plan:
            axis, apart, shape = plan[name]
            if i in mapped:
                array = jnp.moveaxis(from_memory(mapped[i], _after_first(order)), 0, axis)
            else:
                array = jnp.expand_dims(from_memory(array, order), axis)
            array = array.reshape(*apart[:axis], array.shape[axis], *apart[axis + 1 :])
            array = to_memory(jnp.broadcast_to(array, apart).reshape(shape), whole.orders[i][1])
        arrays.append(array)
    found = []
    for (name, order), result in zip(whole.results.items(), bind(arrays, whole), strict=True):
        axis, shape = plan[name].axis, call.checked.outputs[name].shape
        result = from_memory(result, order).reshape(*shape[:axis], count, *shape[axis:])
        found.append(to_memory(jnp.moveaxis(result, axis, 0), _after_first(call.results[name])))
    return found


def _after_first(order: Sequence[int]) -> tuple[int, ...]:
    return 0, *(axis + 1 for axis in order)
