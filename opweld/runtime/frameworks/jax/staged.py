"""One call as a JAX program holds it: all that is known before there is any data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...checking import Checked, infer
from ...meta import Meta
from ...op import Op
from ...plan import memory_order

Order = tuple[int, ...]
"""A tensor's axes, outermost in memory first."""


@dataclass(frozen=True, repr=False)
class Staged:
    """XLA's buffers are in C order, so each holds its tensor with the axes in memory order.

    The operands are the inputs in `orders`, then the random state if the call draws. The results
    are the outputs in `results`. Equal calls share what JAX has traced and compiled.
    """

    op: Op
    metas: tuple[Meta | None, ...]
    """Of every input."""
    orders: tuple[tuple[str, Order], ...]
    """The inputs that have data."""
    attributes: tuple[Any, ...] = field(compare=False)
    attribute_text: str
    """The attributes as text, in which NaN equals NaN and 0.0 differs from -0.0."""
    draws: bool
    wanted: tuple[bool, ...]
    again: Callable[..., list[Any]] | None = None
    """It takes the op, the attributes, `wanted`, the tensors and the state, and makes the same call
    under its rules. JAX drops those when it hoists code out of a loop."""

    def __repr__(self) -> str:
        values = zip(self.op.attributes, self.attributes, strict=True)
        return f"{self.op.name}({', '.join(f'{name}={value!r}' for name, value in values)})"

    @cached_property
    def checked(self) -> Checked:
        return infer(self.op, self.metas, self.attributes, self.wanted)

    @cached_property
    def results(self) -> dict[str, Order]:
        return {
            name: memory_order(meta.ndim, self.op.layouts.get(name, ()))
            for name, meta in self.checked.outputs.items()
        }

    @cached_property
    def result_metas(self) -> list[Meta]:
        outputs = self.checked.outputs
        return [
            Meta([outputs[name].shape[axis] for axis in order], outputs[name].dtype)
            for name, order in self.results.items()
        ]

    def aliases(self, inplace: Mapping[str, str]) -> dict[int, int]:
        """From operands to the results that XLA must put in their buffers, or in copies of them."""
        results = [*self.results]
        operands = enumerate(name for name, _ in self.orders)
        return {i: results.index(inplace[name]) for i, name in operands if name in inplace}

    def resized(self, shapes: Mapping[str, tuple[int, ...]]) -> Staged:
        """The call with these shapes for its inputs. Any further axes lie outermost in memory."""
        named = zip(self.op.inputs, self.metas, strict=True)
        metas = {
            name: meta and Meta(shapes.get(name, meta.shape), meta.dtype) for name, meta in named
        }
        orders = tuple(
            (
                name,
                memory_order(len(shapes.get(name, order)), tuple(at - len(order) for at in order)),
            )
            for name, order in self.orders
        )
        return replace(self, metas=tuple(metas.values()), orders=orders)

    def left_out(self, name: str) -> ValueError:
        return ValueError(
            f"{self.op.name}: its body left out the optional output `{name}`, but JAX must know "
            "a call's outputs before it runs. Declare when it exists, under `when`"
        )


def to_memory(array: Any, order: Order) -> Any:
    return array if _is_plain(order) else array.transpose(order)


def from_memory(array: Any, order: Order) -> Any:
    return array if _is_plain(order) else array.transpose(np.argsort(order).tolist())


def _is_plain(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)
