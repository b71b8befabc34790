"""What the runtime needs from a framework. Arrays are borrowed, never converted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from .. import planner
from ..meta import Meta
from ..plan import Operand
from ..random import DeviceState, Generator, RandomState, default_generator

if TYPE_CHECKING:
    from ..op import Op

Handler = Callable[["Op", Sequence[Any], Sequence[Any], Any], Sequence[Any]]
"""Takes an op, its tensors, its attributes and a generator; gives every output."""


class Adapter:
    """A framework implements the part for the CPU, the part for the GPU, or both."""

    array_type: Any
    array_name: str
    generator_types: tuple[type, ...] = (Generator, RandomState, DeviceState)

    def owns(self, value: object) -> bool:
        return isinstance(value, self.array_type)

    def meta(self, tensor: Any) -> Meta:
        return Meta(tensor.shape, tensor.dtype)

    def device(self, tensor: Any) -> int | None:
        """The GPU's index, or None for the CPU. Raises TypeError for what cannot be served."""
        raise NotImplementedError

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        """Append to `key` all that a plan depends on, and give the addresses of the arrays.

        This runs on every call and checks nothing: what is wrong must only give a new key.
        """
        raise NotImplementedError

    def runner(
        self,
        op: Op,
        tensors: Sequence[Any],
        attributes: Sequence[Any],
        draws: bool,
        wanted: tuple[bool, ...],
    ) -> planner.Runner:
        """Check a call whose key is new, and give what runs every call that has that key."""
        return planner.runner(op, self, tensors, attributes, draws, wanted)

    def handler(self, first: Any, tensors: Sequence[Any]) -> Handler | None:
        """What runs a call that the framework has to see, or None to run it directly."""
        return self.differentiate if self.tracks_gradient(tensors) else None

    # Other libraries' arrays

    def views(self, op: Op, names: Sequence[str], tensors: Sequence[Any]) -> Sequence[Any]:
        """The tensors, with those that are taken through DLPack as the framework's own kind."""
        return tensors

    def release(self, tensors: Sequence[Any]) -> None:
        """Wait until the owners of any that are taken through DLPack may write to them again."""

    # Gradients

    def tracks_gradient(self, tensors: Sequence[Any]) -> bool:
        return False

    def differentiate(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        """Run the op under the framework's autograd."""
        raise NotImplementedError

    # Randomness

    def random_state(
        self, op: Op, generator: Any, tensors: Sequence[Any]
    ) -> RandomState | DeviceState:
        if generator is None:
            if op.gradient_of:
                raise ValueError(
                    f"{op.name}: `generator` must be the RandomState that the forward call used"
                )
            return self.default_state(tensors)
        self.check_generator(op, generator)
        if isinstance(generator, RandomState | DeviceState):
            return generator
        return self.advance(op, generator, tensors)

    def check_generator(self, op: Op, generator: object) -> None:
        if not isinstance(generator, self.generator_types):
            kind = type(generator)
            raise TypeError(
                f"{op.name}: `generator` must be an opweld.Generator or RandomState, "
                f"got {kind.__module__}.{kind.__name__}"
            )

    def default_state(self, tensors: Sequence[Any]) -> RandomState | DeviceState:
        return default_generator.advance()

    def advance(self, op: Op, generator: Any, tensors: Sequence[Any]) -> RandomState | DeviceState:
        state: RandomState = generator.advance()
        return state

    # The CPU

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        raise NotImplementedError

    def from_numpy(self, array: NDArray[Any]) -> Any:
        raise NotImplementedError

    # The GPU

    address: Callable[[Any], int]
    current_device: Callable[[], int]

    def operand(self, tensor: Any) -> Operand:
        raise NotImplementedError

    def allocator(
        self, meta: Meta, device: int, zeroed: bool = False, strides: tuple[int, ...] | None = None
    ) -> Callable[[], Any]:
        """A function that makes an array with the framework's allocator.

        It is contiguous, or has `strides`, which count elements and leave no gaps.
        """
        raise NotImplementedError

    def contiguous(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        """A fresh contiguous copy, broadcast to `shape`."""
        raise NotImplementedError

    def on_device(self, device: int) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def stream(self, device: int) -> Any:
        """The caller's current stream, as CuPy's kind."""
        raise NotImplementedError


def foreign_key(value: object) -> object:
    """The part of a plan's key for an input that is not an array of the framework."""
    return value if value is None or isinstance(value, Meta) else type(value)
