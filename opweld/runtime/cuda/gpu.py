"""Load compiled variants through CuPy, and launch a plan on the caller's stream."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import arguments
from ..meta import Meta
from ..plan import MIN_CAPABILITY, Call, Device, Plan
from ..random import DeviceState, RandomState
from . import cache as disk_cache
from . import tensor_maps
from .nvrtc import Unit
from .variant import entry_point, packer_of, unit_of

if TYPE_CHECKING:
    from ..adapters import Adapter
    from ..op import Op

_modules: dict[tuple[int, Unit], Any] = {}
_loading = threading.Lock()


@cache
def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "GPU tensors need CuPy, and never fall back to the CPU: install opweld's `cuda13` or "
            f"`cuda12` extra (`opweld doctor` says which). {error}"
        ) from error
    return cupy


@cache
def describe_device(index: int) -> Device:
    facts = _cupy().cuda.runtime.getDeviceProperties(index)
    device = Device(
        facts["name"].decode(),
        10 * facts["major"] + facts["minor"],
        facts["multiProcessorCount"],
        facts["sharedMemPerBlockOptin"],
        facts["maxThreadsPerMultiProcessor"],
    )
    if device.capability < MIN_CAPABILITY:
        raise RuntimeError(
            f"opweld's kernels need compute capability 8.0 or later; "
            f"{device.name} has {facts['major']}.{facts['minor']}"
        )
    return device


class _Handle:
    """A bare stream handle, in the form that CuPy borrows."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


@lru_cache(maxsize=256)
def borrow_stream(pointer: int) -> Any:
    stream = _cupy().cuda.Stream
    return stream.from_external(_Handle(pointer)) if pointer else stream.null


def _load(unit: Unit, plan: Plan, device: int) -> dict[str, Any]:
    """The unit's kernels on a device, by function. Each variant loads once in a process."""
    cupy = _cupy()
    with _loading:
        if (device, unit) not in _modules:
            binary = disk_cache.cubin(unit)
            # From a private copy: the cache's entry may be replaced, or could not be written.
            with tempfile.TemporaryDirectory(prefix="opweld-") as folder, cupy.cuda.Device(device):
                path = Path(folder, f"{unit.name}.cubin")
                path.write_bytes(binary)
                module = cupy.RawModule(path=str(path))
                kernels = {}
                for launch in plan.launches:
                    kernel = module.get_function(entry_point(launch.function))
                    limit = describe_device(device).shared_bytes - kernel.shared_size_bytes
                    kernel.max_dynamic_shared_size_bytes = limit
                    kernels[launch.function] = kernel.kernel
            _modules[device, unit] = kernels
        found: dict[str, Any] = _modules[device, unit]
    return found


def _by_value(struct: bytes) -> Any:
    """CuPy passes a NumPy array of one element as that element."""
    return np.frombuffer(struct, np.dtype((np.void, len(struct))))


class KernelRunner:
    """Runs one plan. All that does not change between calls is worked out here, once."""

    def __init__(self, op: Op, adapter: Adapter, device: int, call: Call, plan: Plan) -> None:
        self._adapter = adapter
        self._device = device
        self._allocators = [
            adapter.allocator(
                Meta(operand.shape, operand.dtype),
                device,
                zeroed=not plan.launches,
                strides=operand.strides if name in op.layouts else None,
            )
            if (operand := call.outputs.get(name)) and name not in plan.omit
            else None
            for name in op.outputs._fields
        ]
        self._launches = []
        if not plan.launches:
            return
        kernels = _load(unit_of(op.struct, op.generated_folder, call, plan), plan, device)
        self._launches = [
            (kernels[launch.function], (launch.blocks,), (launch.threads,), launch.shared_bytes)
            for launch in plan.launches
        ]
        self._floats = [i for i, name in enumerate(op.attributes) if name not in call.attributes]
        self._scratch = plan.scratch_bytes and adapter.allocator(
            Meta((plan.scratch_bytes,), np.uint8), device
        )
        self._format, self._template = packer_of(op.struct, call, plan)
        self._record = np.dtype((np.void, self._format.size))
        self._planned = (_by_value(arguments.pack(plan.arguments)),) if plan.arguments else ()
        addressed = [*call.inputs, *(name for name in call.outputs if name not in plan.omit)]
        operands = {**call.inputs, **call.outputs}
        self._tensor_maps = [
            (tensor_maps.encoder(each, operands[each.tensor].dtype), addressed.index(each.tensor))
            for each in plan.tensor_maps.values()
        ]

    def __call__(
        self,
        tensors: Sequence[Any],
        addresses: list[int],
        attributes: Sequence[Any],
        state: RandomState | DeviceState | None,
    ) -> list[Any]:
        adapter = self._adapter
        if adapter.current_device() != self._device:
            with adapter.on_device(self._device):
                return self(tensors, addresses, attributes, state)
        outputs: list[Any] = []
        values: list[Any] = addresses
        address = adapter.address
        for allocate in self._allocators:
            if allocate is None:
                outputs.append(None)
            else:
                outputs.append(output := allocate())
                values.append(address(output))
        if not self._launches:
            return outputs
        for i in self._floats:
            values.append(attributes[i])
        if state is not None:
            values += (
                (0, 0, state.pointer)
                if isinstance(state, DeviceState)
                else (state.seed, state.offset, 0)
            )
        if self._scratch:
            # Freed on return, which is safe: the allocator reuses it only later on this stream.
            scratch = self._scratch()
            values.append(address(scratch))
        fields = self._template.copy()
        fields[1::2] = values
        parameters = (np.frombuffer(self._format.pack(*fields), self._record), *self._planned)
        if self._tensor_maps:
            maps = b"".join([encode(values[i]) for encode, i in self._tensor_maps])
            parameters += (_by_value(maps),)
        stream = adapter.stream(self._device)
        for kernel, blocks, threads, shared_bytes in self._launches:
            kernel(blocks, threads, parameters, shared_bytes, stream)
        return outputs
