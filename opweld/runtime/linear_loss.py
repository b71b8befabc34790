"""A per-row loss behind a linear layer, a chunk of rows at a time, so that most logits never exist.

The gradient of a sum is the same for every cotangent, but for one factor. So it is worked out with
the loss, while each chunk's logits are there. Losses that stay apart have their logits made again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .checking import infer
from .dtype_names import FLOAT_NAMES
from .meta import Meta, Size, as_dtype
from .op import Op
from .protocol import Framework, Primitives, Tensor, Tensors
from .rules import cdiv
from .spec import Attributes, Mask
from .symbolic import concrete

_ROWS = 2048
"""With far fewer, the weight's gradient would be bound by reading and writing its float32 sum."""
_NARROW_ROWS = 3072
"""The tiles of x's gradient fill an H100 at 2,048 x 2,048, so a narrower x takes more rows."""
_SMALL_BYTES = 64 << 20
"""Narrow logits take more rows at once, up to this."""
_TILE_ROWS = 128

Pullback = Callable[[Tensor], Tensors]
Differentiate = Callable[[Tensors, Mask], tuple[Tensor, Pullback]]
"""From the loss op's inputs, and which of them need a gradient, to its losses and its pullback."""


class LinearLoss(NamedTuple):
    """Its tensors are x[N, E], the weight [V, E], the bias, and the op's other inputs."""

    op: Op
    attributes: Attributes
    summed: bool
    rows_at_once: int | None
    scale_and_round: Op

    def chunk_size(self, x: Tensor, weight: Tensor, again: bool = False) -> Size:
        if self.rows_at_once is not None:
            return self.rows_at_once
        rows, row_bytes = x.shape[0], weight.shape[0] * as_dtype(x.dtype).itemsize
        is_narrow = type(concrete(x.shape[1])) is int and x.shape[1] < _ROWS
        size = _NARROW_ROWS if is_narrow else _ROWS
        size = size if row_bytes * size >= _SMALL_BYTES else _SMALL_BYTES // max(1, row_bytes)
        if rows <= size:
            return size
        # With `again` it is another: a compiler that saw the forward's products would keep those.
        return (cdiv(cdiv(rows, cdiv(rows, size)), _TILE_ROWS) - again) * _TILE_ROWS

    def result(self, tensors: Tensors) -> Meta:
        """It raises if the op refuses these logits, or gives other than a float for each row."""
        (x, weight, _, *others), op = tensors, self.op
        metas: list[Meta | None] = [Meta((x.shape[0], weight.shape[0]), x.dtype)]
        metas += [None if rows is None else Meta(rows.shape, rows.dtype) for rows in others]
        (losses,) = infer(op, metas, self.attributes, op.public).outputs.values()
        if (
            losses.ndim != 1
            or losses.shape[0] != x.shape[0]
            or losses.dtype.name not in FLOAT_NAMES
        ):
            raise ValueError(
                f"linear_loss: `{op.name}` must give one float for each of the {x.shape[0]} rows, "
                f"but gives {losses.dtype}{list(losses.shape)}"
            )
        return Meta((), losses.dtype) if self.summed else losses

    def losses(self, inputs: Tensors) -> Tensor:
        return self.op.dispatch(inputs, self.attributes, None)[self.op.public.index(True)]

    def value(self, arrays: Primitives, tensors: Tensors) -> Tensor:
        x, weight, bias, *others = tensors

        def step(totals: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            logits = arrays.linear(rows[0], weight.T, bias, "none")
            return totals, [self.losses([logits, *rows[1:]])]

        _, (losses,) = arrays.scan_rows(step, [], [x, *others], self.chunk_size(x, weight))
        return self._reduced(arrays, losses)

    def smooth(self, arrays: Primitives, tensors: Tensors) -> Tensor:
        """`value`, for the framework to differentiate. It makes each chunk's logits again."""
        x, weight, bias, *others = tensors

        def losses(_: None, part: Tensor, weight: Tensor, bias: Tensor, *others: Tensor) -> Tensors:
            return [self.losses([arrays.linear(part, weight.T, bias, "none"), *others])]

        def step(totals: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            return totals, arrays.recomputed(losses, [rows[0], weight, bias, *rows[1:]], None)

        _, (found,) = arrays.scan_rows(step, [], [x, *others], self.chunk_size(x, weight))
        return self._reduced(arrays, found)

    def forward(
        self, arrays: Primitives, tensors: Tensors, needs: Mask, differentiate: Differentiate
    ) -> tuple[Tensor, Tensors]:
        """The loss, and what to save for each tensor: its unscaled gradient, or the tensor."""
        if not self.summed:
            return self.value(arrays, tensors), tensors
        losses, gradients = self._sweep(arrays, tensors, needs, differentiate, None)
        return self._reduced(arrays, losses), gradients

    def backward(
        self,
        arrays: Primitives,
        saved: Tensors,
        dtypes: Tensors,
        cotangent: Tensor,
        needs: Mask,
        differentiate: Differentiate,
        scaled: Callable[[Tensor, Tensor | None, Any], Tensor] | None = None,
    ) -> Tensors:
        scaled = scaled or arrays.scaled
        factor = cotangent if self.summed else None
        if not self.summed:
            saved = self._sweep(arrays, saved, needs, differentiate, cotangent)[1]
        return [
            scaled(gradient, factor, dtype) if needed and gradient is not None else None
            for gradient, dtype, needed in zip(saved, dtypes, needs, strict=True)
        ]

    def _reduced(self, arrays: Primitives, losses: Tensor) -> Tensor:
        return arrays.scaled(arrays.wide_sum(losses), None, losses.dtype) if self.summed else losses

    def _sweep(
        self,
        arrays: Primitives,
        tensors: Tensors,
        needs: Mask,
        differentiate: Differentiate,
        cotangent: Tensor,
    ) -> tuple[Tensor, Tensors]:
        """The losses, and the gradients. Those of the layer are not yet rounded."""
        x, weight, bias, *others = tensors

        def step(totals: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            (weight_grad, bias_grad), (part, given, *others) = totals, rows
            losses, pullback = differentiate(
                [arrays.linear(part, weight.T, bias, "none"), *others], (True, *needs[3:])
            )
            logits_grad, *others = pullback(arrays.ones(losses) if given is None else given)
            del pullback  # It holds the logits.
            x_grad = arrays.wide_product(logits_grad, weight, None) if needs[0] else None
            if needs[1]:
                weight_grad = arrays.wide_product(logits_grad.T, part, weight_grad)
            if needs[2]:
                total = arrays.wide_sum(logits_grad)
                bias_grad = total if bias_grad is None else arrays.add(bias_grad, total)
            return [weight_grad, bias_grad], [losses, x_grad, *others]

        size = self.chunk_size(x, weight, again=cotangent is not None)
        totals, by_rows = arrays.scan_rows(step, [None, None], [x, cotangent, *others], size)
        return by_rows[0], [by_rows[1], *totals, *by_rows[2:]]


def dtypes_of(tensors: Tensors) -> Tensors:
    return tuple(None if tensor is None else tensor.dtype for tensor in tensors)


@dataclass(slots=True)
class SavedLoss:
    """What a composite's own reverse pass keeps of a `LinearLoss`."""

    loss: LinearLoss
    dtypes: Tensors
    places: tuple[int | None, ...]
    """For each saved tensor, which input it is, or None for a gradient."""

    @classmethod
    def forward(
        cls, loss: LinearLoss, framework: Framework, tensors: Tensors, needs: Mask
    ) -> tuple[Tensor, Tensors, SavedLoss]:
        inputs, gradients = tuple(range(len(tensors))), (None,) * len(tensors) * loss.summed
        keeps_inputs = framework.differentiates_again or not loss.summed
        call = cls(loss, dtypes_of(tensors), inputs * keeps_inputs + gradients)
        value, saved = loss.forward(framework.primitives, tensors, needs, call._on(framework))
        return value, [*tensors] * keeps_inputs + [*saved] * loss.summed, call

    def backward(
        self, framework: Framework, saved: Tensors, cotangent: Tensor, needs: Mask
    ) -> Tensors:
        arrays, differentiate = framework.primitives, self._on(framework)
        saved, op = saved[-len(self.dtypes) :], self.loss.scale_and_round

        def scaled(x: Tensor, factor: Tensor | None, dtype: Any) -> Tensor:
            """A framework's own product runs at half the bandwidth when it changes the dtype."""
            narrows = as_dtype(x.dtype).itemsize == 4 and as_dtype(dtype).itemsize == 2
            if factor is None or not narrows or framework.device(x) is None:
                return arrays.scaled(x, factor, dtype)
            attributes, _ = op.check_attributes(as_dtype(dtype))
            return op.forward(framework, [x, factor], attributes, None, (False, False))[0][0]

        return self.loss.backward(
            arrays, saved, self.dtypes, cotangent, needs, differentiate, scaled
        )

    def _on(self, framework: Framework) -> Differentiate:
        op, attributes = self.loss[:2]

        def differentiate(inputs: Tensors, needs: Mask) -> tuple[Tensor, Pullback]:
            outputs, saved, call = op.forward(framework, inputs, attributes, None, needs)
            return outputs[op.public.index(True)], lambda cotangent: call.backward(
                framework, saved, [cotangent if public else None for public in op.public], needs
            )

        return differentiate
