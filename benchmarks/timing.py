"""How time is measured. Every implementation, and the floor, goes through the same functions."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch


def gpu_microseconds(call: Callable[[], object]) -> float:
    """The median time of one call on torch tensors, over replays of a CUDA graph."""
    import cupy

    from opweld.testing.timing import Work, graph_microseconds

    def capture(work: Work) -> Work:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            work()
        return graph.replay

    stream = torch.cuda.current_stream()
    return graph_microseconds(call, cupy.cuda.Stream.from_external(stream), capture)


def eager_microseconds(call: Callable[[], object], repeats: int = 9) -> float:
    """The median time on the GPU of a long call that a graph cannot hold."""
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times[1:])


def wall_microseconds(call: Callable[[], object], calls: int = 10, repeats: int = 9) -> float:
    """The median time of a call by the host's clock, with the wait for the GPU after `calls`."""
    times = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def copy_bytes_per_microsecond() -> float:
    """The bandwidth of a copy kernel on 1 GiB. `copy_` itself would become a slower memcpy node."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_microseconds(lambda: torch.neg(source, out=target))
