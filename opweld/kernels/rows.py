"""The launch plan of any kernel that is written on `opweld/row.cuh`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.dtype_names import CUDA_TYPES
from ..runtime.meta import acc
from ..runtime.plan import VECTOR_BYTES, Call, Launch, NeedsCopy, Plan, View
from ..runtime.rules import cdiv
from . import roles, tiles, views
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
) -> Plan | NeedsCopy:
    """Plan the function in `source` that is named after the op.

    Each of the four lists that is left out follows from the declared shapes.

    Args:
        like: The tensor that gives the shape and the dtype. Its axes from `axis` on are a row.
        weights: Flat inputs, as long as a row.
        per_row: Inputs with one value for each row.
        broadcast: Inputs that broadcast to the shape. All other inputs have that shape.
        sums: Outputs that are sums over rows. If any is wanted, `finish` is launched too.
        held: How many rows' worth of values the kernel keeps across a reduction, which sets its
            registers. 0 means that it has no reduction, so that blocks can share a wide row.
        function: The function's name, if not the op's.
        dtype: The dtype that sets the chunk's length and the arithmetic, if not that of `like`.
    """
    given = {"weights": weights, "per_row": per_row, "broadcast": broadcast, "sums": sums}
    weights, per_row, broadcast, sums = roles.resolve(call, like, axis, given).values()
    if (model := call.metas.get(like) or call.outputs.get(like)) is None:
        raise ValueError(f"{call.op}: `like` of `rows.plan` is `{like}`, which this call lacks")
    shape, dtype = model.shape, model.dtype if dtype is None else dtype
    rows, width = math.prod(shape[:axis]), math.prod(shape[axis:])
    if not (rows and any(math.prod(operand.shape) for operand in call.outputs.values())):
        return Plan(source, (), notes=("there is nothing to compute, so nothing is launched",))
    vector = VECTOR_BYTES // dtype.itemsize
    ragged = width % vector != 0

    found: dict[str, View] = {}
    copies = {}
    for name, operand in call.inputs.items():
        if name in weights:
            view: View | None = views.weight_view(operand, vector, ragged)
        elif name in per_row:
            view = views.scalar_view(operand)
        else:
            view = views.row_view(operand, shape, axis, vector, ragged, name in broadcast)
        if view:
            found[name] = view
        else:
            copies[name] = operand.shape if name in per_row else shape
    if copies:
        return NeedsCopy(copies)

    sum_count = sum(name in call.outputs for name in sums)
    weight_bytes = sum(
        max(VECTOR_BYTES, vector * operand.dtype.itemsize)
        for name, operand in call.inputs.items()
        if name in weights
    )
    loaded = sum(name not in (*weights, *per_row, *broadcast) for name in call.inputs)
    stored = sum(
        operand[:2] == (shape, dtype) for name, operand in call.outputs.items() if name not in sums
    )
    chunks = max(1, cdiv(width + (vector - 1) * ragged, vector))
    sum_bytes = sum_count * vector * acc(dtype).itemsize
    work = Work(chunks, vector, ragged, call.random, held, sum_bytes, weight_bytes, loaded, stored)
    tile = tiles.choose(work, call.device)

    across = cdiv(chunks, tile.lanes * tile.chunks) if tile.sweep == "split" else 1
    parts = cdiv(rows, tile.groups)
    if tile.persistent:
        # A thread must meet the same columns in each of its rows: step by whole periods of phase.
        multiple = vector // math.gcd(width * tile.groups, vector)
        resident = call.device.multiprocessors * tile.blocks_per_multiprocessor // across
        parts = min(parts, max(multiple, resident - resident % multiple))
    launches = [
        Launch(
            function or call.op,
            parts * across,
            tile.threads,
            tile.shared_bytes(work),
            tile.blocks_per_multiprocessor,
        )
    ]
    if sum_count and width:
        launches.append(Launch("finish", sum_count * cdiv(width, WARP), _FINISH_THREADS))

    last_tile = width // vector - (across - 1) * tile.lanes * tile.chunks
    inner_chunks = 0 if tile.sweep == "streamed" else max(0, last_tile // tile.lanes)
    declaration = _declaration(CUDA_TYPES[dtype.name], tile, work, inner_chunks, rows)
    row_views = {name: view for name, view in found.items() if name not in per_row}
    notes = tuple(_notes(tile, work, row_views))
    return Plan(
        source,
        tuple(launches),
        found,
        (declaration,),
        rows,
        width,
        parts * chunks * sum_bytes,
        notes=notes,
    )


def _declaration(element: str, tile: Tile, work: Work, inner_chunks: int, rows: int) -> str:
    fields = {
        "lanes": tile.lanes,
        "chunks": tile.chunks,
        "inner_chunks": inner_chunks,
        "groups": tile.groups,
        "slots": tile.slots,
        "sweep": f"opweld::Sweep::k{tile.sweep.title()}",
        "ragged": work.ragged,
        "reduces": work.held > 0,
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


def _notes(tile: Tile, work: Work, found: Mapping[str, View]) -> Iterator[str]:
    share = f"{tile.lanes} threads with {tile.chunks} x {work.vector} columns each"
    if tile.sweep == "resident":
        yield f"a row stays in the registers of {share}; a block works on {tile.groups} at once"
    elif tile.sweep == "split":
        yield f"a row is split over blocks of {share}"
    else:
        yield "each pass reads the row again: it is too wide to stay in a block's registers"
    if work.sum_bytes and not tile.shared_sums:
        yield "column sums are kept in global memory: shared memory is too small for them"
    if tile.staged_store:
        yield f"the width is not a multiple of {work.vector}, so a warp stores its rows as one"
    elif work.ragged:
        yield f"the width is not a multiple of {work.vector}, so a row's ends are stored in pieces"
    for name, view in found.items():
        if view.access == "shifted":
            yield f"`{name}` is not aligned like the output, so each vector is spliced from two"
        elif view.access == "strided":
            stride = view.column_stride
            yield f"`{name}` is read singly, not in vectors: its column stride is {stride}"
