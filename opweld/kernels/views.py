"""See a strided input as rows, and find the widest loads that can read it."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime.abi import MAX_ROW_AXES
from ..runtime.plan import VECTOR_BYTES, Access, Operand, View

_Axes = tuple[tuple[int, int], ...]


def row_view(
    operand: Operand, shape: Sequence[int], axis: int, vector: int, ragged: bool, broadcast: bool
) -> View | None:
    """`operand`, broadcast to `shape`, with rows from `axis` on; None if no view can index it.

    `vector` is the elements in a chunk. An input declared to `broadcast` gets the same compiled
    code whichever of its axes happen to be 1, so that a batch of one compiles nothing new.
    """
    strides = _broadcast_strides(operand, len(shape))
    leading, trailing = (
        merge_axes(shape[:axis], strides[:axis]),
        merge_axes(shape[axis:], strides[axis:]),
    )
    if len(leading) > MAX_ROW_AXES or len(trailing) > 1:
        return None
    width, column_stride = trailing[0] if trailing else (1, 1)
    # Chunks are cut as in a contiguous tensor: this one keeps in step if its rows start alike.
    drifts, dense_stride = [], width
    for size, stride in reversed(leading):
        drifts.append(stride - dense_stride)
        dense_stride *= size
    if ragged and (broadcast or vector * operand.dtype.itemsize > VECTOR_BYTES):
        drifts.append(1)
    access = _access(operand, column_stride, drifts, vector)
    return View(access, leading, column_stride, flat=len(leading) <= 1 and not broadcast)


def weight_view(operand: Operand, vector: int, ragged: bool) -> View:
    """A flat input that every row shares. Ragged rows each meet it at another offset."""
    stride = operand.strides[0] if operand.shape[0] > 1 else 1
    return View(_access(operand, stride, [1] if ragged else [], vector), (), stride, flat=True)


def scalar_view(operand: Operand, shape: Sequence[int], broadcast: bool = False) -> View | None:
    """An input with one value for each row, where the rows have that shape."""
    if broadcast:
        leading = merge_axes(shape, _broadcast_strides(operand, len(shape)))
    else:
        leading = merge_axes(operand.shape, operand.strides)
    flat = len(leading) <= 1 and not (broadcast and operand.shape)
    return View("strided", leading, 1, flat) if len(leading) <= MAX_ROW_AXES else None


def _broadcast_strides(operand: Operand, rank: int) -> list[int]:
    own = zip(operand.shape, operand.strides, strict=True)
    return [0] * (rank - len(operand.shape)) + [step if size != 1 else 0 for size, step in own]


def _access(operand: Operand, column_stride: int, drifts: list[int], vector: int) -> Access:
    if column_stride != 1:
        return "strided"
    itemsize = operand.dtype.itemsize
    granule = min(vector * itemsize, VECTOR_BYTES)
    if all(
        offset % granule == 0
        for offset in (operand.misalignment, *(drift * itemsize for drift in drifts))
    ):
        return "aligned"
    return "shifted" if granule >= 4 else "strided"  # Shifting works on whole words.


def merge_axes(sizes: Sequence[int], strides: Sequence[int]) -> _Axes:
    """Drop the axes of size 1, and join neighbours that one stride can walk."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    return tuple(axes)
