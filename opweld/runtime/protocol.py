"""What a framework provides. Its arrays are borrowed, never converted."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .meta import Meta, Size, as_dtype
from .plan import Device, Operand, TensorMap, Unit
from .random import DeviceState, Generator, RandomState, default_generator, fold
from .spec import Attributes, Mask, OpSpec

Tensor: TypeAlias = Any
"""An array of some framework."""
Memory: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...]]
"""An address, a shape, and strides in bytes."""
Tensors: TypeAlias = Sequence[Tensor]
"""An op's inputs or outputs, in their declared order, with None for one that is absent."""
State: TypeAlias = Any
"""One call's random state: a `RandomState`, a `DeviceState`, or a framework's array."""
Group: TypeAlias = Any
"""A framework's name for a group of ranks."""
Layout: TypeAlias = tuple[Any, ...]
"""A tensor in a cache key: its shape, strides, dtype and misalignment, and then whatever else
decides how it can be read. It is a plain tuple of the framework's own values, for speed."""
Runner: TypeAlias = Callable[[Tensors, Sequence[int], Attributes, State], list[Tensor]]
"""Takes the tensors, their addresses, the attributes and the random state; gives the outputs."""
Handler: TypeAlias = Callable[..., Tensors]
"""Takes an `Op`, its tensors, its attributes and a generator; gives every output."""
Guard: TypeAlias = Callable[[Tensors], Sequence[int] | None]
"""Gives the addresses of tensors that have one signature, and None for any others."""
Grid: TypeAlias = tuple[int, int, int]
"""A launch's blocks, threads and bytes of dynamic shared memory."""
Launcher: TypeAlias = Callable[[bytes, Sequence[Grid], int], None]
"""Launches some kernels in order, from their packed parameters, a grid for each, and a stream."""


class Gpu(Hashable, Protocol):
    """A card that kernels are launched on."""

    device: Device

    def load(self, unit: Unit, entry_points: Sequence[str], sizes: Sequence[int]) -> Launcher:
        """Every entry point takes the same parameters, which have these sizes in bytes."""

    def tensor_map(self, description: TensorMap, dtype: str, address: int) -> bytes:
        """A descriptor for the tensor memory accelerator."""


class Framework:
    """A framework implements the part for the CPU, the part for the GPU, or both."""

    array_type: Any
    array_name: str
    primitives: Primitives
    generator_types: tuple[type, ...] = (Generator, RandomState, DeviceState)
    deterministic: Callable[[], bool] = bool
    """Whether its user has asked for results that repeat bit for bit."""

    def owns(self, value: object) -> bool:
        return isinstance(value, self.array_type)

    def meta(self, tensor: Tensor) -> Meta:
        return Meta(tensor.shape, tensor.dtype)

    def place(self, tensor: Tensor) -> str:
        """Its device, in words. Raises TypeError for a kind of array that no op takes."""
        index = self.device(tensor)
        return "the CPU" if index is None else f"cuda:{index}"

    def device(self, tensor: Tensor) -> int | None:
        """Its GPU's index, or None for the CPU. Raises TypeError if its data cannot be read."""
        raise NotImplementedError

    # On every call

    def handler(self, tensors: Tensors) -> Handler | None:
        """What runs a call that the framework has to see, or None to run it directly."""
        return None

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        """Append a `Layout` or None for each tensor to `key`, and give the arrays' addresses.

        It checks nothing: whatever is wrong must only give a key that no valid call has.
        """
        raise NotImplementedError

    def guard(self, tensors: Tensors) -> Guard | None:
        """A quicker way than `describe` to know these tensors' signature again, if there is one."""
        return None

    def is_symbolic(self, tensors: Tensors) -> bool:
        """Whether a call's sizes may be symbolic, so that nothing can be kept for its signature."""
        return False

    def runner(self, op: OpSpec, tensors: Tensors, wanted: Mask) -> Runner | None:
        """What runs the calls of a signature, if that is not the op's reference or its kernels."""
        return None

    def scope(
        self, op: OpSpec, names: Iterable[str], tensors: Tensors
    ) -> AbstractContextManager[Tensors]:
        """A context for work on these tensors, which gives them as the framework's own kind."""
        return nullcontext(tensors)

    # Gradients and copies

    def needs_gradient(self, tensors: Tensors) -> Mask:
        """The tensors that the framework's autograd follows."""
        return (False,) * len(tensors)

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor

    def strides(self, tensor: Tensor) -> Sequence[int]:
        """In any unit."""
        return tensor.strides

    def copy(self, tensor: Tensor, order: Literal["C", "K"] = "K") -> Tensor:
        """In C order, or with its axes in the order that they have in memory."""
        return tensor.copy(order=order)

    def broadcast(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        raise NotImplementedError

    # Writing in place

    differentiates_again = False
    """Its autograd may ask an eager node for a gradient that can be differentiated."""
    is_mutable = True
    """Otherwise an output that is declared in place is a new array."""

    def memory(self, tensor: Tensor) -> Memory | None:
        """Where it lies, with all that a transform has mapped. None if that cannot be known."""
        return self.address(tensor), tensor.shape, tensor.strides

    def is_tracked(self, tensor: Tensor) -> bool:
        """Whether the framework's autograd would have to see a write to it."""
        return False

    def forbids_writing(self, tensor: Tensor) -> str:
        """Why it may not be written to, if so."""
        return ""

    def assign(self, target: Tensor, value: Tensor) -> None:
        target[...] = value

    def mark_written(self, tensors: Tensors) -> None:
        """Tell whatever relies on their old values."""

    # Randomness

    def random_state(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        if type(generator) is RandomState or type(generator) is DeviceState:
            return generator
        if generator is not None:
            self.check_generator(op, generator)
        if op.gradient_of:  # Any generator would draw another mask than the forward's.
            raise ValueError(
                f"{op.name}: `generator` must be the RandomState that the forward call used"
            )
        return self.advance(op, generator, tensors)

    def check_generator(self, op: OpSpec, generator: object) -> None:
        if not isinstance(generator, self.generator_types):
            raise TypeError(
                f"{op.name}: `generator` must be an opweld.Generator or RandomState, "
                f"got {type_name(generator)}"
            )

    def advance(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        """Take one call's state from a generator, or from the default one for None."""
        return (generator or default_generator).advance()

    # The CPU

    def to_numpy(self, tensor: Tensor) -> NDArray[Any]:
        raise NotImplementedError

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        raise NotImplementedError

    # The GPU

    address: Callable[[Tensor], int]
    current_device: Callable[[], int]
    stream: Callable[[int], int]
    """The handle of the caller's current stream on a device."""
    empty: Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]
    """A new array on the current device, from a shape, strides in elements that leave no gaps, and
    a result of `dtype`."""

    def gpu(self, index: int) -> Gpu:
        raise NotImplementedError

    def on_device(self, index: int) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def operand(self, layout: Layout) -> Operand:
        shape, strides, dtype, misalignment, *_ = layout
        return Operand(tuple(shape), as_dtype(dtype), strides, misalignment or 0)

    def dtype(self, dtype: np.dtype[Any]) -> Any:
        return dtype

    def zeros(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        array = self.empty(shape, strides, dtype)
        array[...] = 0
        return array


def foreign_layout(value: object) -> Layout | None:
    """The `Layout` of an input that is not one of the framework's arrays."""
    if isinstance(value, Meta):
        return value.shape, (), value.dtype, 0, Meta
    return None if value is None else ((), (), None, None, type(value))


def type_name(value: object) -> str:
    return "None" if value is None else f"{type(value).__module__}.{type(value).__name__}"


Scan = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]
"""From the totals so far and some rows, to the new totals and some results for those rows."""


class Primitives:
    """What a composite's body runs on. The defaults suit arrays that behave as NumPy's do.

    `opweld.primitives` has checked every argument, and made axes non-negative. Each result must be
    differentiable by the framework's own autograd, if it has one, and no input may be written to.
    """

    product_name: str
    """What runs a matrix product, for `explain`."""

    def epilogues(self, tensors: Tensors) -> frozenset[tuple[str, int]]:
        """The activations that `linear` can apply with no gradient, each with an element's size."""
        return frozenset()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
        """activation(x[..., K] @ weight[K, N] + bias[N]), summed in float32 or float64.

        `bias` may be None. `activation` is "none" or among `epilogues`.
        """
        raise NotImplementedError

    def fan_out(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: str, parts: int
    ) -> Tensors:
        """`linear` in equal parts along the last axis."""
        y = self.linear(x, weight, bias, activation)
        return self.split(y, parts, len(y.shape) - 1) if parts > 1 else (y,)

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return x.astype(dtype)

    def reshape(self, x: Tensor, shape: tuple[Size, ...]) -> Tensor:
        return x.reshape(shape)

    def permute(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return x.transpose(axes)

    def split(self, x: Tensor, parts: int, axis: int) -> Tensors:
        size = x.shape[axis] // parts
        return [section(x, axis, i * size, (i + 1) * size) for i in range(parts)]

    def concatenate(self, arrays: Tensors, axis: int) -> Tensor:
        """A new array, even of one."""
        raise NotImplementedError

    def arange(self, like: Tensor, count: Size) -> Tensor:
        """int32, on the device of `like`."""
        raise NotImplementedError

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        """Rows of a matrix that has some, and NaN for an index outside it."""
        raise NotImplementedError

    def linear_loss(self, loss: Any, tensors: Tensors) -> Tensor:
        """Run a `LinearLoss`."""
        return loss.value(self, tensors)

    # What a `LinearLoss` runs on. Wide is float32, or float64 for float64. None is differentiated.

    def scan_rows(
        self, step: Scan, totals: Tensors, rows: Tensors, size: Size
    ) -> tuple[Tensors, Tensors]:
        """Run `step` on `size` of the rows at a time, and at least once. Any array may be None."""
        count, found = int(-(-rows[0].shape[0] // size)) or 1, []
        for i in range(count):
            stop = (i + 1) * size if i + 1 < count else rows[0].shape[0]
            totals, results = step(totals, [x if x is None else x[i * size : stop] for x in rows])
            found.append(results)
        return totals, [
            parts[0] if count == 1 or parts[0] is None else self.concatenate(parts, 0)
            for parts in zip(*found, strict=True)
        ]

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def ones(self, like: Tensor) -> Tensor:
        raise NotImplementedError

    def zeros(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        raise NotImplementedError

    def wide_product(self, a: Tensor, b: Tensor, total: Tensor) -> Tensor:
        """a @ b + total, never rounded to the factors' dtype. It may overwrite `total`, if any."""
        raise NotImplementedError

    def wide_sum(self, x: Tensor) -> Tensor:
        """Over the first axis."""
        raise NotImplementedError

    def scaled(self, x: Tensor, factor: Tensor, dtype: Any) -> Tensor:
        """x times an array with no axes, or times 1 for None, in the framework's `dtype`."""
        raise NotImplementedError

    # What the twins of the built-in ops run on.

    namespace: Any = np
    """The module that has the functions of these arrays."""

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def recomputed(
        self, function: Callable[..., Tensors], arrays: Tensors, state: State
    ) -> Tensors:
        """`function(state, *arrays)`. A derivative runs it again, and keeps only the arrays."""
        return function(state, *arrays)

    # Groups. None of these is given None, and only `check_group` one that it would refuse.

    def check_group(self, op: str, name: str, group: object) -> None:
        raise TypeError(
            f"{op}: `{name}` must be None with these arrays, which have no collectives here; "
            f"got {type(group).__name__}"
        )

    def group_signature(self, group: Group) -> Hashable:
        """What a composite's trace depends on, or None if it cannot be kept."""
        return self.rank(group), self.size(group)

    def rank(self, group: Group) -> Any:
        raise NotImplementedError

    def size(self, group: Group) -> int:
        raise NotImplementedError

    def all_reduce(self, x: Tensor, group: Group) -> Tensor:
        """The sum over the ranks. Its gradient passes through."""
        raise NotImplementedError

    def all_reduce_gradient(self, x: Tensor, group: Group) -> Tensor:
        """`x`. Its gradient is summed over the ranks."""
        raise NotImplementedError

    def refuse_gradient(self, x: Tensor, group: Group, reason: str) -> Tensor:
        """`x`. Raises a ValueError if its gradient is needed, and nothing says if it is shared."""
        raise NotImplementedError

    def agreed_state(self, op: str, state: State, group: Group, like: Tensor) -> State:
        """A random state that is the same on every rank."""
        raise NotImplementedError

    def fold(self, state: State, index: int, group: Group) -> State:
        """A `generator` for an inner op, independent of `state` and of every other `index`.

        It differs between the ranks of `group`, unless that is None.
        """
        return fold(state, index, None if group is None else self.rank(group))


class EagerPrimitives(Primitives):
    """What opweld's own reverse pass needs as well. None of these methods is differentiated."""

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """In C order, with the dtype and device of `like`."""
        raise NotImplementedError

    def add_rows(self, rows: Tensor, indices: Tensor, count: int) -> Tensor:
        """The transpose of `take` from a matrix of `count` rows."""
        raise NotImplementedError

    def is_contiguous(self, x: Tensor) -> bool:
        return x.flags.c_contiguous

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """The product of two matrices."""
        return self.linear(a, b, None, "none")

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool = False) -> None:
        """Write a @ b to the matrix `out`, or add it. One of the strides of `out` is 1."""
        raise NotImplementedError

    def sum_rows_into(self, out: Tensor, matrix: Tensor) -> None:
        raise NotImplementedError

    def rows(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def section(x: Tensor, axis: int, start: Size, stop: Size) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]
