"""Run a kernel on poisoned memory, so that what it fails to write, or should not touch, shows."""

from __future__ import annotations

import math
from typing import Any

import cupy
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ..runtime.cuda import cache
from ..runtime.frameworks.cupy.framework import CupyFramework
from ..runtime.op import Op
from ..runtime.plan import VECTOR_BYTES, Unit
from .cases import Case, Tensors
from .faults import Fault, blamed_on
from .tensors import POISON

_MARGIN = 4096
"""Poisoned bytes on each side of a tensor."""


class _Poisoning(CupyFramework):
    def __init__(self) -> None:
        super().__init__()
        self.empty = self._poisoned
        self.buffers: dict[int, Any] = {}
        """The memory around each array that was allocated, by the array's address."""

    def _poisoned(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        size = math.prod(shape) * dtype.itemsize
        buffer = cupy.asarray(np.full(size + 2 * _MARGIN, POISON, np.uint8))
        self.buffers[buffer.data.ptr + _MARGIN] = buffer
        steps = tuple(stride * dtype.itemsize for stride in strides) if size else None
        return cupy.ndarray(shape, dtype, buffer.data + _MARGIN, steps)


_FRAMEWORK = _Poisoning()


class _Upload:
    """A copy on the GPU with the same strides and alignment, and poison in every gap."""

    def __init__(self, array: NDArray[Any]) -> None:
        low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        offset = _MARGIN + low % VECTOR_BYTES + array.ctypes.data - low
        self._bytes = np.full(high - low + 2 * _MARGIN + VECTOR_BYTES, POISON, np.uint8)
        if array.size:
            self._host = np.ndarray(array.shape, array.dtype, self._bytes, offset, array.strides)
            self._host[...] = array
        self._buffer = cupy.asarray(self._bytes)
        strides = array.strides if array.size else None
        self.array = cupy.ndarray(array.shape, array.dtype, self._buffer.data + offset, strides)

    def is_intact(self, written: Any = None) -> bool:
        """With `written`, its elements must be those, and only the gaps as they were."""
        if written is not None and written.size:
            self._host[...] = written.get()
        return np.array_equal(self._buffer.get(), self._bytes)


def upload(array: NDArray[Any]) -> Any:
    return cupy.asarray(array)


def download(array: Any) -> NDArray[Any]:
    return cupy.asnumpy(array)


def compile_unit(unit: Unit) -> None:
    cache.cubin(unit)


def run_kernel(case: Case, op: Op, known: Tensors, wanted: tuple[bool, ...]) -> Tensors:
    with blamed_on("kernel", op):
        operands = dict(zip(op.inputs, case.operands(op, known), strict=True))
        uploads = {k: _Upload(v) for k, v in operands.items() if isinstance(v, np.ndarray)}
        tensors = [uploads[k].array if k in uploads else v for k, v in operands.items()]
        _FRAMEWORK.buffers.clear()
        results = op.run(_FRAMEWORK, tensors, case.attributes, case.state, wanted)
        cupy.cuda.get_current_stream().synchronize()
        outputs = {k: v for k, v in zip(op.output_names, results, strict=True) if v is not None}
        names = {
            output.data.ptr: f"`{name}`, whose declared shape is {list(output.shape)}"
            for name, output in outputs.items()
        }
        for address, buffer in _FRAMEWORK.buffers.items():
            around = buffer.get()
            if (around[:_MARGIN] != POISON).any() or (around[-_MARGIN:] != POISON).any():
                place = names.get(address, "its scratch memory")
                raise Fault("kernel", f"`{op.name}` wrote outside {place}")
        for name, upload in uploads.items():
            if not upload.is_intact(outputs.get(op.inplace.get(name, ""))):
                raise Fault("kernel", f"`{op.name}` wrote to its input `{name}`")
        return {name: output.get() for name, output in outputs.items()}
