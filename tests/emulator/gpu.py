"""An emulated card, and the framework whose arrays lie in its memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from opweld.runtime import registry
from opweld.runtime.meta import Meta
from opweld.runtime.plan import VECTOR_BYTES, Device, TensorMap, Unit
from opweld.runtime.protocol import Framework, Grid, Launcher, Tensors, foreign_layout

from .arrays import Array
from .banks import BankConflicts
from .compiling import kernels_of
from .descriptors import Descriptor
from .kernel import Stream

_GPUS: list[EmulatedGpu] = []


class EmulatedGpu:
    """It runs each kernel's PTX on the CPU, at once.

    With `reverse`, the last block of each launch runs first. With `count_conflicts`,
    `stream.conflicts` adds up the wavefronts of shared memory.
    """

    def __init__(
        self, device: Device, reverse: bool = False, count_conflicts: bool = False
    ) -> None:
        self.device, self.index = device, len(_GPUS)
        conflicts = BankConflicts() if count_conflicts else None
        self.stream = Stream(device.shared_bytes, reverse, conflicts)
        _GPUS.append(self)

    def load(self, unit: Unit, entry_points: Sequence[str], sizes: Sequence[int]) -> Launcher:
        spans = [*pairwise(accumulate(sizes, initial=0))]
        kernels_of(unit, tuple(entry_points))  # A fault in the source shows now, as on a real card.

        def launch(parameters: bytes, grids: Sequence[Grid], stream: int) -> None:
            arguments = [parameters[start:stop] for start, stop in spans]
            for kernel, grid in zip(kernels_of(unit, tuple(entry_points)), grids, strict=True):
                kernel.launch(grid, arguments, self.stream)

        return launch

    def tensor_map(self, description: TensorMap, dtype: str, address: int) -> bytes:
        return Descriptor.of(description, np.dtype(dtype), address).encode()


class _Current(threading.local):
    index = -1


class EmulatedFramework(Framework):
    array_type = Array
    array_name = "an emulated array"

    def __init__(self) -> None:
        self._current = _Current()
        self.address = attrgetter("address")
        self.current_device = lambda: self._current.index
        self.empty = lambda shape, strides, dtype: Array.empty(
            self._current.index, Meta(shape, dtype), strides
        )
        self.stream = lambda index: 0

    def device(self, tensor: Array) -> int:
        return tensor.device

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        """It also seals the arrays: no kernel may write to what has been an op's input."""
        addresses = []
        for tensor in tensors:
            if isinstance(tensor, Array):
                tensor.allocation.read_only = True
                addresses.append(tensor.address)
                strides = tuple(stride // tensor.dtype.itemsize for stride in tensor.strides)
                key.append(
                    (
                        tensor.shape,
                        strides,
                        tensor.dtype,
                        tensor.address % VECTOR_BYTES,
                        tensor.device,
                    )
                )
            else:
                key.append(foreign_layout(tensor))
        return addresses

    def copy(self, tensor: Array, order: Literal["C", "K"] = "K") -> Array:
        host = tensor.get()
        strides = (
            tuple(stride // host.itemsize for stride in host.strides) if order == "K" else None
        )
        copy = Array.empty(tensor.device, Meta(host.shape, host.dtype), strides)
        copy[...] = host
        return copy

    def broadcast(self, tensor: Array, shape: Sequence[int]) -> Array:
        return tensor.broadcast_to(tuple(shape))

    def gpu(self, index: int) -> EmulatedGpu:
        return _GPUS[index]

    @contextmanager
    def on_device(self, index: int) -> Iterator[None]:
        previous, self._current.index = self._current.index, index
        try:
            yield
        finally:
            self._current.index = previous


FRAMEWORK = registry.BY_TYPE[Array] = EmulatedFramework()
