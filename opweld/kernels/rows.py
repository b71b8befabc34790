"""The launch plan of any kernel that is written on `opweld/row.cuh`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..runtime.dtype_names import CUDA_TYPES
from ..runtime.meta import acc
from ..runtime.plan import VECTOR_BYTES, Call, Launch, NeedsCopy, Plan, View
from ..runtime.rules import cdiv
from . import tiles, views
from .tiles import WARP, Tile

_FINISH_THREADS = 16 * WARP  # As in `ColumnSums::finish`.


def plan(
    call: Call,
    source: Path,
    *,
    like: str,
    axis: int = -1,
    weights: Collection[str] = (),
    per_row: Collection[str] = (),
    broadcast: Collection[str] = (),
    sums: Collection[str] = (),
    reduces: bool = True,
) -> Plan | NeedsCopy:
    """Plan the function in `source` that is named after the op.

    Args:
        like: The tensor that gives the shape and the dtype. Its axes from `axis` on are a row.
        weights: Flat inputs, as long as a row.
        per_row: Inputs with one value for each row.
        broadcast: Inputs that broadcast to the shape. All other inputs have that shape.
        sums: Outputs that are sums over rows. If any is wanted, `finish` is launched too.
        reduces: Whether the kernel reduces along the row. If not, blocks can share a wide one.
    """
    shape, dtype, *_ = {**call.inputs, **call.outputs}[like]
    rows, width = math.prod(shape[:axis]), math.prod(shape[axis:])
    if not (rows and width and call.outputs):
        return Plan(source, (), notes=("there is nothing to compute, so nothing is launched",))
    vector = VECTOR_BYTES // dtype.itemsize
    period = vector // math.gcd(width, vector)  # Rows this far apart start alike in a chunk.
    ragged = period > 1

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

    row_chunks = cdiv(width + (vector - 1) * ragged, vector)
    sum_count = sum(name in call.outputs for name in sums)
    sum_bytes = sum_count * vector * acc(dtype).itemsize
    tile = tiles.choose(row_chunks, reduces, sum_bytes, ragged, call.device)
    across = cdiv(row_chunks, tile.lanes * tile.chunks) if tile.sweep == "split" else 1
    parts = cdiv(rows, tile.groups)
    # In the last tile of a row, and with a vector to spare for loads that overshoot a ragged one.
    last_tile = width // vector - ragged - (across - 1) * tile.lanes * tile.chunks
    inner_chunks = 0 if tile.sweep == "streamed" else max(0, last_tile // tile.lanes)
    if tile.persistent:
        # A thread must meet the same columns in each of its rows.
        multiple = period // math.gcd(period, tile.groups)
        resident = call.device.multiprocessors * tile.blocks_per_multiprocessor // across
        parts = min(parts, max(multiple, resident - resident % multiple))

    shared_bytes = tile.threads * tile.chunks * sum_bytes * tile.shared_sums
    launches = [
        Launch(call.op, parts * across, tile.threads, shared_bytes, tile.blocks_per_multiprocessor)
    ]
    if sum_count:
        launches.append(Launch("finish", sum_count * cdiv(width, WARP), _FINISH_THREADS))
    return Plan(
        source,
        tuple(launches),
        found,
        (_declaration(CUDA_TYPES[dtype.name], tile, inner_chunks, ragged),),
        rows,
        width,
        scratch_bytes=parts * row_chunks * sum_bytes,
        notes=tuple(
            _notes(
                tile,
                width,
                vector,
                bool(sum_count),
                {k: v for k, v in found.items() if k not in per_row},
            )
        ),
    )


def _declaration(element: str, tile: Tile, inner_chunks: int, ragged: bool) -> str:
    flags = ", ".join(str(flag).lower() for flag in (ragged, tile.persistent, tile.shared_sums))
    counts = f"{tile.lanes}, {tile.chunks}, {inner_chunks}, {tile.groups}"
    shape = f"{counts}, opweld::Sweep::k{tile.sweep.title()}, {flags}, {tile.prefetch}"
    return f"using Tile = opweld::RowTile<{element}, opweld::TileShape{{{shape}}}>;"


def _notes(
    tile: Tile, width: int, vector: int, sums: bool, found: Mapping[str, View]
) -> Iterator[str]:
    share = f"{tile.lanes} threads with {tile.chunks} x {vector} columns each"
    if tile.sweep == "resident":
        yield f"a row stays in the registers of {share}; a block works on {tile.groups} at once"
    elif tile.sweep == "split":
        yield f"a row is split over blocks of {share}"
    else:
        most = tiles.MAX_THREADS * tiles.MAX_CHUNKS * vector
        yield f"each pass reads the row again: registers hold {most} columns, and it has {width}"
    if sums and not tile.shared_sums:
        yield "column sums are kept in global memory: shared memory is too small for them"
    if width % vector:
        yield f"the width is not a multiple of {vector}, so the ends of a row are stored singly"
    for name, view in found.items():
        if view.access == "shifted":
            yield f"`{name}` is not aligned like the output, so each vector is spliced from two"
        elif view.access == "strided":
            yield f"`{name}` is read singly, not in vectors: its column stride is {view.column_stride}"
