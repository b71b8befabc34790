"""A framework that also takes other libraries' arrays, by viewing them through DLPack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import dlpack
from ..op import Op
from ..protocol import Framework, Handler, Tensor, Tensors
from ..registry import is_other
from ..spec import Attributes, OpSpec


class BorrowingFramework(Framework):
    """Outputs are always the framework's own kind of array."""

    device_types: tuple[int, ...]
    memory_name: str

    def from_dlpack(self, array: Any) -> Tensor:
        raise NotImplementedError

    def handler(self, tensors: Tensors) -> Handler | None:
        for tensor in tensors:
            if type(tensor) is not self.array_type and tensor is not None:
                return self.run_in_scope
        return None

    def run_in_scope(
        self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
    ) -> Tensors:
        with self.scope(op, op.inputs, tensors) as views:
            return op.run(self, views, attributes, generator, op.public)

    @contextmanager
    def scope(self, op: OpSpec, names: Iterable[str], tensors: Tensors) -> Iterator[Tensors]:
        for name, tensor in zip(names := [*names], tensors, strict=True):
            if op.writes and name in op.inplace and is_other(tensor):
                raise TypeError(
                    f"{op.name}: cannot write `{name}` in place: DLPack does not say what its "
                    f"library requires of a write. Pass {self.array_name} that views it"
                )
        yield [
            self._view(f"{op.name}: `{name}`", tensor) if is_other(tensor) else tensor
            for name, tensor in zip(names, tensors, strict=True)
        ]

    def _view(self, where: str, array: Any) -> Tensor:
        if (device := dlpack.device_type(array)) not in self.device_types:
            raise TypeError(
                f"{where}: it must be in {self.memory_name} memory like the other inputs, "
                f"got DLPack's device type {device}"
            )
        try:
            return self.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"{where}: it cannot be read through DLPack: {error}") from error
