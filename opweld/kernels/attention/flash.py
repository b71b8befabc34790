"""The launch plans of the `flash` backend: mma.sync kernels for compute capability 8.0 and up."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from ...runtime.arguments import Divisor
from ...runtime.plan import VECTOR_BYTES, Device, Launch, NeedsCopy, Plan, Unsupported
from ...runtime.rules import cdiv
from ..tiles import WARP, blocks_in_shared, share_of_shared
from . import tensor_cores
from .problem import Problem

_FORWARD = Path(__file__).with_name("flash_forward.cu")
_BACKWARD = Path(__file__).with_name("flash_backward.cu")

FEW_QUERIES = 32
_DTYPES = "float16", "bfloat16", "float32"
_TERMS = 3
"""The bfloat16 numbers that a float32 is split into."""
_FEW_KEYS = 384
"""Up to here a block spends much of its life on its first loads, which more blocks hide."""
_MAX_SPLITS = 64
_MIN_TILES_IN_SPLIT = 2
_TOO_WIDE = Unsupported("its tiles of such wide float32 heads do not fit in shared memory")


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    resident: int = 2
    """How many forward blocks share a multiprocessor's registers."""

    def constants(self, problem: Problem) -> dict[str, int]:
        return {
            "kQueries": self.queries,
            "kKeys": self.keys,
            "kWarps": self.warps,
            "kStages": self.stages,
            "kWidth": problem.width,
            "kValueWidth": problem.value_width,
        }

    def __str__(self) -> str:
        return f"tiles of {self.queries} queries and {self.keys} keys, in {self.stages} stages"


def forward(problem: Problem) -> Plan | NeedsCopy | Unsupported:
    if unsupported := tensor_cores.unsupported(problem, *_DTYPES):
        return unsupported
    if problem.is_empty:
        return Plan(_FORWARD, ())
    if copies := tensor_cores.required_copies(problem):
        return copies
    call = problem.call
    packs_gqa = problem.queries <= FEW_QUERIES and not (call.random or problem.is_packed)
    tiling, shared_bytes = _forward_tiling(problem, packs_gqa)
    if shared_bytes > call.device.shared_bytes:
        return _TOO_WIDE
    arguments, launches = problem.begin(tiling.queries, tiling.keys)
    members = _packable_heads(problem, tiling.queries) if packs_gqa else 1
    query_tiles, heads = (
        problem.tiles(problem.queries, tiling.queries),
        arguments["heads"] // members,
    )

    key_tiles = 0 if problem.is_packed else cdiv(problem.seen_keys, tiling.keys)
    left = problem.settings.band.left
    if left is not None and problem.cache:
        key_tiles = min(key_tiles, cdiv(left + problem.queries, tiling.keys) + 1)
    elif left is not None:
        key_tiles = max(key_tiles - max(problem.lower, 0) // tiling.keys, 0)
    slots = call.device.multiprocessors * _resident(tiling, shared_bytes, call.device)
    wanted = min(slots // (heads * query_tiles), key_tiles // _MIN_TILES_IN_SPLIT, _MAX_SPLITS)
    tiles_in_split = max(cdiv(key_tiles, max(wanted, 1)), 1)
    splits = max(cdiv(key_tiles, tiles_in_split), 1)
    rows = problem.heads.count * problem.queries
    partial_bytes = rows * splits * (problem.value_width + 2) * 4 if splits > 1 else 0

    arguments |= {
        "schedule": problem.schedule(heads, query_tiles * splits, problem.seen_keys),
        "grouped": {"members": members, "rows": Divisor(problem.queries)},
        "split": {
            "count": Divisor(splits),
            "tiles": tiles_in_split,
            "offset": problem.reserve(partial_bytes),
        },
    }
    blocks = heads * query_tiles * splits
    decodes = packs_gqa and problem.cache is not None
    # Blocks that are placed while another kernel ends would crowd where room comes free first.
    if decodes and call.device.multiprocessors < blocks <= slots:
        too_much_for_more = share_of_shared(call.device, tiling.resident + 1) + VECTOR_BYTES
        shared_bytes = max(shared_bytes, too_much_for_more)
    launches += [
        *tensor_cores.block_mask(problem, arguments, tiling.queries, tiling.keys),
        Launch("forward", blocks, tiling.warps * WARP, shared_bytes, tiling.resident),
    ]
    notes = [str(tiling)]
    if members > 1:
        notes.append(f"{members} heads that share their keys are in each tile")
    if splits > 1:
        launches.append(Launch("combine", rows, problem.value_width))
        notes.append("the keys are split among several blocks, to fill the GPU")
    constants = tiling.constants(problem) | {
        "kPacksGqa": packs_gqa,
        "kSplits": splits > 1,
        "kReadsOnce": decodes,
    }
    return problem.plan(
        _FORWARD,
        launches,
        constants,
        arguments=arguments,
        notes=tuple(notes),
        rounds_operands=not _is_split(problem),
    )


def backward(problem: Problem) -> Plan | NeedsCopy | Unsupported:
    if unsupported := tensor_cores.unsupported(problem, *_DTYPES):
        return unsupported
    if problem.is_empty:
        return Plan(_BACKWARD, ())
    if copies := tensor_cores.required_copies(problem):
        return copies
    depth = cdiv(max(problem.width, problem.value_width), 32) * 32
    if _is_split(problem) and depth == 96:  # Tiles of 32 queries need four warps across.
        depth = 128
    if not (found := _backward_tiling(problem, depth)):
        return _TOO_WIDE
    tiling, shared_bytes = found
    threads = tiling.warps * WARP
    for_keys, for_queries = tensor_cores.walks_keys(problem), problem.wants("query_grad")
    sums = for_keys and for_queries and not problem.deterministic

    arguments, launches = problem.begin(tiling.queries, tiling.keys)
    heads, query_tiles = arguments["heads"], problem.tiles(problem.queries, tiling.queries)
    launches += [
        *tensor_cores.block_mask(problem, arguments, tiling.queries, tiling.keys),
        *tensor_cores.prepare(problem, arguments, tiling.queries, heads * depth * sums),
    ]
    arguments["query_schedule"] = problem.schedule(heads, query_tiles, problem.seen_keys)
    notes = [str(tiling)]
    adding: list[Launch] = []
    if for_keys:
        jobs, adding = tensor_cores.key_jobs(problem, arguments, tiling.keys, depth)
        main = Launch("key_gradients", jobs, threads, shared_bytes)
        launches += [*tensor_cores.scattering(problem, arguments, [main]), *adding]
    if sums:
        staged = _tile_bytes(problem, tiling.queries, depth)
        launches.append(Launch("round_query_sums", heads * query_tiles, threads, staged))
        notes.append("the queries' gradient is summed atomically, in no fixed order")
    elif for_queries:
        launches.append(Launch("query_gradient", heads * query_tiles, threads, shared_bytes))
    constants = tiling.constants(problem) | {
        "kDepth": depth,
        "kSumsQueries": sums,
        "kWholeHeads": False,
        "kSplits": bool(adding),
        "kScattersMask": tensor_cores.scatters_mask(problem),
    }
    return problem.plan(
        _BACKWARD,
        launches,
        constants,
        arguments=arguments,
        notes=tuple(notes),
        rounds_operands=not _is_split(problem),
    )


def _is_split(problem: Problem) -> bool:
    return problem.dtype.name == "float32"


def _tile_bytes(problem: Problem, rows: int, columns: int) -> int:
    return tensor_cores.tile_bytes(rows, columns) * (_TERMS if _is_split(problem) else 1)


def _resident(tiling: Tiling, shared_bytes: int, device: Device) -> int:
    """How many blocks share a multiprocessor."""
    return min(blocks_in_shared(device, shared_bytes), tiling.resident)


def _forward_tiling(problem: Problem, packs_gqa: bool) -> tuple[Tiling, int]:
    """As many results as the registers hold, except over few keys, where more blocks are better.

    It takes several stages, unless that costs a resident block.
    """
    widest = max(problem.width, problem.value_width)
    if _is_split(problem):  # Its loads are not asynchronous, so only a second block hides them.
        tiling = Tiling(64, 32, 4, 1) if widest > 64 else Tiling(64 if packs_gqa else 128, 64, 4, 1)
    elif packs_gqa and problem.cache and widest <= 64:
        tiling = Tiling(64, 32, 4, 4)
    elif packs_gqa or problem.value_width > 128:
        tiling = Tiling(64, 64, 4, 2)
    elif widest > 64:
        tiling = Tiling(128, 64, 4, 2)
    elif problem.seen_keys <= _FEW_KEYS:
        tiling = Tiling(64, 64, 4, 2, resident=4)
    else:
        tiling = Tiling(128, 128, 4, 2)

    def shared_bytes(tiling: Tiling) -> int:
        stage = _tile_bytes(problem, tiling.keys, problem.width) + _tile_bytes(
            problem, tiling.keys, problem.value_width
        )
        inputs = _tile_bytes(problem, tiling.queries, problem.width) + tiling.stages * stage
        return max(inputs, _tile_bytes(problem, tiling.queries, problem.value_width))

    candidates = [tiling, tiling._replace(stages=1), Tiling(64, 64, 4, 1)]
    device = problem.call.device
    best = max(candidates, key=lambda tiling: _resident(tiling, shared_bytes(tiling), device))
    return best, shared_bytes(best)


def _backward_tiling(problem: Problem, depth: int) -> tuple[Tiling, int] | None:
    """The largest tiles whose sums fit in registers, and whose operands in shared memory."""
    if _is_split(problem):
        shapes = [(64, 64, 8), (32, 64, 8)] if depth == 128 else [(64, 64, 8)]
    else:
        shapes = [(rows, 128, 8) for rows, deepest in ((128, 64), (64, 128)) if depth <= deepest]
        shapes.append((64, 64, 8))
    for queries, keys, warps in [*shapes, (32, 32, 4)]:
        for stages in (2, 1):
            stage = 2 * _tile_bytes(problem, queries, depth) + tensor_cores.facts_bytes(queries)
            size = (
                2 * (_tile_bytes(problem, keys, depth) + _tile_bytes(problem, queries, keys))
                + stages * stage
            )
            if size <= problem.call.device.shared_bytes:
                return Tiling(queries, keys, warps, stages), size
    return None


def _packable_heads(problem: Problem, rows: int) -> int:
    """How many neighbouring heads share their keys, values and scoring, and fit in one tile."""
    shared = [name for name in ("key", "value", "attn_mask") if name in problem.inputs]
    has_own = problem.formulas or not problem.heads.sizes
    if has_own or any(problem.head_strides[name][-1] for name in shared):
        return 1
    group = problem.heads.sizes[-1]
    if problem.cache:  # Two sequences never share a tile, though their pages have one address.
        group = math.gcd(group, problem.heads.shape[-1] // problem.operands["key"].shape[1])
    return max(count for count in range(1, rows // problem.queries + 1) if group % count == 0)
