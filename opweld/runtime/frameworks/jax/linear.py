"""A linear map that is given with its transpose, so that each mode runs its own kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ...derivatives import of_some

Map = Callable[[Any, list[Any]], Sequence[Any]]
"""From the constants and some vectors to other vectors."""

_primitive = Primitive("opweld_linear")
_primitive.multiple_results = True


def apply(
    forward: Map, transposed: Map, constants: Any, vectors: Sequence[Any], like: Sequence[Any]
) -> list[Any]:
    """`forward(constants, vectors)`, whose results are the tangents of the arrays in `like`.

    `constants` is a tree. `transposed` is given None for a zero, and may give it.
    """
    leaves, tree = jax.tree.flatten(constants)

    def on_leaves(function: Map) -> Map:
        return lambda leaves, vectors: function(jax.tree.unflatten(tree, leaves), vectors)

    types = tuple(jax.typeof(array).to_tangent_aval() for array in like)
    maps = on_leaves(forward), on_leaves(transposed)
    return [*_primitive.bind(*leaves, *vectors, maps=maps, count=len(leaves), types=types)]


def _forward(*operands: Any, maps: tuple[Map, Map], count: int, types: Any) -> list[Any]:
    found = maps[0]([*operands[:count]], [*operands[count:]])
    return [
        ad.zeros_like_aval(type) if y is None else y for y, type in zip(found, types, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, maps: tuple[Map, Map], count: int, types: Any
) -> list[Any]:
    given = without_zeros(cotangents)
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    found = zip(maps[1]([*operands[:count]], given), operands[count:], strict=True)
    return [None] * count + [g if ad.is_undefined_primal(x) else None for g, x in found]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    given = without_zeros(tangents)
    return push_forward(lambda operands: _forward(*operands, **parameters), primals, given)


def without_zeros(vectors: Sequence[Any]) -> list[Any]:
    return [None if type(vector) is ad.Zero else vector for vector in vectors]


def push_forward(function: Callable[[list[Any]], Any], primals: Any, tangents: Any) -> Any:
    """`jax.jvp` of a function of a list, where None is no tangent."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    points, directions = ([values[i] for i in moving] for values in (primals, tangents))
    return jax.jvp(of_some(function, primals, moving), points, directions)


def _batch(
    operands: Sequence[Any], axes: Sequence[Any], *, maps: tuple[Map, Map], count: int, types: Any
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    vectors = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[count:], axes[count:], strict=True)
    ]
    types = tuple(
        type.update(
            shape=(size, *type.shape),
            sharding=type.sharding.update(
                spec=jax.sharding.PartitionSpec(None, *type.sharding.spec)
            ),
        )
        for type in types
    )
    mapped = tuple(jax.vmap(function, ([*axes[:count]], 0), axis_size=size) for function in maps)
    results = _primitive.bind(*operands[:count], *vectors, maps=mapped, count=count, types=types)
    return results, [0] * len(results)


_primitive.def_impl(_forward)
_primitive.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_primitive, mlir.lower_fun(_forward, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
