"""The collectives of tensor parallelism, over JAX's named axes.

Under `shard_map`, JAX tracks which arrays vary over an axis, and its own gradients are right. It
does not under `pmap`, a named `vmap` or `check_vma=False`. There it transposes a sum to a sum,
which suits a gradient that is taken outside the map. One that is taken inside starts from the whole
cotangent on every rank, and needs the rule of Megatron-LM: a sum's gradient passes through, and the
gradient of a replicated input is summed. The two cases differ only in who runs the transposition,
so this module notes when `shard_map` does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.interpreters import ad as private_ad
from jax._src.shard_map import shard_map_p
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .staging import varying_axes

_transposed_axes = jax.make_user_context(frozenset())
"""The axes of the `shard_map`s that are being transposed. It is a key of JAX's caches, so one
jitted function can be differentiated both inside a map and outside."""

_boundary = Primitive("opweld_group_boundary")
"""Where split work ends if `sums`, or else where it begins."""


def all_reduce(x: jax.Array, axes: Sequence[str]) -> jax.Array:
    tracked = tuple(filter(_is_tracked, axes))
    for axis in axes:
        x = x if axis in tracked else _boundary.bind(x, axis=axis, sums=True)
    return jax.lax.psum(x, tracked) if tracked else x


def all_reduce_gradient(x: jax.Array, axes: Sequence[str]) -> jax.Array:
    for axis in axes:
        if not _is_tracked(axis):
            x = _boundary.bind(x, axis=axis, sums=False)
        elif axis not in varying_axes(x):  # The gradient of this cast is the sum.
            x = jax.lax.pcast(x, axis, to="varying")
    return x


def refuse_gradient(x: jax.Array, axes: Sequence[str], reason: str) -> jax.Array:
    """Where JAX tracks the axes, it knows whether the ranks share `x`."""
    return x if all(map(_is_tracked, axes)) else _without_gradient(reason, x)


def agreed_state(op: str, words: Any, axes: Sequence[str]) -> Any:
    """The random state of the first rank."""
    for axis in axes:
        if axis in varying_axes(words):
            raise ValueError(
                f"{op}: `generator` differs along {axis!r}, so the ranks' copies of a "
                "replicated tensor would be dropped differently. Give them all one key"
            )
        if not _is_tracked(axis):
            words = jax.lax.psum(jnp.where(jax.lax.axis_index(axis) == 0, words, 0), axis)
    return words


def _is_tracked(axis: str) -> bool:
    return axis in varying_axes(jax.lax.axis_index(axis))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(reason: str, x: jax.Array) -> jax.Array:
    return x


@_without_gradient.defjvp
def _refuse_tangent(reason: str, primals: object, tangents: object) -> Any:
    raise ValueError(reason)


def _evaluate(x: jax.Array, *, axis: str, sums: bool) -> jax.Array:
    return jax.lax.psum(x, axis) if sums else x


def _transpose(cotangent: jax.Array, x: object, *, axis: str, sums: bool) -> list[jax.Array]:
    from_outside = axis in _transposed_axes.value
    return [_boundary.bind(cotangent, axis=axis, sums=sums if from_outside else not sums)]


def _batch(mapped: Any, operands: Any, dims: Any, *, axis: str, sums: bool) -> tuple[Any, Any]:
    """A `vmap` over the axis leaves plain arithmetic, for a gradient that is taken outside it."""
    (x,), (dim,) = operands, dims
    if mapped.name != axis:
        return _boundary.bind(x, axis=axis, sums=sums), dim
    if not sums:
        return x, dim
    return (x * mapped.size if dim is None else x.sum(dim)), None


def _noting_axes(rule: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(rule)
    def transpose(*args: Any, **params: Any) -> Any:
        with _transposed_axes(_transposed_axes.value | params["newly_manual_axes"]):
            return rule(*args, **params)

    return transpose


_boundary.def_impl(_evaluate)
_boundary.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_boundary, mlir.lower_fun(_evaluate, multiple_results=False))
ad.deflinear2(_boundary, _transpose)
batching.fancy_primitive_batchers[_boundary] = _batch

# JAX 0.10 keeps the rule in the first table, and later releases in the second.
_rules: Any = ad.primitive_transposes
_rules = private_ad.fancy_transposes if shard_map_p in private_ad.fancy_transposes else _rules
# JAX 0.12 copies it to a second primitive, the first time that it differentiates a `shard_map`.
_rule = _rules[shard_map_p]
_rules.update(
    {primitive: _noting_axes(_rule) for primitive in _rules if _rules[primitive] is _rule}
)
