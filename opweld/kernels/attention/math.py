"""The launch plans of the `math` backend, which serves any dtype, head size and layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ...runtime.meta import acc
from ...runtime.plan import Launch, NeedsCopy, Plan, Unsupported
from ...runtime.rules import cdiv
from .problem import Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_SQUARE = 64
_THREADS = 256
_DELTAS_PER_BLOCK = 16


def forward(problem: Problem) -> Plan | NeedsCopy | Unsupported:
    if problem.is_empty:
        return Plan(_SOURCE, ())
    if copies := problem.required_copies():
        return copies
    arguments, launches = problem.begin(_SQUARE, _SQUARE)
    across = max(cdiv(problem.value_width, _slabs(problem) * _SQUARE), 1)
    blocks = arguments["heads"] * problem.tiles(problem.queries, _SQUARE) * across
    return _plan(problem, [*launches, _launch(problem, "forward", blocks)], arguments)


def backward(problem: Problem) -> Plan | NeedsCopy | Unsupported:
    if problem.is_empty:
        return Plan(_SOURCE, ())
    if copies := problem.required_copies():
        return copies
    arguments, launches = problem.begin(_SQUARE, _SQUARE)
    launches += [row_deltas(problem, arguments), *mask_gradient(problem, arguments)]
    launches += sink_gradient(problem, arguments)
    for name in filter(problem.wants, ("query_grad", "key_grad", "value_grad")):
        of, (*_, rows, width) = name.removesuffix("_grad"), problem.operands[name].shape
        readers, tiles = problem.readers(problem.own_steps(of)), problem.tiles(rows, _SQUARE)
        arguments[name] |= readers | {"tiles": tiles}
        matrices = problem.in_each_sequence(problem.heads.count // readers["members"])
        if blocks := matrices * tiles * cdiv(width, _slabs(problem) * _SQUARE):
            launches.append(_launch(problem, f"gather_{of}_gradient", blocks))
    if problem.scattered:
        blocks = problem.heads.count * cdiv(problem.queries, _SQUARE)
        launches += summing(problem, [_launch(problem, "scatter_gradients", blocks)])
    return _plan(problem, launches, arguments)


def row_deltas(problem: Problem, arguments: dict[str, Any]) -> Launch:
    """The launch that every gradient here must follow. It adds its own `arguments`."""
    return Launch("row_deltas", cdiv(_deltas(problem, arguments), _DELTAS_PER_BLOCK), _THREADS)


def _deltas(problem: Problem, arguments: dict[str, Any]) -> int:
    rows: int = arguments["heads"] * problem.queries
    if "deltas_offset" not in arguments:
        arguments["deltas_offset"] = problem.reserve(rows * acc(problem.dtype).itemsize)
    return rows


def mask_gradient(problem: Problem, arguments: dict[str, Any]) -> list[Launch]:
    """The launch, if that gradient is wanted. It adds its own `arguments`."""
    if not problem.wants("attn_mask_grad"):
        return []
    rows, columns = problem.operands["attn_mask_grad"].shape[-2:]
    readers = problem.readers(problem.own_steps("attn_mask"))
    arguments["attn_mask_grad"] |= {**readers, "rows": rows, "columns": columns}
    if problem.mask_cancels:  # A sum over no heads is exactly zero.
        arguments["attn_mask_grad"]["members"] = 0
    pieces = cdiv(rows, _SQUARE) * cdiv(columns, _SQUARE)
    blocks = problem.heads.count // readers["members"] * pieces
    return [_launch(problem, "mask_gradient", blocks)] if blocks else []


def sink_gradient(problem: Problem, arguments: dict[str, Any]) -> list[Launch]:
    """The same for the sinks. It must follow the launch that finds the deltas."""
    if not problem.wants("sinks_grad"):
        return []
    sinks = problem.heads.shape[-1]
    _deltas(problem, arguments)
    arguments["sinks_grad"]["members"] = arguments["heads"] // sinks
    return [Launch("sink_gradient", sinks, _THREADS, _THREADS // 4)]


def summing(problem: Problem, launches: list[Launch]) -> list[Launch]:
    """Those launches, between the ones that clear and round the sums that they add to."""
    blocks = 8 * problem.call.device.multiprocessors
    return [
        Launch("clear_sums", blocks, _THREADS),
        *launches,
        Launch("round_sums", blocks, _THREADS),
    ]


def _slabs(problem: Problem) -> int:
    return 1 if max(problem.width, problem.value_width) <= _SQUARE else 2


def _launch(problem: Problem, function: str, blocks: int) -> Launch:
    staged = 2 * _SQUARE * (_SQUARE + 4) * acc(problem.dtype).itemsize
    return Launch(function, blocks, _THREADS, staged, 1 if problem.dtype == "float64" else 2)


def _plan(problem: Problem, launches: list[Launch], arguments: dict[str, Any]) -> Plan:
    return problem.plan(
        _SOURCE,
        launches,
        {"kSlabs": _slabs(problem), "kQueries": _SQUARE, "kKeys": _SQUARE},
        arguments=arguments,
        notes=(f"squares of {_SQUARE} queries and keys, in {acc(problem.dtype)}",),
    )
