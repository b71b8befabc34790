"""The plan and the references of `decoder_linear` and `decoder_partials`."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.arguments import Divisor
from ...runtime.plan import VECTOR_BYTES, Call, Launch, NeedsCopy, Operand, Plan, Unsupported
from ...runtime.rules import cdiv
from ..activations import ACTIVATIONS
from ..arrays import Floats
from ..attention.tensor_cores import PANEL_COLUMNS, tile_bytes
from ..tiles import WARP, share_of_shared

MAX_TOKENS = 32
"""A block takes this many. Each further tile of tokens reads the weights again."""
SPLITS = 4
VECTOR = VECTOR_BYTES // 2

_SOURCE = Path(__file__).with_suffix(".cu")
_MAX_SIZE = 2**30
_MAX_STAGES = 8
_ADDING_THREADS = 256
_PREFETCHED_BYTES = 4 << 20
"""About what the memory delivers during a small kernel and the start of the next."""


class _Tiling(NamedTuple):
    tokens: int
    columns: int
    depth: int
    splits: int
    layers: int
    stages: int
    blocks: int
    shared_bytes: int


def plan(call: Call) -> Plan | NeedsCopy | Unsupported:
    x, weight, bias = call.inputs["x"], call.inputs["weight"], call.inputs.get("bias")
    halves = 2 if call.attributes.get("gated") else 1
    (tokens, depth), width = x.shape, call.symbols["N"] // halves
    if not tokens * width:
        return Plan(_SOURCE, ())
    if max(tokens, depth, width) > _MAX_SIZE:
        return Unsupported("it takes sizes of up to 2^30")
    down, across = weight.strides[::-1] if call.attributes["transposed"] else weight.strides
    transposed = _is_in_vectors(weight, down, across)
    is_readable = {
        "x": _is_in_vectors(x, x.strides[1], x.strides[0] * (tokens > 1)),
        "weight": transposed or _is_in_vectors(weight, across, down),
    }
    if copies := {name: call.inputs[name].shape for name, ok in is_readable.items() if not ok}:
        return NeedsCopy(copies)

    tiling = _tiling(call, tokens, width, halves, transposed)
    warps_across = tiling.columns // 16
    threads = warps_across * tiling.layers * WARP
    launches = [Launch(call.op, tiling.blocks, threads, tiling.shared_bytes, waits_itself=True)]
    sums = tiling.splits * halves * width
    adds = tiling.splits > 1 and "out" in call.outputs
    if adds:
        blocks = cdiv(tokens * width, 4 * _ADDING_THREADS)
        launches.append(Launch("add_splits", blocks, _ADDING_THREADS))
    constants = {
        "kHalves": halves,
        "kTransposed": transposed,
        "kTokens": tiling.tokens,
        "kColumns": tiling.columns,
        "kDepth": tiling.depth,
        "kStages": tiling.stages,
        "kSplits": tiling.splits,
        "kAcross": warps_across,
        "kLayers": tiling.layers,
    }
    return Plan(
        _SOURCE,
        tuple(launches),
        declarations=tuple(f"static constexpr int {k} = {int(v)};" for k, v in constants.items()),
        scratch_bytes=4 * tokens * sums if adds else 0,
        arguments={
            "tokens": tokens,
            "depth": depth,
            "split_depth": _split_depth(depth, tiling.splits),
            "prefetched_depth": _PREFETCHED_BYTES // (2 * sums) // PANEL_COLUMNS * PANEL_COLUMNS,
            "width": Divisor(width),
            "token_tiles": Divisor(cdiv(tokens, tiling.tokens)),
            "x_stride": x.strides[0],
            "weight_stride": across if transposed else down,
            "bias_stride": bias.strides[0] if bias else 0,
        },
    )


def _tiling(call: Call, tokens: int, width: int, halves: int, transposed: bool) -> _Tiling:
    """Two or three blocks on each multiprocessor, whose stages fill its shared memory.

    That keeps the most bytes in flight, and leaves the blocks no way to be placed unevenly.
    """
    device, rows = call.device, 16 if tokens <= 16 else MAX_TOKENS
    multiprocessors = device.multiprocessors

    def tiles(columns: int) -> int:
        return cdiv(tokens, rows) * cdiv(width, columns)

    # Where columns lie side by side, fewer than 64 would be only a part of a cache line.
    narrowest = 32 if transposed else 64
    is_split = "partials" in call.outputs or 2 * tiles(narrowest) <= multiprocessors
    splits = SPLITS if is_split else 1
    columns = narrowest if halves == 2 or 2 * splits * tiles(64) < 3 * multiprocessors else 64
    blocks = splits * tiles(columns)
    room = share_of_shared(device, 3 if 2 * multiprocessors < blocks <= 3 * multiprocessors else 2)

    def stage_bytes(depth: int) -> int:
        weights = tile_bytes(columns, depth) if transposed else tile_bytes(depth, columns)
        return tile_bytes(rows, depth) + halves * weights

    depth = 128 if 3 * stage_bytes(128) <= room else 64
    stages = min(max(room // stage_bytes(depth), 2), _MAX_STAGES)
    shared_bytes = stages * stage_bytes(depth)
    return _Tiling(rows, columns, depth, splits, 64 // columns, stages, blocks, shared_bytes)


def _is_in_vectors(operand: Operand, along: int, between: int) -> bool:
    return 0 in operand.shape or (along == 1 and between % VECTOR == 0 and not operand.misalignment)


def _split_depth(depth: int, splits: int) -> int:
    return cdiv(depth, splits * VECTOR) * VECTOR


def reference(
    x: Floats, weight: Floats, bias: Floats | None, activation: str, gated: bool, transposed: bool
) -> Floats:
    z = x @ (weight.T if transposed else weight) + (0 if bias is None else bias)
    width, activate = z.shape[1] // 2, ACTIVATIONS[activation].value
    return activate(z[:, :width]) * z[:, width:] if gated else activate(z)


def partials_reference(x: Floats, weight: Floats, transposed: bool) -> Floats:
    ends = _split_depth(x.shape[1], SPLITS) * np.arange(1, SPLITS)
    parts = np.split(x, ends, 1), np.split(weight.T if transposed else weight, ends)
    return np.stack([*map(np.matmul, *parts)], 1)
