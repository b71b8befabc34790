"""JAX's primitives: its own differentiable functions, with a mesh axis as the group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...meta import acc
from ...protocol import Primitives, Scan, State, Tensors
from ...random import MULTIPLIER, increment
from . import keys, linear_loss


class JaxPrimitives(Primitives):
    product_name = "jax.numpy.matmul"
    namespace = jnp

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        precision = _precision(x)
        if bias is None:
            return jnp.matmul(x, weight, precision=precision)
        return _affine(precision, x, weight, bias)

    def split(self, x: Any, parts: int, axis: int) -> Sequence[Any]:
        return jax.lax.split(x, [x.shape[axis] // parts] * parts, axis)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        return jnp.concatenate(arrays, axis)

    def arange(self, like: Any, count: int) -> Any:
        return jnp.arange(count, dtype=np.int32)

    def take(self, table: Any, indices: Any) -> Any:
        """Widened first, so that its gradient is summed in float32."""
        rows = table.astype(acc(table.dtype)).at[indices]
        return rows.get(mode="fill", wrap_negative_indices=False).astype(table.dtype)

    def linear_loss(self, loss: Any, tensors: Sequence[Any]) -> Any:
        return linear_loss.apply(self, loss, tensors)

    def scan_rows(
        self, step: Scan, totals: Tensors, rows: Tensors, size: int
    ) -> tuple[Tensors, Tensors]:
        """A real loop: given the chunks side by side, XLA would hold them all at once."""
        count = max(rows[0].shape[0] - 1, 0) // size
        first = rows[0].shape[0] - count * size
        totals, head = step(totals, jax.tree.map(lambda x: x[:first], rows))
        if not count:
            return totals, head
        rest = jax.tree.map(lambda x: x[first:].reshape(count, size, *x.shape[1:]), rows)
        totals, tail = jax.lax.scan(step, totals, rest)
        return totals, jax.tree.map(
            lambda a, b: jnp.concatenate([a, b.reshape(count * size, *a.shape[1:])]), head, tail
        )

    def matmul(self, a: Any, b: Any) -> Any:
        return jnp.matmul(a, b, precision=_precision(a))

    def recomputed(
        self, function: Callable[..., Tensors], arrays: Tensors, state: State
    ) -> Tensors:
        return jax.checkpoint(function)(state, *arrays)

    def ones(self, like: Any) -> Any:
        return jnp.ones_like(like)

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return jnp.zeros(shape, like.dtype)

    def wide_product(self, a: Any, b: Any, total: Any) -> Any:
        product = jnp.matmul(a, b, precision=_precision(a), preferred_element_type=acc(a.dtype))
        return product if total is None else total + product

    def wide_sum(self, x: Any) -> Any:
        return x.sum(0, acc(x.dtype))

    def scaled(self, x: Any, factor: Any, dtype: Any) -> Any:
        return (x if factor is None else x * factor).astype(dtype)

    def check_group(self, op: str, name: str, group: object) -> None:
        if not (_names(group) and all(isinstance(name, str) for name in _names(group))):
            raise TypeError(
                f"{op}: with JAX arrays, `{name}` must be the name of a mesh axis, a tuple of "
                f"them, or None; got {type(group).__name__}"
            )
        try:
            self.size(group)
        except NameError:
            raise ValueError(
                f"{op}: `{name}` is {group!r}, which is not an axis of an enclosing "
                "`jax.shard_map`, `pmap` or `vmap`"
            ) from None

    def group_signature(self, group: Any) -> None:
        """The rank is an array of the current trace."""

    def rank(self, group: Any) -> Any:
        return jax.lax.axis_index(group)

    def size(self, group: Any) -> int:
        return jax.lax.axis_size(group)

    def all_reduce(self, x: Any, group: Any) -> Any:
        return _groups().all_reduce(x, _names(group))

    def all_reduce_gradient(self, x: Any, group: Any) -> Any:
        return _groups().all_reduce_gradient(x, _names(group))

    def refuse_gradient(self, x: Any, group: Any, reason: str) -> Any:
        return _groups().refuse_gradient(x, _names(group), reason)

    def agreed_state(self, op: str, state: Any, group: Any, like: Any) -> Any:
        return _groups().agreed_state(op, state, _names(group))

    def fold(self, state: Any, index: int, group: Any) -> Any:
        """The arithmetic of every other framework, so that one state gives the same masks."""
        if group is None:
            return keys.multiply_add(state, MULTIPLIER, _halves(increment(index, None)))
        steps = np.stack([_halves(increment(index, rank)) for rank in range(self.size(group))])
        return keys.multiply_add(state, MULTIPLIER, jnp.asarray(steps)[self.rank(group)])


def _precision(x: Any) -> Any:
    """Left alone, a GPU would round float32 to TF32."""
    return jax.default_matmul_precision.value or ("highest" if x.dtype == np.float32 else None)


def _groups() -> Any:
    """Imported late, so that only a program with a group wraps one of JAX's rules."""
    from . import groups

    return groups


def _names(group: object) -> tuple[Any, ...]:
    return group if isinstance(group, tuple) else (group,)


def _halves(word: int) -> Any:
    return np.array([word], "<i8").view("<u4")


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _affine(precision: Any, x: Any, weight: Any, bias: Any) -> Any:
    """Rounded once, after the bias."""
    y = jnp.matmul(x, weight, precision=precision, preferred_element_type=acc(x.dtype))
    return (y + _spread(bias, y)).astype(x.dtype)


@_affine.defjvp
def _affine_tangent(precision: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Derived from the above, the gradient's products would take float32 operands, and be slow."""
    (x, weight, _), (dx, dweight, dbias) = primals, tangents
    y = _affine(precision, *primals)
    dy = jnp.matmul(dx, weight, precision=precision) + jnp.matmul(x, dweight, precision=precision)
    return y, dy + _spread(dbias, y).astype(y.dtype)


def _spread(bias: Any, y: Any) -> Any:
    """Widened first, so that its gradient is summed in float32."""
    return jnp.broadcast_to(bias.astype(acc(bias.dtype)), y.shape)
