"""The launch plans of the `math` backend, which serves any dtype, head size and layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ....runtime.meta import acc
from ....runtime.plan import Call, Launch, NeedsCopy, Plan, Unsupported
from ....runtime.rules import cdiv
from .problem import Problem

_SOURCE = Path(__file__).with_suffix(".cu")
_SQUARE = 64
_THREADS = 256
_DELTAS_PER_BLOCK = 16


def forward(call: Call) -> Plan | NeedsCopy | Unsupported:
    problem = Problem(call)
    if problem.is_empty:
        return Plan(_SOURCE, ())
    if copies := problem.required_copies():
        return copies
    across = max(cdiv(problem.value_width, _slabs(problem) * _SQUARE), 1)
    blocks = problem.heads.count * cdiv(problem.queries, _SQUARE) * across
    return _plan(problem, [_launch(problem, "forward", blocks)], problem.arguments())


def backward(call: Call) -> Plan | NeedsCopy | Unsupported:
    problem = Problem(call)
    if problem.is_empty:
        return Plan(_SOURCE, ())
    if copies := problem.required_copies():
        return copies
    arguments = problem.arguments()
    launches = [row_deltas(problem, arguments), *mask_gradient(problem, arguments)]
    for name in ("query", "key", "value"):
        if grad := call.outputs.get(f"{name}_grad"):
            arguments[f"{name}_grad"] |= (readers := problem.readers(problem.own_steps(name)))
            rows, width = grad.shape[-2:]
            pieces = cdiv(rows, _SQUARE) * cdiv(width, _slabs(problem) * _SQUARE)
            if blocks := problem.heads.count // readers["members"] * pieces:
                launches.append(_launch(problem, f"gather_{name}_gradient", blocks))
    return _plan(problem, launches, arguments)


def row_deltas(problem: Problem, arguments: dict[str, Any]) -> Launch:
    """The launch that every gradient here must follow. It adds its own `arguments`."""
    rows = problem.heads.count * problem.queries
    arguments["deltas_offset"] = problem.reserve(rows * acc(problem.dtype).itemsize)
    return Launch("row_deltas", cdiv(rows, _DELTAS_PER_BLOCK), _THREADS)


def mask_gradient(problem: Problem, arguments: dict[str, Any]) -> list[Launch]:
    """The launch, if that gradient is wanted. It adds its own `arguments`."""
    if "attn_mask_grad" not in problem.call.outputs:
        return []
    rows, columns = problem.operands["attn_mask_grad"].shape[-2:]
    readers = problem.readers(problem.own_steps("attn_mask"))
    arguments["attn_mask_grad"] |= {**readers, "rows": rows, "columns": columns}
    pieces = cdiv(rows, _SQUARE) * cdiv(columns, _SQUARE)
    return [_launch(problem, "mask_gradient", problem.heads.count // readers["members"] * pieces)]


def _slabs(problem: Problem) -> int:
    return 1 if max(problem.width, problem.value_width) <= _SQUARE else 2


def _launch(problem: Problem, function: str, blocks: int) -> Launch:
    staged = 2 * _SQUARE * (_SQUARE + 4) * acc(problem.dtype).itemsize
    return Launch(function, blocks, _THREADS, staged, 1 if problem.dtype == "float64" else 2)


def _plan(problem: Problem, launches: list[Launch], arguments: dict[str, Any]) -> Plan:
    return Plan(
        _SOURCE,
        tuple(launches),
        declarations=problem.declarations(kSlabs=_slabs(problem)),
        scratch_bytes=problem.scratch_bytes,
        arguments=arguments,
        notes=(f"squares of {_SQUARE} queries and keys, in {acc(problem.dtype)}",),
    )
