"""The array primitives that a composite op's body is written in.

Each takes arrays of any one framework, returns that framework's, and has a gradient. With a `group`
of None there is one rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from .generated.api import fused_dropout_act_bias, scale_and_round
from .runtime.binding import bind
from .runtime.checking import check_arrays
from .runtime.dtype_names import FLOAT_NAMES
from .runtime.linear_loss import LinearLoss
from .runtime.meta import DTypeLike, Size, as_dtype
from .runtime.protocol import Primitives
from .runtime.registry import find
from .runtime.tracing.tracer import RandomSource

__all__ = [
    "Activation",
    "RandomSource",
    "Reduction",
    "all_reduce",
    "all_reduce_gradient",
    "arange",
    "cast",
    "concatenate",
    "draw",
    "fan_out",
    "group_rank",
    "group_size",
    "linear",
    "linear_loss",
    "permute",
    "refuse_gradient",
    "reshape",
    "split",
    "take",
]

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]
Reduction = Literal["sum", "none"]
_ACTIVATIONS = get_args(Activation)


def linear(x: Any, weight: Any, bias: Any = None, activation: Activation = "none") -> Any:
    """activation(x[..., K] @ weight[K, N] + bias[N]). A transposed matrix is not copied.

    The product's epilogue applies the activation if it has the same function and no gradient is
    needed. Otherwise one kernel applies the bias and the activation.
    """
    return _product("linear", x, weight, bias, activation, 1)[0]


def fan_out(
    x: Any, weight: Any, bias: Any = None, activation: Activation = "none", parts: int = 1
) -> tuple[Sequence[Any], Any]:
    """`split(linear(...), parts, -1)`, whose parts' gradients are never joined; and `x` again."""
    return _product("fan_out", x, weight, bias, activation, parts), x


def linear_loss(
    loss: Callable[..., Any],
    x: Any,
    weight: Any,
    bias: Any = None,
    /,
    *,
    reduction: Reduction = "sum",
    rows_at_once: int | None = None,
    **arguments: Any,
) -> Any:
    """loss(x[..., E] @ weight[V, E].T + bias[V], **arguments), with only some rows' logits at once.

    `loss` is an op that takes the logits first, and gives one value for each row. Each array among
    its `arguments` starts with the leading axes of `x`.
    """
    name = "linear_loss"
    arrays = _primitives(name, x=x, weight=weight, **({} if bias is None else {"bias": bias}))
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{name}: `x` and `weight` must have shapes [..., E] and [V, E], "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    _check_product(name, x, permute(weight, (1, 0)), bias, "none")
    if reduction not in get_args(Reduction):
        raise ValueError(f"{name}: `reduction` must be 'sum' or 'none', got {reduction!r}")
    if rows_at_once is not None and rows_at_once < 1:
        raise ValueError(f"{name}: `rows_at_once` must be at least 1, got {rows_at_once}")
    op, tensors, attributes, _, _ = bind(loss, (x,), arguments)
    attributes, draws = op.check_attributes(*attributes)
    given = {key: array for key, array in zip(op.inputs, tensors, strict=True) if array is not None}
    check_arrays(name, find(name, "x", x), given.items())
    sources = op.gradient.sources if op.gradient and tensors[0] is x else {}
    floats = {key for key, array in given.items() if as_dtype(array.dtype).name in FLOAT_NAMES}
    if draws or sum(op.public) != 1 or not sources or not floats <= sources.keys():
        raise TypeError(
            f"{name}: `{op.name}` must take the logits first, give one output, draw nothing, and "
            "have a `backward` for each floating-point input, which a composite has not"
        )
    leading = tuple(x.shape[:-1])
    for key, array in given.items():
        if tuple(array.shape[: len(leading)]) != leading:
            raise ValueError(
                f"{name}: the shape of `{key}` must start with {list(leading)}, like that of `x`, "
                f"got {list(array.shape)}"
            )
    rows = math.prod(leading)
    x, *others = (
        None if array is None else reshape(array, (rows, *array.shape[len(leading) :]))
        for array in tensors
    )
    call = LinearLoss(op, attributes, reduction == "sum", rows_at_once, vars(scale_and_round)["op"])
    operands = [x, weight, bias]
    call.result([*operands, *others])
    result = arrays.linear_loss(call, [*operands, *others])
    return result if call.summed else reshape(result, leading)


def arange(like: Any, count: Size) -> Any:
    """0, 1, ..., count - 1 in int32. `like` only tells the framework and the device."""
    arrays = _primitives("arange", like=like)
    if not 0 <= count < 2**31:
        raise ValueError(f"arange: `count` must be in [0, 2**31), got {count}")
    return arrays.arange(like, count)


def take(table: Any, indices: Any) -> Any:
    """The rows of a floating-point matrix that `indices` name. One outside it gives NaN."""
    framework = find("take", "table", table)
    metas = check_arrays("take", framework, [("table", table), ("indices", indices)])
    dtypes = [meta.dtype.name for meta in metas.values()]
    if dtypes[0] not in FLOAT_NAMES or dtypes[1] not in ("int32", "int64"):
        raise TypeError(
            "take: `table` must be floating-point and `indices` int32 or int64, "
            f"got {' and '.join(dtypes)}"
        )
    if table.ndim != 2 or (table.shape[0] == 0 and math.prod(indices.shape) > 0):
        raise ValueError(f"take: `table` must be a matrix with rows, got {list(table.shape)}")
    return framework.primitives.take(table, indices)


def cast(x: Any, dtype: DTypeLike) -> Any:
    """`x` in another floating-point dtype, or `x` itself if it has that one."""
    arrays = _primitives("cast", x=x)
    source, target = as_dtype(x.dtype).name, as_dtype(dtype)
    if source not in FLOAT_NAMES or target.name not in FLOAT_NAMES:
        raise TypeError(f"cast: both dtypes must be floating-point, got {source} and {target}")
    return x if source == target.name else arrays.cast(x, target)


def reshape(x: Any, shape: Sequence[Size]) -> Any:
    """A view if the strides allow one, or else a copy. Every size is given: there is no -1."""
    arrays = _primitives("reshape", x=x)
    if any(size < 0 for size in shape) or math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"reshape: `x` of shape {list(x.shape)} cannot have shape {list(shape)}")
    return arrays.reshape(x, tuple(shape))


def permute(x: Any, axes: Sequence[int]) -> Any:
    """A view whose axis i is axis `axes[i]` of `x`."""
    arrays = _primitives("permute", x=x)
    order = tuple(axis + x.ndim if axis < 0 else axis for axis in axes)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(
            f"permute: `axes` must list each of the {x.ndim} axes of `x` once, got {list(axes)}"
        )
    return arrays.permute(x, order)


def split(x: Any, parts: int, axis: int) -> Sequence[Any]:
    """Views of equal parts. Each keeps the axis."""
    arrays = _primitives("split", x=x)
    axis = _axis("split", x, axis)
    _check_parts("split", x, parts, axis)
    return arrays.split(x, parts, axis)


def concatenate(arrays: Sequence[Any], axis: int) -> Any:
    """A new contiguous array."""
    if not arrays:
        raise ValueError("concatenate: `arrays` is empty")
    first = arrays[0]
    named = {f"arrays[{i}]": array for i, array in enumerate(arrays)}
    found = _primitives("concatenate", **named)
    axis = _axis("concatenate", first, axis)
    for array in arrays:
        if array.ndim != first.ndim or _without(array.shape, axis) != _without(first.shape, axis):
            raise ValueError(
                f"concatenate: the shapes {list(first.shape)} and {list(array.shape)} "
                f"must differ only along axis {axis}"
            )
    return found.concatenate(arrays, axis)


def all_reduce(x: Any, group: Any) -> Any:
    """The sum of `x` over the ranks, where split work ends. Its gradient passes through."""
    return x if group is None else _grouped("all_reduce", x, group).all_reduce(x, group)


def all_reduce_gradient(x: Any, group: Any) -> Any:
    """`x` itself, where split work begins. Its gradient is summed over the ranks."""
    if group is None:
        return x
    return _grouped("all_reduce_gradient", x, group).all_reduce_gradient(x, group)


def refuse_gradient(x: Any, group: Any, reason: str) -> Any:
    """`x` itself, where it is not known whether its gradient must be summed over the ranks.

    If that gradient is needed and the framework cannot tell either, `reason` is raised.
    """
    if group_size(x, group) == 1:
        return x
    return _grouped("refuse_gradient", x, group).refuse_gradient(x, group, reason)


def group_rank(x: Any, group: Any) -> Any:
    """This rank's place in the group. `x` only tells the framework."""
    return 0 if group is None else _grouped("group_rank", x, group).rank(group)


def group_size(x: Any, group: Any) -> int:
    """How many ranks the group has. `x` only tells the framework."""
    return 1 if group is None else _grouped("group_size", x, group).size(group)


def draw(rng: RandomSource, group: Any = None) -> Any:
    """The `generator` for one inner op, independent of every other that is drawn.

    It is the same on every rank, as a replicated tensor needs. Give `group` for a tensor that is
    split over it: then each rank gets another.
    """
    if not isinstance(rng, RandomSource):
        raise TypeError(f"draw: `rng` must be a composite body's `rng`, got {type(rng).__name__}")
    rng.draws += 1
    return None if rng.state is None else rng.state.trace.fold(rng.state, rng.draws, group)


def _primitives(name: str, **arrays: Any) -> Primitives:
    """Those of the arrays' framework. The arrays must be alike in that, in device and in dtype."""
    first = next(iter(arrays))
    framework = find(name, first, arrays[first])
    metas = check_arrays(name, framework, arrays.items())
    for key, meta in metas.items():
        if meta.dtype != metas[first].dtype:
            raise TypeError(
                f"{name}: `{key}` must have dtype {metas[first].dtype} (from `{first}`), "
                f"got {meta.dtype}"
            )
    return framework.primitives


def _product(
    name: str, x: Any, weight: Any, bias: Any, activation: Activation, parts: int
) -> Sequence[Any]:
    arrays, operands = _check_product(name, x, weight, bias, activation), (x, weight, bias)
    _check_parts(name, weight, parts, 1)
    if activation == "none" or (
        (activation, as_dtype(x.dtype).itemsize) in arrays.epilogues(operands)
        and not any(find(name, "x", x).needs_gradient(operands))
        and x.shape[-1] > 0  # An epilogue does not run after a product with no terms.
    ):
        return arrays.fan_out(x, weight, bias, activation, parts)
    pieces = arrays.fan_out(x, weight, None, "none", parts)
    biases = [bias] * parts if bias is None or parts == 1 else arrays.split(bias, parts, 0)
    return [
        fused_dropout_act_bias(piece, part, activation=activation, dropout_rate=0.0)
        for piece, part in zip(pieces, biases, strict=True)
    ]


def _check_product(name: str, x: Any, weight: Any, bias: Any, activation: str) -> Primitives:
    _primitives(name, x=x)
    if as_dtype(x.dtype).name not in FLOAT_NAMES:
        raise TypeError(f"{name}: `x` must have dtype {' or '.join(FLOAT_NAMES)}, got {x.dtype}")
    arrays = _primitives(name, x=x, weight=weight, **({} if bias is None else {"bias": bias}))
    if x.ndim < 1 or weight.ndim != 2 or x.shape[-1] != weight.shape[0]:
        raise ValueError(
            f"{name}: `x` and `weight` must have shapes [..., K] and [K, N], "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != weight.shape[1]):
        raise ValueError(
            f"{name}: `bias` must have shape [{weight.shape[1]}], got {list(bias.shape)}"
        )
    if activation not in _ACTIVATIONS:
        expected = ", ".join(map(repr, _ACTIVATIONS))
        raise ValueError(f"{name}: `activation` must be one of {expected}, got {activation!r}")
    return arrays


def _check_parts(name: str, x: Any, parts: int, axis: int) -> None:
    if parts < 1 or x.shape[axis] % parts != 0:
        raise ValueError(f"{name}: cannot make {parts} equal parts of an axis of {x.shape[axis]}")


def _axis(name: str, x: Any, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{name}: `axis` is {axis}, but the shape is {list(x.shape)}")
    return axis % x.ndim


def _without(shape: Sequence[Size], axis: int) -> tuple[Size, ...]:
    return (*shape[:axis], *shape[axis + 1 :])


def _grouped(name: str, x: Any, group: Any) -> Primitives:
    arrays = _primitives(name, x=x)
    arrays.check_group(name, "group", group)
    return arrays
