"""An adapter that also takes other libraries' arrays, by viewing them through DLPack."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import dlpack
from ..meta import Meta
from . import is_other
from .base import Adapter, foreign_key

if TYPE_CHECKING:
    from ..op import Op


class BorrowingAdapter(Adapter):
    """Outputs are always the adapter's own kind of array."""

    device_types: tuple[int, ...]
    place: str

    def from_dlpack(self, array: Any) -> Any:
        raise NotImplementedError

    def owns(self, value: object) -> bool:
        return isinstance(value, self.array_type) or is_other(value)

    def meta(self, tensor: Any) -> Meta:
        return super().meta(self.view(tensor))

    def view(self, tensor: Any) -> Any:
        """Another library's array as this one's. Anything else is given back."""
        if isinstance(tensor, self.array_type) or not is_other(tensor):
            return tensor
        if (device := dlpack.device_type(tensor)) not in self.device_types:
            raise TypeError(
                f"it must be in {self.place} memory like the other inputs, "
                f"got DLPack's device type {device}"
            )
        try:
            return self.from_dlpack(tensor)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"it cannot be read through DLPack: {error}") from error

    def views(self, op: Op, names: Sequence[str], tensors: Sequence[Any]) -> Sequence[Any]:
        found = []
        for name, each in zip(names, tensors, strict=True):
            try:
                found.append(self.view(each))
            except TypeError as error:
                raise TypeError(f"{op.name}: `{name}`: {error}") from None
        return found

    def describe_other(self, value: object, key: list[Any]) -> Sequence[int]:
        """`describe`, for an input that is not of `array_type`."""
        key.append(foreign_key(value))
        if value is not None and is_other(value):
            try:
                return self.describe([self.view(value)], key)
            except TypeError:  # The planner says which tensor, and why.
                key.append(object())
        return ()
