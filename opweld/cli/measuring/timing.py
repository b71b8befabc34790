"""Time an op on random CuPy arrays, and a copy kernel for its floor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...runtime.meta import Meta
from ...runtime.plan import VECTOR_BYTES, Device
from ...runtime.vjp import differentiate
from ...testing.case_specs import CaseSpec
from ...testing.faults import blamed_on
from ...testing.planning import inner_calls
from ...testing.tensors import is_float, tensor
from ...testing.timing import microseconds
from .traffic import bytes_moved

_COPY_BYTES = 2**30
_COPY_THREADS = 256
_PERIOD = 1_000_003
"""Random data repeats after this many elements, which is quicker than drawing it all."""


class Timing(NamedTuple):
    label: str
    microseconds: float
    bytes: int


def cache_bytes() -> int:
    return cupy.cuda.Device().attributes["L2CacheSize"]


def copy_bytes_per_microsecond() -> float:
    kernel = cupy.RawKernel(Path(__file__).with_name("copy.cu").read_text(), "copy")
    source = _random(Meta((_COPY_BYTES // 4,), np.float32), 0)
    target = cupy.empty_like(source)
    blocks = _COPY_BYTES // VECTOR_BYTES // _COPY_THREADS
    return (
        2
        * _COPY_BYTES
        / microseconds(lambda: kernel((blocks,), (_COPY_THREADS,), (source, target)))
    )


def measure(spec: CaseSpec, device: Device) -> Iterator[Timing]:
    function = spec.subject.function
    op = vars(function)["op"]
    with blamed_on("kernel", op):
        moved = bytes_moved(spec, device, differentiate=False)
        arguments = spec.arguments(data=False) | spec.tensors(_random)
        yield Timing("forward", microseconds(lambda: function(**arguments)), moved)
        flat, metas = spec.flat()
        inner = inner_calls(flat, metas, [*spec.attributes.values()]) if op.body else []
        if op.gradient or (op.body and all(call.op.gradient for call in inner)):
            result = function(**arguments)
            grads = [*map(_cotangent, result if isinstance(result, tuple) else [result])]
            del result
            both = microseconds(lambda: differentiate(function, (), arguments, False)[1](*grads))
            yield Timing("forward + backward", both, bytes_moved(spec, device, differentiate=True))


def _cotangent(output: Any) -> Any:
    if isinstance(output, list):
        return [*map(_cotangent, output)]
    return _random(Meta(output.shape, output.dtype), 100) if is_float(output) else None


def _random(meta: Meta, seed: int, **content: Any) -> Any:
    size = math.prod(meta.shape)
    array = cupy.ndarray(meta.shape, meta.dtype)
    block = cupy.asarray(tensor((min(size, _PERIOD),), meta.dtype, seed=seed, **content))
    for start in range(0, size, _PERIOD):
        length = min(_PERIOD, size - start) * array.itemsize
        (array.data + start * array.itemsize).copy_from_device(block.data, length)
    return array
