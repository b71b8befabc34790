"""Run a composite's body on shapes and strides alone, and list what it would do."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from . import planner
from .composite import Composite
from .meta import Meta
from .op import Op
from .plan import VECTOR_BYTES, Operand, contiguous_strides, dense
from .primitives import Primitives
from .primitives.stand_ins import Interpreter, StandIn
from .random import RandomState


class InnerCall(NamedTuple):
    op: Op
    operands: list[Operand | None]
    attributes: Sequence[Any]


Step = InnerCall | str
"""An op's call, or in words a primitive that moves data."""


class Shaped(StandIn):
    """An array with no data."""

    def __init__(self, outline: _Outline, operand: Operand) -> None:
        super().__init__(outline, operand.shape, operand.dtype)
        self.operand = operand


def outline(
    op: Composite,
    operands: Sequence[Operand | None],
    attributes: Sequence[Any],
    framework: Primitives | None = None,
    epilogues: Collection[str] = (),
) -> list[Step]:
    """The steps of a call, with those of inner composites in their place.

    It raises what the call would, and for what would only go wrong silently. With no `framework`,
    any group has one rank.
    """
    arrays = _Outline(framework, epilogues)
    tensors = [None if each is None else Shaped(arrays, each) for each in operands]
    op.evaluate(tensors, attributes, RandomState(0))
    return arrays.steps


class _Outline(Interpreter):
    def __init__(self, framework: Primitives | None, epilogues: Collection[str]) -> None:
        self._framework = framework
        self._epilogues = epilogues
        self.product_name = framework.product_name if framework else "the framework's product"
        self.steps: list[Step] = []

    def signature(self, tensor: Any) -> None:
        """So that every result is held to the declaration."""

    def _new(self, shape: Sequence[int], like: Shaped, step: str) -> Shaped:
        self.steps.append(step)
        return Shaped(self, dense(Meta(shape, like.dtype)))

    def apply(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        attributes, draws = op.check_attributes(*attributes)
        metas = [None if each is None else self.meta(each) for each in tensors]
        outputs = planner.infer(op, metas, attributes, op.public).outputs
        if draws:
            self.random_state(op, generator, tensors, ())
        operands = [None if each is None else each.operand for each in tensors]
        self.steps.append(InnerCall(op, operands, attributes))
        return [
            Shaped(self, dense(outputs[name], op.layouts.get(name, ())))
            if name in outputs
            else None
            for name in op.outputs._fields
        ]

    def epilogues(self, tensors: Sequence[Any]) -> Collection[str]:
        return self._epilogues

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        given = (each for each in (x, weight, bias) if each is not None)
        x_shape, weight_shape, *_ = (_operand(each).shape for each in given)
        fused = ["the bias"] * (bias is not None) + [activation] * (activation != "none")
        step = f"{list(x_shape)} @ {list(weight_shape)}: {self.product_name}"
        step += f", with {' and '.join(fused)}" if fused else ""
        return self._new((*x_shape[:-1], weight_shape[1]), x, step)

    def cast(self, x: Any, dtype: Any) -> Any:
        self.steps.append(f"cast {list(x.shape)} to {dtype}: a copy")
        return Shaped(self, dense(Meta(x.shape, dtype)))

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        operand = _operand(x)
        if (strides := view_strides(operand, shape)) is None:
            return self._new(shape, x, f"reshape {list(x.shape)} to {list(shape)}: a copy")
        return Shaped(self, operand._replace(shape=shape, strides=strides))

    def permute(self, x: Any, axes: tuple[int, ...]) -> Any:
        operand = _operand(x)
        shape, strides = (tuple(each[i] for i in axes) for each in (x.shape, operand.strides))
        return Shaped(self, operand._replace(shape=shape, strides=strides))

    def split(self, x: Any, parts: int, axis: int) -> Sequence[Any]:
        operand = _operand(x)
        shape = (*x.shape[:axis], x.shape[axis] // parts, *x.shape[axis + 1 :])
        step = shape[axis] * operand.strides[axis] * operand.dtype.itemsize
        starts = ((operand.misalignment + i * step) % VECTOR_BYTES for i in range(parts))
        return [Shaped(self, operand._replace(shape=shape, misalignment=at)) for at in starts]

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        shape = list(arrays[0].shape)
        shape[axis] = sum(_operand(each).shape[axis] for each in arrays)
        return self._new(shape, arrays[0], f"concatenate to {shape}: a copy")

    def check_group(self, op: str, name: str, group: object) -> None:
        if self._framework:
            self._framework.check_group(op, name, group)

    def rank(self, group: Any) -> Any:
        return self._framework.rank(group) if self._framework else 0

    def size(self, group: Any) -> int:
        return self._framework.size(group) if self._framework else 1

    def all_reduce(self, x: Any, group: Any) -> Any:
        return self._new(_operand(x).shape, x, f"all-reduce {list(x.shape)}")

    def all_reduce_gradient(self, x: Any, group: Any) -> Any:
        self.steps.append(f"all-reduce the gradient of {list(x.shape)}, on the way back")
        return Shaped(self, _operand(x))

    def refuse_gradient(self, x: Any, group: Any, reason: str) -> Any:
        return x

    def random_state(
        self, op: Op, generator: Any, tensors: Sequence[Any], groups: Sequence[Any]
    ) -> Any:
        if not isinstance(generator, RandomState):
            raise ValueError(
                f"{op.name}: it draws, but not from the composite's generator. Pass it "
                "`generator=primitives.draw(rng)`, and make the composite's `random` cover the call"
            )
        return generator


def view_strides(operand: Operand, shape: Sequence[int]) -> tuple[int, ...] | None:
    """The strides of a view of `operand` in another shape, or None if that takes a copy."""
    if 0 in shape:
        return contiguous_strides(tuple(shape))
    runs: list[tuple[int, int]] = []  # (size, stride) of axes that are one in memory.
    for size, stride in zip(operand.shape, operand.strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size > 1:
            runs.append((size, stride))
    strides: list[int] = []
    left, stride = 1, 1
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))


def _operand(x: Shaped) -> Operand:
    return x.operand
