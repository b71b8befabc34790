"""The plan and the reference of `decoder_linear`."""

from __future__ import annotations

from pathlib import Path

from ...runtime.arguments import Divisor
from ...runtime.plan import VECTOR_BYTES, Call, Launch, Operand, Plan, Unsupported
from ...runtime.rules import cdiv
from ..activations import ACTIVATIONS
from ..arrays import Floats
from ..tiles import WARP

MAX_TOKENS = 8
"""A block takes this many. With more, reading them would cost as much as reading the weights."""

_SOURCE = Path(__file__).with_suffix(".cu")
_COLUMNS = 16
_VECTOR = VECTOR_BYTES // 2
_MAX_DEPTH = 2**30
_PREFETCHED_BYTES = 4 << 20
"""About what the memory delivers during a small kernel and the start of the next."""


def plan(call: Call) -> Plan | Unsupported:
    x, weight, bias = call.inputs["x"], call.inputs["weight"], call.inputs.get("bias")
    (tokens, depth), width = x.shape, call.outputs["out"].shape[1]
    if not tokens * width:
        return Plan(_SOURCE, ())
    if depth > _MAX_DEPTH:
        return Unsupported("it takes a depth of up to 2^30")
    halves = 2 if call.attributes["gated"] else 1
    down, across = weight.strides[::-1] if call.attributes["transposed"] else weight.strides
    in_vectors = _runs_in(_VECTOR, weight, down, across, depth)
    in_pairs = not in_vectors and depth % _VECTOR == 0 and _runs_in(2, weight, across, down, width)

    ahead = min(_PREFETCHED_BYTES // (2 * halves * width) // _VECTOR * _VECTOR, depth)
    if in_vectors and ahead:
        prefetched = {"runs": halves * width, "stride": across, "bytes": 2 * ahead}
    elif _runs_in(_VECTOR, weight, across, down, width):
        prefetched = {"runs": ahead, "stride": down, "bytes": 2 * halves * width}
    else:
        prefetched = {"runs": 0, "stride": 0, "bytes": 0}

    groups = cdiv(tokens, MAX_TOKENS)
    blocks = cdiv(width, _COLUMNS) * groups
    warps, steps, resident = _tiling(blocks, halves, call.device.multiprocessors)
    constants = {
        "kGated": halves == 2,
        "kInVectors": in_vectors,
        "kInPairs": in_pairs,
        "kTokensInVectors": _runs_in(_VECTOR, x, x.strides[1], x.strides[0] * (tokens > 1), depth),
        "kWarps": warps,
        "kSteps": steps,
    }
    shared_bytes = warps * halves * MAX_TOKENS * _COLUMNS * 4
    launch = Launch(call.op, blocks, warps * WARP, shared_bytes, resident)
    return Plan(
        _SOURCE,
        (launch._replace(prologue="prefetch_weights"),),
        declarations=tuple(f"static constexpr int {k} = {int(v)};" for k, v in constants.items()),
        arguments={
            "tokens": tokens,
            "depth": depth,
            "width": width,
            "token_groups": Divisor(groups),
            "x": {"down": x.strides[0], "across": x.strides[1]},
            "weight": {"down": down, "across": across},
            "bias_stride": bias.strides[0] if bias else 0,
            "ahead": prefetched,
        },
        notes=() if in_vectors or in_pairs else ("`weight` is read an element at a time",),
    )


def _tiling(blocks: int, halves: int, multiprocessors: int) -> tuple[int, int, int]:
    """The warps in a block, the steps that each loads at once, and the blocks that must fit."""
    return (16, 4 // halves, 1) if blocks <= multiprocessors else (8, 2 // halves, 4)


def _runs_in(elements: int, operand: Operand, along: int, between: int, length: int) -> bool:
    """Whether runs of `length` elements can be read this many at a time."""
    aligned = operand.misalignment % (2 * elements) == 0 and between % elements == 0
    return along == 1 and aligned and length % elements == 0


def reference(
    x: Floats, weight: Floats, bias: Floats | None, activation: str, gated: bool, transposed: bool
) -> Floats:
    z = x @ (weight.T if transposed else weight) + (0 if bias is None else bias)
    width, activate = z.shape[1] // 2, ACTIVATIONS[activation].value
    return activate(z[:, :width]) * z[:, width:] if gated else activate(z)
