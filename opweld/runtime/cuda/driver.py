"""A real GPU. CuPy loads its kernels, and the driver is called directly to launch them.

CuPy's own launch converts each argument on every call, which takes half as long again.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from ..abi import TENSOR_MAP_BYTES
from ..plan import MIN_CAPABILITY, Device, TensorMap, Unit
from ..protocol import Grid, Launcher
from . import cache as disk_cache

_CONFIG = struct.Struct("7I2PI4x")
"""A `CUlaunchConfig`: the grid, the block, shared memory, the stream, and a list of attributes."""
_MAY_OVERLAP = ctypes.create_string_buffer(struct.pack("i4xi", 6, 1), 72)
"""A `CUlaunchAttribute` that turns on programmatic stream serialization. See `launch.cuh`."""
_FIRST_DRIVER_TO_CAPTURE_OVERLAP = 12030
_NO_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and CUDA_ERROR_INVALID_HANDLE
_TENSOR_MAP_ALIGNMENT = 64
_REMEMBERED_MAPS = 1024
"""A training loop's allocator hands out the same few addresses at every step."""
TENSOR_MAP_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}
TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
L2_PROMOTION_128_BYTES = 2


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


@cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int, what: str) -> None:
    if status:
        library().cuGetErrorName(status, byref(name := c_char_p()))
        raise DriverError(f"{what}: {(name.value or b'an unknown error').decode()}")


@cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "GPU tensors need CuPy, and never fall back to the CPU: install opweld's `cuda13` or "
            f"`cuda12` extra (`opweld doctor` says which). {error}"
        ) from error
    return cupy


class CudaGpu:
    def __init__(self, index: int) -> None:
        facts = cupy().cuda.runtime.getDeviceProperties(index)
        self.device = Device(
            facts["name"].decode(),
            10 * facts["major"] + facts["minor"],
            facts["multiProcessorCount"],
            facts["sharedMemPerBlockOptin"],
            facts["maxThreadsPerMultiProcessor"],
        )
        if self.device.capability < MIN_CAPABILITY:
            raise RuntimeError(
                f"opweld's kernels need compute capability 8.0 or later; "
                f"{self.device.name} has {facts['major']}.{facts['minor']}"
            )
        self._index = index
        self._overlaps = (
            self.device.capability >= 90
            and cupy().cuda.runtime.driverGetVersion() >= _FIRST_DRIVER_TO_CAPTURE_OVERLAP
        )
        self._modules: dict[Unit, Any] = {}
        self._loading = threading.Lock()
        self.tensor_map: Any = lru_cache(maxsize=_REMEMBERED_MAPS)(self._encode)

    def load(self, unit: Unit, entry_points: Sequence[str], sizes: Sequence[int]) -> Launcher:
        cuda = cupy().cuda
        with self._loading, cuda.Device(self._index):
            if unit not in self._modules:
                module = cuda.function.Module()
                module.load(disk_cache.cubin(unit))
                self._modules[unit] = module
            functions = [self._modules[unit].get_function(name).ptr for name in entry_points]
            for function in functions:
                static = cuda.driver.funcGetAttribute(
                    cuda.driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
                )
                dynamic = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.driver.funcSetAttribute(function, dynamic, self.device.shared_bytes - static)
        buffers, launch_kernel = _Buffers(functions, sizes), library().cuLaunchKernelEx
        configure, attributes = _CONFIG.pack_into, ctypes.addressof(_MAY_OVERLAP)
        overlaps = self._overlaps

        def launch(parameters: bytes, grids: Sequence[Grid], stream: int) -> None:
            view, config, calls = buffers.of_thread
            view[:] = parameters
            for i, (blocks, threads, shared_bytes) in enumerate(grids):
                configure(
                    config,
                    0,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream,
                    attributes,
                    overlaps,
                )
                if status := launch_kernel(*calls[i]):
                    if status in _NO_CONTEXT:
                        self._bind_context()
                        status = launch_kernel(*calls[i])
                    check(status, f"{unit.name}: cannot launch `{entry_points[i]}`")

        return launch

    def _encode(self, description: TensorMap, dtype: str, address: int) -> bytes:
        _, sizes, strides, box, swizzle = description
        rank, itemsize = len(sizes), np.dtype(dtype).itemsize
        room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT)
        start = -ctypes.addressof(room) % _TENSOR_MAP_ALIGNMENT
        arguments = (
            byref(room, start),
            TENSOR_MAP_TYPES[dtype],
            rank,
            c_void_p(address),
            struct.pack(f"{rank}Q", *sizes),
            struct.pack(f"{rank - 1}Q", *[stride * itemsize for stride in strides]),
            struct.pack(f"{rank}I", *box),
            struct.pack(f"{rank}I", *[1] * rank),
            0,  # No interleaving.
            TENSOR_MAP_SWIZZLES[swizzle],
            L2_PROMOTION_128_BYTES,
            0,  # What lies out of bounds reads as zeros.
        )
        if library().cuTensorMapEncodeTiled(*arguments):
            self._bind_context()
            check(library().cuTensorMapEncodeTiled(*arguments), f"the driver refused {description}")
        return room.raw[start : start + TENSOR_MAP_BYTES]

    def _bind_context(self) -> None:
        """A thread that has launched nothing yet, such as autograd's, has no context."""
        driver, device, context = library(), c_int(), c_void_p()
        driver.cuDeviceGet(byref(device), self._index)
        driver.cuDevicePrimaryCtxRetain(byref(context), device)
        driver.cuCtxSetCurrent(context)


gpu = cache(CudaGpu)
"""The card with this index."""


class _Buffers(threading.local):
    """Each thread has its own, since the driver reads them while other threads run."""

    def __init__(self, functions: Sequence[int], sizes: Sequence[int]) -> None:
        parameters = ctypes.create_string_buffer(sum(sizes))
        starts = accumulate(sizes[:-1], initial=ctypes.addressof(parameters))
        pointers = (c_void_p * len(sizes))(*starts)
        config = ctypes.create_string_buffer(_CONFIG.size)
        calls = [(config, c_void_p(function), pointers, None) for function in functions]
        self.of_thread = memoryview(parameters).cast("B"), config, calls
