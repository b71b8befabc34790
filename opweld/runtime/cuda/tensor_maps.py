"""Descriptors for the tensor memory accelerator of compute capability 9.0 and later."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from ..plan import TensorMap

DESCRIPTOR_BYTES = 128

_REMEMBERED_ADDRESSES = 128
"""A training loop's allocator hands out the same few addresses at every step."""
_DATA_TYPES = {"float16": "FLOAT16", "bfloat16": "BFLOAT16", "float32": "FLOAT32"}


def encoder(description: TensorMap, dtype: np.dtype[Any]) -> Callable[[int], bytes]:
    """A function from the tensor's address to its descriptor. Call it on the tensor's device."""
    from cuda.bindings import driver

    swizzle = f"{description.swizzle}B" if description.swizzle else "NONE"
    element = getattr(
        driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[dtype.name]}"
    )
    geometry = (
        [driver.cuuint64_t(size) for size in description.sizes],
        [driver.cuuint64_t(stride * dtype.itemsize) for stride in description.strides],
        [driver.cuuint32_t(size) for size in description.box],
        [driver.cuuint32_t(1)] * len(description.sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # Zeros.
    )

    @lru_cache(maxsize=_REMEMBERED_ADDRESSES)
    def encode(address: int) -> bytes:
        _bind_context(driver)
        status, descriptor = driver.cuTensorMapEncodeTiled(
            element, len(description.sizes), address, *geometry
        )
        if status:
            raise RuntimeError(f"the driver refused {description}: {status!r}")
        return ctypes.string_at(descriptor.getPtr(), DESCRIPTOR_BYTES)

    return encode


def _bind_context(driver: Any) -> None:
    """A thread that has launched nothing yet, such as autograd's, has no context."""
    if not int(driver.cuCtxGetCurrent()[1] or 0):
        import cupy

        device = driver.cuDeviceGet(cupy.cuda.runtime.getDevice())[1]
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(device)[1])
