"""Read what DLPack describes: for arrays of other libraries, and for XLA's buffers."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

HOST_DEVICES = (1, 3)
"""kDLCPU and kDLCUDAHost."""
CUDA_DEVICES = (2, 13)
"""kDLCUDA and kDLCUDAManaged."""

_UNSIGNED = 1
_EXTENSIONS = {4: ml_dtypes.bfloat16, 10: ml_dtypes.float8_e4m3fn, 12: ml_dtypes.float8_e5m2}
"""By their `DLDataTypeCode`."""
_VERSIONED_HEADER_BYTES = 32
"""A `DLManagedTensorVersioned` holds its version, owner, deleter and flags before the tensor."""


class _Tensor(ctypes.Structure):
    """A `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


# Prototypes of our own: those of `ctypes.pythonapi` are shared with every other library.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    name = _name_of(capsule)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _Tensor.from_address(_pointer_of(capsule, name) + header)


def speaks(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and hasattr(type(value), "__dlpack_device__")


def device_type(array: Any) -> int:
    return int(array.__dlpack_device__()[0])


def address(array: Any) -> int:
    """Where the first element is. The array must own its memory for as long as that is used."""
    capsule = array.__dlpack__()
    tensor = _tensor_in(capsule)
    return tensor.data + tensor.byte_offset


class _AsBits:
    """Exports the floats that NumPy does not import as unsigned integers."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__
        self.relabelled: _Tensor | None = None
        self.code = 0

    def __dlpack__(self, **options: object) -> Any:
        self._capsule = self._array.__dlpack__(**options)  # It keeps `relabelled` alive.
        tensor = _tensor_in(self._capsule)
        if tensor.code in _EXTENSIONS:
            self.code, tensor.code, self.relabelled = tensor.code, _UNSIGNED, tensor
        return self._capsule


def to_numpy(array: Any) -> NDArray[Any]:
    """A view of an array in host memory."""
    source = _AsBits(array)
    try:
        view = np.from_dlpack(source)
    finally:
        if source.relabelled:  # The owner may hand the same description to others.
            source.relabelled.code = source.code
    return view.view(_EXTENSIONS[source.code]) if source.relabelled else view
