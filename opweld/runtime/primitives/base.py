"""What a composite op needs from a framework."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..adapters import Adapter
from ..meta import Meta, Size
from ..random import DeviceState, RandomState

if TYPE_CHECKING:
    from ..composite import Composite
    from ..op import Op

_WORD = 2**64
MULTIPLIER = 0x5851F42D4C957F2D
"""Odd, so that `word * MULTIPLIER + increment` maps distinct states to distinct states."""


class Primitives:
    """The protocol. A framework subclasses it, in a module of this package.

    It must set `adapter` and `product_name`, and write `linear` and `concatenate`. The other
    methods suit arrays that behave as NumPy's do. Override `signature` if sizes can be symbolic,
    `detach` if there is an autograd, `fold` if random state has another type, and the methods
    under "Groups" for tensor parallelism.

    `opweld.primitives` has checked every argument, and made axes non-negative. Each result must be
    differentiable by the framework's own autograd, if it has one, and no input may be written to.
    """

    adapter: Adapter
    product_name: str
    """What runs a matrix product, for `explain`."""

    def evaluate(
        self, op: Composite, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> list[Any]:
        """A call to the public function. Override it to apply the framework's own casts."""
        return op.evaluate(tensors, attributes, generator)

    # Checking a call

    def owns(self, value: object) -> bool:
        return self.adapter.owns(value)

    def meta(self, tensor: Any) -> Meta:
        return Meta(tensor.shape, tensor.dtype)

    def dtype_name(self, tensor: Any) -> str:
        return tensor.dtype.name

    def place(self, tensor: Any) -> str:
        """Its device, in words. Raises TypeError for what cannot be served."""
        index = self.adapter.device(tensor)
        return "the CPU" if index is None else f"cuda:{index}"

    def signature(self, tensor: Any) -> Hashable:
        """All that `meta` and `place` depend on, or None to have every such call checked anew."""
        return tensor.shape, tensor.dtype

    def detach(self, tensor: Any) -> Any:
        """The same data, outside autograd."""
        return tensor

    # Products

    def epilogues(self, tensors: Sequence[Any]) -> Collection[str]:
        """The activations that `linear` can apply to these operands, some of which are None."""
        return ()

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        """activation(x[..., K] @ weight[K, N] + bias[N]), summed in float32 or float64.

        `bias` may be None. `activation` is "none" or among `epilogues`.
        """
        raise NotImplementedError

    def fan_out(
        self, x: Any, weight: Any, bias: Any, activation: str, parts: int
    ) -> tuple[Sequence[Any], Any]:
        """`linear` in equal parts along the last axis, and `x`. Override it only for speed."""
        y = self.linear(x, weight, bias, activation)
        return self.split(y, parts, y.ndim - 1) if parts > 1 else (y,), x

    def cast(self, x: Any, dtype: np.dtype[Any]) -> Any:
        return x.astype(dtype)

    # Rearranging. The first three give views where the framework has them.

    def reshape(self, x: Any, shape: tuple[Size, ...]) -> Any:
        return x.reshape(shape)

    def permute(self, x: Any, axes: tuple[int, ...]) -> Any:
        return x.transpose(axes)

    def split(self, x: Any, parts: int, axis: int) -> Sequence[Any]:
        size = x.shape[axis] // parts
        return [section(x, axis, i * size, (i + 1) * size) for i in range(parts)]

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        """A new array, even of one."""
        raise NotImplementedError

    # Groups. None of these is given None, and only `check_group` one that it would refuse.

    def check_group(self, op: str, name: str, group: object) -> None:
        raise TypeError(
            f"{op}: `{name}` must be None with {self.adapter.array_name}, "
            f"which has no collectives here; got {type(group).__name__}"
        )

    def rank(self, group: Any) -> Any:
        raise NotImplementedError

    def size(self, group: Any) -> int:
        raise NotImplementedError

    def all_reduce(self, x: Any, group: Any) -> Any:
        """The sum over the ranks. Its gradient passes through."""
        raise NotImplementedError

    def all_reduce_gradient(self, x: Any, group: Any) -> Any:
        """`x`. Its gradient is summed over the ranks."""
        raise NotImplementedError

    def refuse_gradient(self, x: Any, group: Any, reason: str) -> Any:
        """`x`. Raises a ValueError if its gradient is needed, and nothing says if it is shared."""
        raise NotImplementedError

    # Randomness

    def random_state(
        self, op: Op, generator: Any, tensors: Sequence[Any], groups: Sequence[Any]
    ) -> Any:
        """The one state that a call of `op` takes. The ranks of `groups` must get the same."""
        return self.adapter.random_state(op, generator, tensors)

    def check_generator(self, op: Op, generator: object) -> None:
        self.adapter.check_generator(op, generator)

    def fold(self, state: Any, index: int, group: Any) -> Any:
        """A `generator` for an inner op, independent of `state` and of every other `index`.

        It differs between the ranks of `group`, unless that is None.
        """
        step = increment(index, None if group is None else self.rank(group))
        if isinstance(state, DeviceState):
            owner: Any = state.owner
            words = owner * MULTIPLIER + step  # int64 wraps, as the host's arithmetic below does.
            return DeviceState(self.adapter.address(words), words)
        seed, offset = ((word * MULTIPLIER + step) % _WORD for word in (state.seed, state.offset))
        return RandomState(seed, offset)


class RandomSource:
    """The `rng` of a composite's body: its call's state, and how often that has been drawn from."""

    def __init__(self, primitives: Primitives, state: Any) -> None:
        self.primitives = primitives
        self.state = state
        """None if the call draws nothing."""
        self.draws = 0


def increment(index: int, rank: int | None) -> int:
    """A signed 64-bit number that looks random, and is another for each index and rank."""
    word = ((0 if rank is None else rank + 1) << 32) + index + 1
    for _ in range(2):
        word = word * MULTIPLIER % _WORD
        word ^= word >> 32
    return word - _WORD // 2


def section(x: Any, axis: int, start: Size, stop: Size) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop))]
