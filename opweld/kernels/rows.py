"""The launch plan of any kernel that is written on `opweld/row.cuh`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.arguments import Arguments
from ..runtime.dtype_names import CUDA_TYPES, FLOAT_NAMES
from ..runtime.meta import acc
from ..runtime.plan import VECTOR_BYTES, Call, Launch, NeedsCopy, Plan, View
from ..runtime.rules import cdiv
from . import roles, tiles, views
from .broadcasts import BroadcastSums
from .parts import Parts as Parts
from .parts import Read as Read
from .parts import Write as Write
from .parts import dividing
from .tiles import WARP, Tile, Work

_FINISH_THREADS = 16 * WARP  # As in `ColumnSums::finish`.


def plan(
    call: Call,
    source: Path,
    *,
    like: str,
    axis: int = -1,
    weights: Collection[str] | None = None,
    per_row: Collection[str] | None = None,
    broadcast: Collection[str] | None = None,
    sums: Collection[str] | None = None,
    held: int = 1,
    function: str | None = None,
    dtype: np.dtype[Any] | None = None,
    one_pass: bool = False,
    heavy: bool = False,
    parts: Parts | None = None,
    broadcast_sums: Sequence[Write] = (),
    any_width: bool = False,
) -> Plan | NeedsCopy:
    """Plan the function in `source` that is named after the op.

    Each of the four lists that is left out follows from the declared shapes.

    Args:
        like: The tensor that gives the shape and the dtype. Its axes from `axis` on are a row.
        weights: Flat inputs, as long as a row.
        per_row: Inputs with one value for each row.
        broadcast: Inputs that broadcast to the shape, or to its rows if they are `per_row` too.
            All other inputs have that shape.
        sums: Outputs that are sums over rows. If any is wanted, `finish` is launched too.
        held: How many rows' worth of values the kernel keeps across a reduction, which sets its
            registers. 0 means that it has no reduction, so that blocks can share a wide row.
        function: The function's name, if not the op's.
        dtype: The dtype that sets the chunk's length and the arithmetic, if not that of `like`.
        one_pass: The kernel goes over a row once, so a wide one gains nothing from registers.
        heavy: It has much to do once for each row, which more columns for each thread share out.
        parts: How it reads and stores rows of several widths. A row is then the last axis.
        broadcast_sums: The outputs that it gives to `broadcast_sums`, in order.
        any_width: The compiled code must not depend on the width. The kernel has no reduction.
    """
    given = {"weights": weights, "per_row": per_row, "broadcast": broadcast, "sums": sums}
    weights, per_row, broadcast, sums = roles.resolve(call, like, axis, given).values()
    if (model := call.metas.get(like) or call.outputs.get(like)) is None:
        raise ValueError(f"{call.op}: `like` of `rows.plan` is `{like}`, which this call lacks")
    shape, dtype = model.shape, model.dtype if dtype is None else dtype
    dtype = dtype if dtype.name in FLOAT_NAMES else acc(dtype)
    leading = shape[:axis]
    rows, width = math.prod(leading), parts.width(call) if parts else math.prod(shape[axis:])
    if not (rows and any(math.prod(operand.shape) for operand in call.outputs.values())):
        return Plan(source, (), notes=("there is nothing to compute, so nothing is launched",))
    longest = vector = VECTOR_BYTES // dtype.itemsize
    if parts:
        vector = parts.vector(call, longest)
    elif any(name in call.outputs and name not in per_row for name, _, _ in broadcast_sums):
        vector = dividing(longest, width)
    summed = BroadcastSums(call, broadcast_sums, leading, per_row)
    if summed.rounds:  # A group's rows then have no common phase.
        vector = dividing(vector, width)
    ragged = width % vector != 0

    found: dict[str, View] = {}
    copies = {}
    for name, operand in call.inputs.items():
        if name in per_row:
            view, whole = views.scalar_view(operand, leading, name in broadcast), leading
        elif parts:
            view = parts.view(name, operand, leading, vector, name in broadcast)
            whole = (*leading, *(operand.shape[-1:] or (1,)))
        elif name in weights:
            view = views.weight_view(operand, vector, ragged)
        else:
            view = views.row_view(operand, shape, axis, vector, ragged, name in broadcast)
            whole = shape
        if view:
            found[name] = view
        else:
            copies[name] = operand.shape if name in per_row and name not in broadcast else whole
    if copies:
        return NeedsCopy(copies)

    written = [write.name for write in parts.writes] if parts else sums
    sum_count = sum(name in sums and name in call.outputs for name in written)
    weight_bytes = sum(
        max(VECTOR_BYTES, vector * operand.dtype.itemsize)
        for name, operand in call.inputs.items()
        if name in weights and not parts
    )
    loaded = sum(name not in (*weights, *per_row, *broadcast) for name in call.inputs)
    stored = sum(
        operand[:2] == (shape, dtype) for name, operand in call.outputs.items() if name not in sums
    )
    chunks, acc_bytes = max(1, cdiv(width + (vector - 1) * ragged, vector)), acc(dtype).itemsize
    work = Work(
        chunks,
        vector,
        ragged,
        call.random,
        held,
        (sum_count + summed.most_at_once) * vector * acc_bytes,
        weight_bytes,
        parts.loaded(call, vector) if parts else loaded,
        stored,
        persistent=bool(sum_count or summed.rounds),
        one_pass=one_pass,
        short=vector < longest,
        heavy=heavy,
        sums_by_group=bool(summed.rounds),
    )
    tile = (tiles.for_any_width if any_width else tiles.choose)(work, call.device)

    across = cdiv(chunks, tile.lanes * tile.chunks) if tile.sweep == "split" else 1
    blocks = cdiv(rows, tile.groups)
    if tile.persistent:
        # A thread must meet the same columns in each of its rows: step by whole periods of phase.
        multiple = vector // math.gcd(width * tile.groups, vector)
        resident = call.device.multiprocessors * tile.blocks_per_multiprocessor // across
        blocks = min(blocks, max(multiple, resident - resident % multiple))
    launches = [
        Launch(
            function or call.op,
            blocks * across,
            tile.threads,
            tile.shared_bytes(work),
            tile.blocks_per_multiprocessor,
        )
    ]
    if sum_count and width:
        launches.append(Launch("finish", sum_count * cdiv(width, WARP), _FINISH_THREADS))

    last_tile = width // vector - (across - 1) * tile.lanes * tile.chunks
    inner_chunks = 0 if any_width or tile.sweep == "streamed" else max(0, last_tile // tile.lanes)
    declarations = [_declaration(CUDA_TYPES[dtype.name], tile, work, inner_chunks, rows)]
    scratch, groups = blocks * chunks * sum_count * vector, blocks * tile.groups
    arguments: Arguments = {}
    if broadcast_sums:
        slots = 0 if tile.shared_sums else groups * width
        arguments, scratch, finish = summed.schedule(groups, slots, scratch)
        declarations.append(summed.declaration(sum_count))
        launches += finish
    row_views = {name: view for name, view in found.items() if name not in per_row}
    return Plan(
        source,
        tuple(launches),
        found,
        tuple(declarations),
        rows,
        width,
        scratch * acc_bytes,
        notes=tuple(_notes(tile, work, row_views, len(summed.rounds))),
        arguments=arguments,
    )


def _declaration(element: str, tile: Tile, work: Work, inner_chunks: int, rows: int) -> str:
    fields = {
        "vector": work.vector,
        "lanes": tile.lanes,
        "chunks": tile.chunks,
        "inner_chunks": inner_chunks,
        "groups": tile.groups,
        "slots": tile.slots,
        "sweep": f"opweld::Sweep::k{tile.sweep.title()}",
        "ragged": work.ragged,
        "reduces": work.held > 0,
        "rereads": tile.sweep == "streamed" and work.held > 0 and not work.one_pass,
        "many_rows": rows >= 2**31,
        "persistent": tile.persistent,
        "shared_sums": tile.shared_sums,
        "staged_bytes": tile.staged_bytes(work),
        "staged_stores": work.stored * tile.staged_store,
        "prefetch": tile.prefetch,
    }
    shape = ", ".join(
        f".{name} = {str(value).lower() if isinstance(value, bool) else value}"
        for name, value in fields.items()
    )
    return f"using Tile = opweld::RowTile<{element}, opweld::TileShape{{{shape}}}>;"


def _notes(tile: Tile, work: Work, found: Mapping[str, View], rounds: int) -> Iterator[str]:
    share = f"{tile.lanes} threads with {tile.chunks} x {work.vector} columns each"
    if tile.sweep == "resident":
        yield f"a row stays in the registers of {share}; a block works on {tile.groups} at once"
    elif tile.sweep == "split":
        yield f"a row is split over blocks of {share}"
    elif work.one_pass:
        yield f"a row is read once, by {share} at a time"
    else:
        yield "each pass reads the row again: it is too wide to stay in a block's registers"
    if work.short:
        yield f"chunks are cut short: a width or an offset is not a multiple of {2 * work.vector}"
    if rounds > 1:
        yield f"the rows are read {rounds} times: inputs broadcast along different axes"
    if work.sum_bytes and not tile.shared_sums:
        yield "column sums are kept in global memory: shared memory is too small for them"
    if tile.staged_store:
        yield f"the width is not a multiple of {work.vector}, so a warp stores its rows as one"
    elif work.ragged:
        yield f"the width is not a multiple of {work.vector}, so a row's ends are stored in pieces"
    for name, view in found.items():
        if view.access == "shifted":
            yield f"`{name}` is not aligned like the output, so each vector is spliced from two"
        elif view.access == "strided" and view.column_stride == 1:
            yield f"`{name}` is read singly, not in vectors: its rows are not aligned"
        elif view.access == "strided":
            stride = view.column_stride
            yield f"`{name}` is read singly, not in vectors: its column stride is {stride}"
