"""What the plans of the tensor-core backends share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...runtime.arguments import Axes, Divisor
from ...runtime.plan import VECTOR_BYTES, Launch, NeedsCopy, Unsupported, contiguous_strides
from ...runtime.rules import cdiv
from ..views import merge_axes
from . import math as math_backend
from .problem import Problem

PANEL_COLUMNS = 64
CHUNK = 8
"""Elements in a 16-byte access."""

_TILED = ("query", "key", "value", "out", "out_grad")
_MAX_WIDTH = 256
_HELPER_THREADS = 256
_JOBS_PER_MULTIPROCESSOR = 4
"""Enough for causal jobs, whose lengths differ, to even out."""
_MIN_QUERIES_IN_PART = 512
"""With fewer, a part's float32 sums cost more than the multiprocessors that it puts to work."""
_MAX_ROW_STRIDE = 2**30


def unsupported(problem: Problem, *dtypes: str) -> Unsupported | None:
    """Why no layout of these inputs would do."""
    if problem.dtype.name not in dtypes:
        return Unsupported(
            f"it takes {', '.join(dtypes[:-1])} and {dtypes[-1]}, not {problem.dtype}"
        )
    for width in (problem.width, problem.value_width):
        if width % CHUNK or not 0 < width <= _MAX_WIDTH:
            return Unsupported(
                f"it takes head sizes that are multiples of {CHUNK} up to {_MAX_WIDTH}, not {width}"
            )
    if problem.is_empty:
        return None
    if problem.is_backward and not problem.keys:
        return Unsupported("there are no keys")
    if problem.readers(problem.own_steps("query"))["members"] > 1:
        return Unsupported("`query` is broadcast")
    if problem.readers(problem.own_steps("key")) != problem.readers(problem.own_steps("value")):
        return Unsupported("`key` and `value` are broadcast along different axes")
    return None


def required_copies(
    problem: Problem, suits: Callable[[str], bool] = lambda name: True
) -> NeedsCopy | Unsupported | None:
    """An input is copied first unless its rows can be read 16 bytes at a time, and it `suits`."""

    def is_aligned(name: str) -> bool:
        operand = problem.operands[name]
        *outer, column = operand.strides
        if problem.cache and name in problem.cache.names:
            outer.insert(0, problem.cache.outer_stride(name))
        return 0 in operand.shape or (
            column == 1
            and operand.misalignment % VECTOR_BYTES == 0
            and all(stride % CHUNK == 0 for stride in outer)
            and suits(name)
            and abs(outer[-1]) < _MAX_ROW_STRIDE
        )

    if problem.heads.shape and problem.heads.shape[-1] * _MAX_WIDTH >= _MAX_ROW_STRIDE:
        return Unsupported("it takes fewer than 2^22 heads along the last leading axis")
    return problem.required_copies(
        name for name in _TILED if name in problem.inputs and not is_aligned(name)
    )


def tile_bytes(rows: int, columns: int) -> int:
    """The size of an `opweld::SharedTile`."""
    return rows * cdiv(columns, PANEL_COLUMNS) * PANEL_COLUMNS * 2


def block_mask(
    problem: Problem, arguments: dict[str, Any], queries: int, keys: int
) -> list[Launch]:
    """The launch that makes the block mask, for tiles of this size. It adds its own `arguments`."""
    if (strides := problem.mask_steps) is None:
        return []
    across = cdiv(problem.seen_keys, keys)
    down = cdiv(problem.queries, queries) if problem.mask_has_rows else 1
    distinct = [
        size if step else 1 for size, step in zip(problem.heads.sizes, strides, strict=True)
    ]
    shape = (*distinct, down * across)
    tiles, (*steps, _) = math.prod(shape), contiguous_strides(shape)
    steps = [step * bool(stride) for step, stride in zip(steps, strides, strict=True)]
    arguments["block_mask"] = {
        "offset": problem.reserve(tiles),
        "tiles": tiles,
        "across": Divisor(across),
        "down": Divisor(down),
        "first": problem.readers(strides)["first"],
        "head": Axes(merge_axes(problem.heads.sizes, steps)),
    }
    launch = Launch("make_block_mask", tiles, _HELPER_THREADS)
    if problem.formulas and not problem.formulas.surveys:
        launch = Launch("bound_block_mask", cdiv(tiles, _HELPER_THREADS), _HELPER_THREADS)
    return [launch] if tiles else []


def prepare(
    problem: Problem, arguments: dict[str, Any], queries: int, summed_columns: int
) -> list[Launch]:
    """The launches that open a backward with tiles of `queries`. They add their own `arguments`.

    `summed_columns` counts those of the float32 sums of the queries' gradient, in all heads.
    """
    down = problem.tiles(problem.queries, queries)
    tiles = arguments["heads"] * down
    arguments["facts_offset"] = problem.reserve(tiles * facts_bytes(queries))
    arguments["sums_offset"] = problem.reserve(down * queries * summed_columns * 4)
    launches = [] if scatters_mask(problem) else math_backend.mask_gradient(problem, arguments)
    if launches:
        launches.insert(0, math_backend.row_deltas(problem, arguments))
    sinks = math_backend.sink_gradient(problem, arguments)
    return [*launches, Launch("prepare", tiles, _HELPER_THREADS), *sinks]


def scatters_mask(problem: Problem) -> bool:
    """Whether the kernel for the keys sums the mask's gradient too, in no fixed order."""
    return problem.wants("attn_mask_grad") and not (problem.deterministic or problem.mask_cancels)


def walks_keys(problem: Problem) -> bool:
    """Whether that kernel is needed."""
    wanted = problem.wants("key_grad") or problem.wants("value_grad")
    return wanted or scatters_mask(problem) or bool(problem.scattered)


def scattering(problem: Problem, arguments: dict[str, Any], launches: list[Launch]) -> list[Launch]:
    """The launches for the keys, with those that their atomic sums need. It adds `arguments`."""
    if scatters_mask(problem):
        count = math.prod(problem.operands["attn_mask_grad"].shape)
        arguments["attn_mask_grad"] |= problem.sums(count)
    elif not problem.scattered:
        return launches
    return math_backend.summing(problem, launches)


def key_jobs(
    problem: Problem, arguments: dict[str, Any], keys: int, depth: int
) -> tuple[int, list[Launch]]:
    """How many jobs make the gradients of keys and values, in tiles of `keys` by `depth`.

    Also gives the launch that must follow if they leave partial sums. It adds its own `arguments`.
    """
    readers = problem.readers(problem.own_steps("key"))
    members, tiles = readers["members"], problem.tiles(problem.keys, keys)
    matrices = problem.in_each_sequence(problem.heads.count // members)
    enough = cdiv(_JOBS_PER_MULTIPROCESSOR * problem.call.device.multiprocessors, matrices * tiles)
    most = (
        1 if problem.is_packed else min(enough, members * problem.queries // _MIN_QUERIES_IN_PART)
    )
    count = max(divisor for divisor in range(1, max(most, 1) + 1) if members % divisor == 0)
    rows = matrices * problem.keys
    arguments["key_readers"] = readers
    arguments["parts"] = {
        "count": Divisor(count),
        "members": members // count,
        "matrices": matrices,
        "offset": problem.reserve(count * rows * 2 * depth * 4 if count > 1 else 0),
    }
    # The float32 sums of the queries' gradient are as large as the queries and out_grad together.
    reread = 2 * members // count * problem.queries
    arguments["schedule"] = problem.schedule(matrices * count, tiles, reread)
    add = Launch("add_partials", cdiv(rows * depth // CHUNK, _HELPER_THREADS), _HELPER_THREADS)
    return matrices * count * tiles, [add] if count > 1 else []


def facts_bytes(queries: int) -> int:
    """The size of a `RowFacts`."""
    return 3 * 4 * queries + VECTOR_BYTES
