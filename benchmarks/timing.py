"""How time is measured. Every implementation, and the floor, goes through the same functions."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable

import torch

CALLS_PER_GRAPH = 10
"""A replay has a fixed cost of some microseconds, which a model's graph pays only once."""
REPLAYS = 9
REST_SECONDS = 0.1
"""Before each timing, so that none starts on clocks that the one before it pulled down."""
HOST_CALLS = 1000
HOST_ROUNDS = 15


def gpu_microseconds(call: Callable[[], object]) -> float:
    """The median time of one call, over replays of a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    for _ in range(2):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_PER_GRAPH):
            call()
    time.sleep(REST_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:  # The first replay warms up, and keeps the queue from running dry.
        graph.replay()
        mark.record()
    stream.synchronize()
    times = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return 1000 * statistics.median(times) / CALLS_PER_GRAPH


def copy_bytes_per_microsecond() -> float:
    """The bandwidth of a copy kernel on 1 GiB. `copy_` itself would become a slower memcpy node."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_microseconds(lambda: torch.neg(source, out=target))


def host_microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median time to issue each call. They take turns, so that drift falls on all alike."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(HOST_ROUNDS):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            rounds[name].append(1e6 * (time.perf_counter() - start) / HOST_CALLS)
    return {name: statistics.median(times) for name, times in rounds.items()}
