"""Arrays that stand in for real ones while a composite's body is recorded or outlined.

They have an adapter that takes every op as one to differentiate, so an op's call needs no case
for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import adapters
from .base import Primitives

if TYPE_CHECKING:
    from ..op import Op

_NO_TRUTH = (
    "a composite's body cannot compare an array or take its truth; "
    "test for an absent one with `is None`"
)


class StandIn:
    """It has what a body may read of any array: `shape`, `ndim` and `dtype`."""

    def __init__(self, primitives: Interpreter, shape: Sequence[int], dtype: Any) -> None:
        self.primitives = primitives
        self.shape = tuple(shape)
        self.dtype = dtype

    def __init_subclass__(cls) -> None:
        adapters.BY_TYPE[cls] = _ADAPTER

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("a composite's body cannot read data: use ops and opweld.primitives")

    def __bool__(self) -> bool:
        raise TypeError(_NO_TRUTH)

    def __eq__(self, other: object) -> bool:
        raise TypeError(_NO_TRUTH)

    __hash__ = object.__hash__


class _StandInAdapter(adapters.Adapter):
    array_type = StandIn
    array_name = "an array that comes from the composite's inputs"

    def device(self, tensor: Any) -> None:
        """The real arrays have been checked."""

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        raise TypeError("a composite's body must call an op's public function, not `raw` or `vjp`")

    def tracks_gradient(self, tensors: Sequence[Any]) -> bool:
        return True

    def differentiate(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        for name, each in zip(op.inputs, tensors, strict=True):
            if each is not None and not self.owns(each):
                got = type(each).__name__
                raise TypeError(f"{op.name}: `{name}` must be {self.array_name}, got {got}")
        first: StandIn = next(each for each in tensors if each is not None)
        return first.primitives.apply(op, tensors, attributes, generator)


_ADAPTER = _StandInAdapter()


class Interpreter(Primitives):
    """The primitives of the stand-ins of one call."""

    adapter = _ADAPTER

    def apply(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        """Every output of an op that is not a composite, with None for those that are not made."""
        raise NotImplementedError
