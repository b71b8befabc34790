"""Frameworks whose arrays can be written to, and the gradient of a product in those terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .base import Primitives, section


class EagerPrimitives(Primitives):
    """What `opweld.vjp` needs as well. None of these methods is differentiated."""

    def empty(self, shape: tuple[int, ...], like: Any) -> Any:
        """In C order, with the dtype and device of `like`."""
        raise NotImplementedError

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        raise NotImplementedError

    def copy(self, x: Any) -> Any:
        return self.concatenate([self.reshape(x, (1, *x.shape))], 0).reshape(x.shape)

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def strides(self, x: Any) -> tuple[int, ...]:
        """In any unit."""
        return x.strides

    def multiply_into(self, out: Any, a: Any, b: Any, accumulate: bool = False) -> None:
        """Write a @ b to the matrix `out`, or add it. One of the strides of `out` is 1."""
        raise NotImplementedError

    def sum_rows_into(self, out: Any, matrix: Any) -> None:
        raise NotImplementedError

    def rows(self, x: Any) -> Any:
        return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))

    def product_gradients(
        self, x: Any, weight: Any, grads: Sequence[Any], skip_grad: Any, needs: Sequence[bool]
    ) -> list[Any]:
        """The gradients of x, weight and bias in `fan_out`, or None for one that is not needed.

        `grads` has one for each part, or None. They are never joined: each part's products add to
        the gradient of x, which starts as a copy of `skip_grad`, and fill a slice of the weight's.
        """
        if all(each is None for each in grads):
            return [skip_grad if needs[0] else None, None, None]
        depth, total = weight.shape
        width = total // len(grads)
        parts = [
            (self.rows(each), i * width, (i + 1) * width)
            for i, each in enumerate(grads)
            if each is not None
        ]
        allocate = self.empty if len(parts) == len(grads) else self.zeros
        x_grad = weight_grad = bias_grad = None
        if needs[0]:
            x_grad = self.empty(x.shape, x) if skip_grad is None else self.copy(skip_grad)
            x_grad = self.rows(x_grad)
            for i, (grad, start, stop) in enumerate(parts):
                accumulate = i > 0 or skip_grad is not None
                self.multiply_into(x_grad, grad, section(weight, 1, start, stop).T, accumulate)
            x_grad = x_grad.reshape(x.shape)
        if needs[1]:
            # Laid out like the weight, so that undoing a transposition gives C order.
            down, across = self.strides(weight)
            weight_grad = (
                allocate((total, depth), x).T if down < across else allocate((depth, total), x)
            )
            columns = self.rows(x).T
            for grad, start, stop in parts:
                self.multiply_into(section(weight_grad, 1, start, stop), columns, grad)
        if needs[2]:
            bias_grad = allocate((total,), x)
            for grad, start, stop in parts:
                self.sum_rows_into(bias_grad[start:stop], grad)
        return [x_grad, weight_grad, bias_grad]
