"""An emulated GPU, behind the interface of `support.backends`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opweld.runtime import adapters
from opweld.runtime.cuda import gpu, tensor_maps
from opweld.runtime.cuda.nvrtc import Unit
from opweld.runtime.cuda.variant import entry_point
from opweld.runtime.plan import Device, Plan, TensorMap
from support import backends

from .arrays import ADAPTER, Array
from .banks import BankConflicts
from .compiling import kernels_of
from .descriptors import Descriptor
from .kernel import Stream
from .memory import FIRST_GLOBAL_ADDRESS

_FIRST_INDEX = 1000
"""Emulated devices are numbered after any real one."""

_devices: dict[int, Device] = {}


class Emulated(backends.Numpy):
    """Runs ops through the real planner and `KernelRunner`, and their PTX on the CPU.

    With `reverse`, the last block of each launch runs first. With `count_conflicts`,
    `stream.conflicts` adds up the wavefronts of shared memory.
    """

    on_gpu = True

    def __init__(self, device: Device, reverse: bool = False, count_conflicts: bool = False):
        _install()
        self.device = device
        self.index = _FIRST_INDEX + len(_devices)
        conflicts = BankConflicts() if count_conflicts else None
        self.stream = ADAPTER.streams[self.index] = Stream(device.shared_bytes, reverse, conflicts)
        _devices[self.index] = device

    def array(self, host: Any) -> Array:
        return Array.of(self.index, np.asarray(host))

    def host(self, array: Array) -> np.ndarray:
        return array.get()

    def broadcast(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array.broadcast_to(shape)


@cache
def _install() -> None:
    """Divert the three calls that reach the driver, for emulated devices and addresses alone."""
    real_describe, real_load, real_encoder = gpu.describe_device, gpu._load, tensor_maps.encoder

    def describe_device(index: int) -> Device:
        return _devices.get(index) or real_describe(index)

    def load(unit: Unit, plan: Plan, device: int) -> dict[str, Any]:
        if device not in _devices:
            return real_load(unit, plan, device)
        functions = [launch.function for launch in plan.launches]
        kernels = kernels_of(unit, tuple(map(entry_point, functions)))
        return dict(zip(functions, kernels, strict=True))

    def encoder(description: TensorMap, dtype: np.dtype[Any]) -> Callable[[int], bytes]:
        real = cache(lambda: real_encoder(description, dtype))
        return lambda address: (
            Descriptor.of(description, dtype, address).encode()
            if address >= FIRST_GLOBAL_ADDRESS
            else real()(address)
        )

    gpu.describe_device, gpu._load, tensor_maps.encoder = describe_device, load, encoder
    adapters.BY_TYPE[Array] = ADAPTER
