"""The launch plans of the `hopper` backend: wgmma and TMA kernels for compute capability 9.0."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime.arguments import Divisor
from ...runtime.plan import (
    Launch,
    NeedsCopy,
    Plan,
    TensorMap,
    Unsupported,
    contiguous_strides,
)
from ...runtime.rules import cdiv
from ..views import merge_axes
from . import flash, tensor_cores
from .problem import Problem
from .tensor_cores import CHUNK, PANEL_COLUMNS, tile_bytes

_FORWARD = Path(__file__).with_name("hopper_forward.cu")
_BACKWARD = Path(__file__).with_name("hopper_backward.cu")
_TWO_PASSES = Path(__file__).with_name("hopper_two_passes.cu")

_MAX_WIDTH_IN_ONE_PASS = 128
_NARROW_COLUMNS = 96
_MAX_STAGES = 4
_KEYS = 128
_GROUP_ROWS = 64
_GROUP_THREADS = 128
_BAND_ROWS = 16
_MATRIX_AXES = 3
_MAX_STRIDE = 2**39
_RING_BYTES = 512
_WHOLE_HEAD_TILES = 4
_WHOLE_HEAD_ELEMENTS = 512 * 64
"""With more in a head's queries, what the blocks read again no longer fits in the L2 cache."""


class _Tiling(NamedTuple):
    """The forward's."""

    queries: int
    keys: int
    stages: int
    job_stages: int
    out_columns: int
    """Those that a warp sends out at once."""

    def shared_bytes(self, problem: Problem) -> int:
        stage = tile_bytes(self.keys, problem.width) + tile_bytes(self.keys, problem.value_width)
        by_query = self.job_stages * tile_bytes(self.queries, problem.width)
        by_query += tile_bytes(self.queries, self.out_columns)
        return by_query + self.stages * stage + _RING_BYTES


def _forward_tiling(problem: Problem) -> _Tiling:
    columns = cdiv(problem.value_width, PANEL_COLUMNS) * PANEL_COLUMNS
    widest = max(problem.width, problem.value_width)
    if PANEL_COLUMNS < widest <= _NARROW_COLUMNS and _takes_three_groups(problem):
        # Rows that end inside a panel are slow to load, so more queries share each tile of keys.
        return _Tiling(192, 64, 4, 1, PANEL_COLUMNS)
    if widest > PANEL_COLUMNS:
        # With wider values, their sums leave the registers no room for the scores of 128 keys.
        shapes = [(_KEYS, 2, 2, columns), (_KEYS, 2, 1, PANEL_COLUMNS)] if columns <= 128 else []
        tilings = (_Tiling(128, *shape) for shape in (*shapes, (64, 2, 1, PANEL_COLUMNS)))
        return next(
            t for t in tilings if t.shared_bytes(problem) <= problem.call.device.shared_bytes
        )
    return _Tiling(192 if _takes_three_groups(problem) else 128, _KEYS, 4, 2, columns)


def _takes_three_groups(problem: Problem) -> bool:
    """A third warpgroup hides more exponentials, so its rounds take only a quarter longer.

    It leaves no registers to draw dropout ahead, or to read a mask that has rows. In a window or a
    short sequence, taller tiles hold more scores that are hidden.
    """
    rounds = [_rounds(problem, cdiv(problem.queries, size)) for size in (128, 192)]
    is_busy = problem.call.random or problem.mask_has_rows or problem.formulas
    is_short = problem.is_packed or problem.settings.band.left is not None
    return not (is_busy or is_short) and rounds[1] < rounds[0]


def forward(problem: Problem) -> Plan | NeedsCopy | Unsupported:
    if answer := _early_answer(problem):
        return answer
    if not problem.seen_keys:
        return _from_flash(flash.forward(problem), "a tensor map cannot be empty")
    queries, keys, stages, job_stages, out_columns = tiling = _forward_tiling(problem)
    arguments, launches = problem.begin(queries, keys)
    heads, tiles = arguments["heads"], problem.tiles(problem.queries, queries)
    arguments["schedule"] = problem.schedule(heads, tiles, problem.seen_keys)
    launches += tensor_cores.block_mask(problem, arguments, queries, keys)
    threads = (1 + queries // _GROUP_ROWS) * _GROUP_THREADS
    main = Launch("forward", heads * tiles, threads, tiling.shared_bytes(problem))
    opening, persistent = _persistent(problem, arguments, main)
    launches += opening + persistent
    boxes = {"query": queries, "key": keys, "value": keys, "out": _BAND_ROWS}
    constants = {
        "kQueries": queries,
        "kKeys": keys,
        "kJobStages": job_stages,
        "kStages": stages,
        "kOutColumns": out_columns,
        "kQueues": bool(opening),
    }
    return _plan(problem, _FORWARD, launches, arguments, boxes, constants)


def backward(problem: Problem) -> Plan | NeedsCopy | Unsupported:
    if answer := _early_answer(problem):
        return answer
    if _has_padding_by_head(problem):
        reason = "heads that share their keys have different padding"
        return _from_flash(flash.backward(problem), reason)
    widest = max(problem.width, problem.value_width)
    if widest > _MAX_WIDTH_IN_ONE_PASS or not tensor_cores.walks_keys(problem):
        return _in_two_passes(problem)
    narrow = widest <= PANEL_COLUMNS
    queries, depth, job_stages, stages = (128, 64, 2, 2) if narrow else (64, 128, 1, 2)
    sums = problem.wants("query_grad")
    whole = sums and _takes_whole_heads(problem, depth)
    if problem.deterministic and sums and not whole:  # Bulk reductions have no fixed order.
        return _in_two_passes(problem)
    shared_bytes = (
        job_stages * 2 * tile_bytes(_KEYS, depth)
        + stages * (2 * tile_bytes(queries, depth) + tensor_cores.facts_bytes(queries))
        + tile_bytes(_KEYS, queries)
        + queries * depth * 4
        + _RING_BYTES
    )
    arguments, launches = problem.begin(queries, _KEYS)
    owners = arguments["heads"] * sums
    if whole:
        owners = min(owners, problem.call.device.multiprocessors) * (problem.keys > _KEYS)
    launches += [
        *tensor_cores.block_mask(problem, arguments, queries, _KEYS),
        *tensor_cores.prepare(problem, arguments, queries, depth * owners),
    ]
    jobs, adding = tensor_cores.key_jobs(
        problem, arguments, problem.keys if whole else _KEYS, depth
    )
    main = Launch("key_gradients", jobs, 3 * _GROUP_THREADS, shared_bytes)
    opening, persistent = _persistent(problem, arguments, main)
    launches += opening + tensor_cores.scattering(problem, arguments, persistent) + adding
    if sums and not whole:
        tiles = arguments["heads"] * problem.tiles(problem.queries, queries)
        staged = tile_bytes(queries, depth)
        launches.append(Launch("round_query_sums", tiles, 2 * _GROUP_THREADS, staged))
    boxes = {"query": queries, "out_grad": queries, "key": _KEYS, "value": _KEYS}
    stored = ["key_grad", "value_grad"] + (["query_grad"] if whole else [])
    boxes |= {name: _BAND_ROWS for name in stored if problem.wants(name)}
    constants = {
        "kQueries": queries,
        "kKeys": _KEYS,
        "kDepth": depth,
        "kJobStages": job_stages,
        "kStages": stages,
        "kSumsQueries": sums,
        "kWholeHeads": whole,
        "kSplits": bool(adding),
        "kScattersMask": tensor_cores.scatters_mask(problem),
        "kQueues": bool(opening),
    }
    return _plan(problem, _BACKWARD, launches, arguments, boxes, constants)


def _in_two_passes(problem: Problem) -> Plan:
    queries, keys = 2 * _GROUP_ROWS, _GROUP_ROWS
    key_bytes, value_bytes = tile_bytes(keys, problem.width), tile_bytes(keys, problem.value_width)
    pair, facts = key_bytes + value_bytes, tensor_cores.facts_bytes(queries)
    room = problem.call.device.shared_bytes - _RING_BYTES
    job_stages = 2 if 2 * pair + 3 * (pair + facts) <= room else 1
    stages = min((room - job_stages * pair) // (pair + facts), _MAX_STAGES)
    # The second pass holds its keys for longer than its values.
    streamed = room - facts - 2 * pair
    value_stages = min(streamed // pair, _MAX_STAGES)
    key_stages = min((streamed - value_stages * value_bytes) // key_bytes, _MAX_STAGES)
    depth = cdiv(max(problem.width, problem.value_width), PANEL_COLUMNS) * PANEL_COLUMNS

    arguments, launches = problem.begin(queries, keys)
    launches += [
        *tensor_cores.block_mask(problem, arguments, queries, keys),
        *tensor_cores.prepare(problem, arguments, queries, 0),
    ]
    jobs, adding = {}, list[Launch]()
    if tensor_cores.walks_keys(problem):
        jobs["key_gradients"], adding = tensor_cores.key_jobs(problem, arguments, keys, depth)
    if problem.wants("query_grad"):
        heads, tiles = arguments["heads"], problem.tiles(problem.queries, queries)
        arguments["query_schedule"] = problem.schedule(heads, tiles, problem.seen_keys)
        jobs["query_gradient"] = heads * tiles
    passes = (Launch(*named, 3 * _GROUP_THREADS, room + _RING_BYTES) for named in jobs.items())
    opening, persistent = _persistent(problem, arguments, *passes)
    launches += opening + tensor_cores.scattering(problem, arguments, persistent) + adding
    constants = {
        "kQueries": queries,
        "kKeys": keys,
        "kDepth": depth,
        "kJobStages": job_stages,
        "kStages": stages,
        "kKeyStages": key_stages,
        "kValueStages": value_stages,
        "kSumsQueries": False,
        "kWholeHeads": False,
        "kSplits": bool(adding),
        "kScattersMask": tensor_cores.scatters_mask(problem),
        "kQueues": bool(opening),
    }
    boxes = dict.fromkeys(("query", "out_grad", "key", "value"), _GROUP_ROWS)
    return _plan(problem, _TWO_PASSES, launches, arguments, boxes, constants)


def _early_answer(problem: Problem) -> Plan | NeedsCopy | Unsupported | None:
    call = problem.call
    if (capability := call.device.capability) != 90:
        return Unsupported(f"it needs compute capability 9.0, not {capability / 10}")
    if unsupported := tensor_cores.unsupported(problem, "float16", "bfloat16"):
        return unsupported
    if problem.is_empty:
        return Plan(_FORWARD, ())
    # The keys' gradient has the most axes: its layout sets its heads apart from the rest.
    shape = problem.operands["key"].shape
    grad_strides = problem.heads.strides(shape[:-2], contiguous_strides(shape, (-2, -3, -1))[:-2])
    if len(merge_axes(problem.heads.sizes, grad_strides)) > _MATRIX_AXES:
        return Unsupported(
            "a tensor map has three leading axes, and the keys' broadcast needs more"
        )

    def is_mappable(name: str) -> bool:
        operand, axes = problem.operands[name], _matrix_axes(problem, name)
        return (
            len(axes) <= _MATRIX_AXES
            and (operand.strides[-2] > 0 or operand.shape[-2] <= 1)
            and all(0 <= stride < _MAX_STRIDE for _, stride in axes)
        )

    return tensor_cores.required_copies(problem, is_mappable)


def _rounds(problem: Problem, jobs_in_head: int) -> int:
    return cdiv(problem.heads.count * jobs_in_head, problem.call.device.multiprocessors)


def _takes_whole_heads(problem: Problem, depth: int) -> bool:
    """Whether that is faster. It saves about half a round for each head, but is less even."""
    tiles = cdiv(problem.keys, _KEYS)
    fits = tiles <= _WHOLE_HEAD_TILES and problem.queries * depth <= _WHOLE_HEAD_ELEMENTS
    return (
        not problem.is_packed
        and problem.readers(problem.own_steps("key"))["members"] == 1
        and (fits or tiles == 1)
        and _rounds(problem, 1) * tiles <= _rounds(problem, tiles) * (1 + 0.5 / tiles)
    )


def _has_padding_by_head(problem: Problem) -> bool:
    """Whether a mask with no rows differs among heads that share their keys."""
    if not problem.mask or problem.mask_has_rows:
        return False
    steps = zip(problem.head_strides["attn_mask"], problem.own_steps("key"), strict=True)
    return any(mask and not key for mask, key in steps)


def _from_flash(
    plan: Plan | NeedsCopy | Unsupported, reason: str
) -> Plan | NeedsCopy | Unsupported:
    if not isinstance(plan, Plan):
        return plan
    note = f"it runs the kernels of `flash`: {reason}"
    return replace(plan, notes=(note, *plan.notes), defers=reason)


def _persistent(
    problem: Problem, arguments: dict[str, Any], *each_job: Launch
) -> tuple[list[Launch], list[Launch]]:
    """Any launch that opens their queues, and those launches with a block to a multiprocessor."""
    most, launches = problem.call.device.multiprocessors, []
    for queue, launch in enumerate(each_job):
        arguments[launch.function] = {"count": launch.blocks, "queue": queue}
        launches.append(launch._replace(blocks=min(launch.blocks, most), takes_maps=True))
    if all(launch.blocks <= most for launch in each_job) or not (problem.is_uneven or problem.mask):
        return [], launches
    arguments["queues_offset"] = problem.reserve(8)
    return [Launch("open_queues", 1, 1)], launches


def _matrix_axes(problem: Problem, name: str) -> tuple[tuple[int, int], ...]:
    return merge_axes(problem.heads.sizes, problem.head_strides[name])


def _tensor_map(problem: Problem, arguments: dict[str, Any], name: str, box_rows: int) -> TensorMap:
    """It adds the `arguments` that find a head's matrix in the map."""
    operand = problem.operands[name]
    rows = problem.seen_keys if name in ("key", "value") else operand.shape[-2]
    axes = [*_matrix_axes(problem, name)[::-1], *[(1, 0)] * _MATRIX_AXES][:_MATRIX_AXES]
    arguments[name]["axes"] = {
        "inner": Divisor(axes[0][0]),
        "middle": Divisor(axes[1][0]),
        "moving": sum(1 << i for i, (_, stride) in enumerate(axes) if stride),
    }
    sizes = (operand.shape[-1], rows, *(size if stride else 1 for size, stride in axes))
    strides = (operand.strides[-2], *(stride for _, stride in axes))
    box = (PANEL_COLUMNS, box_rows, *[1] * _MATRIX_AXES)
    steps = tuple(stride or CHUNK for stride in strides)
    return TensorMap(problem.names[name], sizes, steps, box, swizzle=128)


def _plan(
    problem: Problem,
    source: Path,
    launches: list[Launch],
    arguments: dict[str, Any],
    boxes: dict[str, int],
    constants: dict[str, int],
) -> Plan:
    maps = {name: _tensor_map(problem, arguments, name, rows) for name, rows in boxes.items()}
    shared_bytes = max(launch.shared_bytes for launch in launches)
    few = problem.queries <= flash.FEW_QUERIES
    notes = [f"tiles of {constants['kQueries']} queries and {constants['kKeys']} keys"]
    if constants.get("kWholeHeads"):
        notes.append("each block takes whole heads, so the queries' gradient has a fixed order")
    if source == _TWO_PASSES:
        notes.append("the queries' gradient has a pass of its own, and so a fixed order")
    sizes = {"kWidth": problem.width, "kValueWidth": problem.value_width}
    return problem.plan(
        source,
        launches,
        constants | sizes | {"kSharedBytes": shared_bytes},
        arguments=arguments,
        tensor_maps=maps,
        specific=True,
        defers="its tiles are too tall for so few queries" if few else "",
        notes=tuple(notes),
        rounds_operands=True,
    )
