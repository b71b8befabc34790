"""Time an op on the GPU, by replaying CUDA graphs so that Python's own time does not count."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from ...runtime.meta import Meta
from ...runtime.plan import VECTOR_BYTES, Device
from ...runtime.vjp import vjp
from ...testing.case_specs import CaseSpec
from ...testing.faults import blamed_on
from ...testing.tensors import is_float, tensor
from .traffic import bytes_moved

_CALLS_PER_GRAPH = 10
_REPLAYS = 9
_REST_SECONDS = 0.1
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
    source = _random(Meta((_COPY_BYTES // 4,), np.float32), 0, 1)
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
        arguments = spec.arguments(data=False)
        for seed, (name, meta) in enumerate(spec.metas.items()):
            arguments[name] = _random(meta, seed, spec.index_bound())
        yield Timing("forward", microseconds(lambda: function(**arguments)), moved)
        if op.gradient or spec.subject.op.composite:
            result = function(**arguments)
            grads = [
                _random(Meta(each.shape, each.dtype), 100 + i, 1) if is_float(each) else None
                for i, each in enumerate(result if isinstance(result, tuple) else [result])
            ]
            del result
            both = microseconds(lambda: vjp(function, **arguments)[1](*grads))
            yield Timing("forward + backward", both, bytes_moved(spec, device, differentiate=True))


def _random(meta: Meta, seed: int, below: int) -> Any:
    size = math.prod(meta.shape)
    array = cupy.ndarray(meta.shape, meta.dtype)
    block = cupy.asarray(tensor((min(size, _PERIOD),), meta.dtype, seed=seed, below=below))
    for start in range(0, size, _PERIOD):
        length = min(_PERIOD, size - start) * array.itemsize
        (array.data + start * array.itemsize).copy_from_device(block.data, length)
    return array


def microseconds(call: Callable[[], object]) -> float:
    """The median time of one call."""
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(2):  # Compiles, and fills this stream's memory pool.
            call()
        stream.begin_capture()
        try:
            for _ in range(_CALLS_PER_GRAPH):
                call()
        finally:
            graph = stream.end_capture()
        time.sleep(_REST_SECONDS)  # Lets the clocks recover from the timing before.
        marks = []
        for _ in range(_REPLAYS + 1):
            graph.launch(stream)
            marks.append(stream.record(cupy.cuda.Event()))
        stream.synchronize()
    del graph
    cupy.get_default_memory_pool().free_all_blocks(stream)
    times = [cupy.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(marks)]
    return 1000 * statistics.median(times) / _CALLS_PER_GRAPH
