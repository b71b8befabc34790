"""How time is measured. Every implementation, and the floor, goes through the same functions."""

from __future__ import annotations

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


def copy_bytes_per_microsecond() -> float:
    """The bandwidth of a copy kernel on 1 GiB. `copy_` itself would become a slower memcpy node."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_microseconds(lambda: torch.neg(source, out=target))
