"""Follow a graph on strides alone, and list what it would run: for `explain` and `build`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..checking import infer
from ..linear_loss import LinearLoss
from ..meta import Meta
from ..op import Op
from ..plan import VECTOR_BYTES, Operand, contiguous_strides, dense
from ..protocol import Tensors
from ..spec import Attributes
from .graph import Step
from .tracer import TracedCall


class InnerCall(NamedTuple):
    op: Op
    operands: list[Operand | None]
    attributes: Attributes
    sources: int
    """A bit for each of the composite's inputs that its gradient reaches."""


def inner_work(
    graph: TracedCall, operands: Sequence[Operand | None], product: str = "the framework's product"
) -> list[InnerCall | str]:
    """Each inner op's call, and in words each primitive that moves data."""
    steps, _, arguments, sources, _ = graph.program.topology
    values: dict[int, Any] = dict(zip(arguments, operands, strict=False))
    walk = _Walk(sources, product)
    for step, parameters in zip(steps, graph.parameters, strict=True):
        results = walk.apply(step, [*map(values.get, step.inputs)] or [None], parameters)
        values |= {slot: result for slot, result in zip(step.outputs, results, strict=True) if slot}
    return walk.work


class _Walk:
    def __init__(self, sources: Sequence[int], product: str) -> None:
        self._sources, self._product = sources, product
        self.work: list[InnerCall | str] = []

    def apply(self, step: Step, inputs: list[Any], parameters: tuple[Any, ...]) -> Tensors:
        x = inputs[0]
        first: Any = parameters[0] if parameters else None
        match step.kind:
            case "op":
                return self._op(step, inputs[:-1], parameters)
            case "fan_out":
                _, weight, bias = inputs
                fused = [
                    name for name in (bias and "the bias", first) if name not in (None, "none")
                ]
                text = f"{list(x.shape)} @ {list(weight.shape)}: {self._product}"
                text += f", with {' and '.join(fused)}" if fused else ""
                (y,) = self._new((*x.shape[:-1], weight.shape[1]), x.dtype, text)
                return _split(y, len(step.outputs), len(y.shape) - 1)
            case "reshape" if (strides := view_strides(x, first)) is not None:
                return [x._replace(shape=first, strides=strides)]
            case "reshape":
                return self._new(
                    first, x.dtype, f"reshape {list(x.shape)} to {list(first)}: a copy"
                )
            case "permute":
                shape, strides = (
                    tuple(values[i] for i in first) for values in (x.shape, x.strides)
                )
                return [x._replace(shape=shape, strides=strides)]
            case "split":
                return _split(x, len(step.outputs), first)
            case "concatenate":
                joined = [*x.shape[:first], sum(parameters[1]), *x.shape[first + 1 :]]
                return self._new(joined, x.dtype, f"concatenate to {joined}: a copy")
            case "arange":
                return self._new((first,), "int32", f"the integers below {first}")
            case "take":
                shape = (*inputs[1].shape, x.shape[1])
                return self._new(shape, x.dtype, f"take {list(shape)} from {list(x.shape)}: a copy")
            case "linear_loss":
                return self._linear_loss(step, first, inputs)
            case "cast":
                return self._new(x.shape, first, f"cast {list(x.shape)} to {first}: a copy")
            case "copy":
                text = f"a result {list(x.shape)} shares memory with an input or another: a copy"
                return self._new(x.shape, x.dtype, text)
            case "all_reduce":
                return self._new(x.shape, x.dtype, f"all-reduce {list(x.shape)}")
            case "all_reduce_gradient":
                self.work.append(f"all-reduce the gradient of {list(x.shape)}, on the way back")
        return [x]

    def _op(self, step: Step, operands: list[Operand | None], attributes: Attributes) -> Tensors:
        op = step.op
        assert isinstance(op, Op)
        sources = 0
        for slot in step.inputs:
            sources |= self._sources[slot]
        self.work.append(InnerCall(op, operands, attributes, sources))
        metas = [operand and Meta(operand.shape, operand.dtype) for operand in operands]
        outputs = infer(op, metas, attributes, op.public).outputs
        results = [
            dense(outputs[name], op.layouts.get(name, ())) if name in outputs else None
            for name in op.output_names
        ]
        for i, o in op.aliased if op.writes else ():
            results[o] = operands[i]
        return results

    def _linear_loss(self, step: Step, loss: LinearLoss, operands: list[Any]) -> Tensors:
        x, weight, _, *others = operands
        size = loss.chunk_size(x, weight)
        counts = [min(size, x.shape[0]), x.shape[0] % size or min(size, x.shape[0])]
        self.work.append(
            f"{list(x.shape)} @ {list(weight.shape[::-1])}, {counts[0]} rows at a time: "
            f"{self._product}"
        )
        for count in dict.fromkeys(counts):
            rows = (other and other._replace(shape=(count, *other.shape[1:])) for other in others)
            self._op(step, [dense(Meta((count, weight.shape[0]), x.dtype)), *rows], loss.attributes)
        return [dense(loss.result(operands))]

    def _new(self, shape: Sequence[int], dtype: Any, text: str) -> list[Operand]:
        self.work.append(text)
        return [dense(Meta(shape, dtype))]


def _split(x: Operand, parts: int, axis: int) -> list[Operand]:
    shape = (*x.shape[:axis], x.shape[axis] // parts, *x.shape[axis + 1 :])
    step = shape[axis] * x.strides[axis] * x.dtype.itemsize
    starts = ((x.misalignment + i * step) % VECTOR_BYTES for i in range(parts))
    return [x._replace(shape=shape, misalignment=start) for start in starts]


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
