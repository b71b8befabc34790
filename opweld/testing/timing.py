"""Time work on the GPU by replaying a CUDA graph, so that Python's own time does not count."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy

CALLS_PER_GRAPH = 10
"""A replay has a fixed cost of some microseconds, which a model's graph pays only once."""
REPLAYS = 9
REST_SECONDS = 0.1
"""Before each timing, so that none starts on clocks that the one before it pulled down."""

Work = Callable[[], object]


def graph_microseconds(call: Work, stream: Any, capture: Callable[[Work], Work]) -> float:
    """The median time of one call. `capture` records work on the stream, and gives its replay."""

    def repeat(times: int = CALLS_PER_GRAPH) -> None:
        for _ in range(times):
            call()

    repeat(2)  # This compiles the kernels.
    replay = capture(repeat)
    time.sleep(REST_SECONDS)
    events = []
    for _ in range(REPLAYS + 1):  # The first replay warms up, and keeps the queue from running dry.
        replay()
        events.append(stream.record(cupy.cuda.Event()))
    stream.synchronize()
    times = [cupy.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(events)]
    return 1000 * statistics.median(times) / CALLS_PER_GRAPH


def microseconds(call: Work) -> float:
    """The median time of one call on CuPy arrays."""

    def capture(work: Work) -> Work:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
        return lambda: graph.launch(stream)

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        found = graph_microseconds(call, stream, capture)
    cupy.get_default_memory_pool().free_all_blocks(stream)
    return found
