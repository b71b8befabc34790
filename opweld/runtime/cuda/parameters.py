"""Pack a kernel's parameters: the op's own struct, the plan's arguments, and its tensor maps."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

from ..abi import (
    LIST_ENTRY_BYTES,
    MAX_ROW_AXES,
    SLOT_BYTES,
    TENSOR_MAP_BYTES,
    Member,
    capacity_for,
    pack_size,
)
from ..arguments import Arguments, Axes, Divisor
from ..planner import Planned
from ..symbolic import concrete, lift

_FOUR_WORDS = struct.Struct("<4q").pack


class _Open(StrEnum):
    """A field that each call fills in, by its code for `struct`."""

    WORD = "Q"
    FLOAT = "d"
    TENSOR_MAP = f"{TENSOR_MAP_BYTES}s"


class Packing(NamedTuple):
    """Fixed bytes, between which each call puts the values that change.

    Those are, in order: the addresses of the inputs and the outputs, the plain floats, the random
    state as (seed, offset, address) if the call draws, the scratch address, and the tensor maps.
    """

    format: str
    fixed: tuple[bytes, ...]
    sizes: tuple[int, ...]
    """How the bytes are divided among the kernel's parameters."""


def packing_of(planned: Planned) -> Packing:
    op, plan = planned.op, planned.plan
    parameters: list[list[bytes | _Open]] = [
        [field for member in op.struct.members for field in _fields(member, planned)],
        [*_packed(plan.arguments)],
        [_Open.TENSOR_MAP] * len(plan.tensor_maps),
    ]
    runs: list[list[bytes]] = [[]]
    format = "<"
    for field in (field for fields in parameters for field in fields):
        if isinstance(field, _Open):
            format += f"{_size(runs[-1])}s{field}"
            runs.append([])
        else:
            runs[-1].append(field)
    sizes = tuple(_size(fields) for fields in parameters if fields)
    return Packing(f"{format}{_size(runs[-1])}s", tuple(map(_joined, runs)), sizes)


def _fields(member: Member, planned: Planned) -> Iterator[bytes | _Open]:
    (name, _, slot), (op, call, plan) = member, planned[:3]
    value = call.attributes.get(name)
    match slot:
        case "input" if name in call.inputs:
            yield _Open.WORD
            if view := plan.views.get(name):
                axes = zip(call.inputs[name].shape, call.inputs[name].strides, strict=True)
                reach = 1 + sum((size - 1) * max(stride, 0) for size, stride in axes)
                yield from _row_layout(view.row_axes, reach, view.column_stride)
            else:
                yield bytes(SLOT_BYTES["input"] - 8)
        case "output" if name in call.outputs and name not in plan.omit:
            yield _Open.WORD
        case "input_list" | "output_list" if name in call.lists:
            assert op.unrolled is not None
            yield from _packed(length := op.unrolled.length)
            for entry in op.unrolled.entries(name):
                operand = call.inputs.get(entry) or call.outputs.get(entry)
                yield _Open.WORD if operand else bytes(8)
                yield from _packed(math.prod(operand.shape) if operand else 0)
            yield bytes((capacity_for(length) - length) * LIST_ENTRY_BYTES)
        case "input_list" | "output_list":
            yield from _packed(0)
        case "float" if value is None:
            yield _Open.FLOAT
        case "float" | "int" if value is not None:
            yield from _packed(value)
        case "optional_float" | "optional_int" if value is not None:
            yield from (*_packed(value), *_packed(1))
        case "size":
            size = call.symbols.get(name, 0)
            yield from _packed(Divisor(math.prod(size) if isinstance(size, tuple) else size))
        case "rng" if call.random:
            yield from [_Open.WORD] * 3
        case "frame":
            yield _Open.WORD if plan.scratch_bytes else bytes(8)
            frame = plan.rows, plan.width, plan.launches[0].blocks, plan.scratch_bytes
            yield from (lift(_FOUR_WORDS, *frame), bytes(8))
        case _:
            yield bytes(SLOT_BYTES[slot])


def _packed(value: int | float | Divisor | Axes | Arguments | list[Arguments]) -> Iterator[bytes]:
    match value:
        case Divisor():
            yield lift(pack_size, value.value)
        case Axes():
            yield from _row_layout(value.axes)
        case Mapping():
            yield from (field for item in value.values() for field in _packed(item))
        case list():
            yield from (field for item in value for field in _packed(item))
        case _:
            yield lift(struct.pack, "<d" if isinstance(value, float) else "<q", value)


def _row_layout(
    axes: Sequence[tuple[int, int]], reach: int = 0, column_stride: int = 0
) -> Iterator[bytes]:
    """An `opweld::RowLayout`, from the (size, stride) of each axis, outermost first."""
    (_, outer_stride), *inner = axes or [(1, 0)]
    assert len(inner) < MAX_ROW_AXES
    yield lift(_FOUR_WORDS, reach, column_stride, outer_stride, len(inner))
    for size, stride in reversed(inner):
        yield from (*_packed(Divisor(size)), *_packed(stride))
    yield bytes((MAX_ROW_AXES - 1 - len(inner)) * (SLOT_BYTES["size"] + 8))


def _size(fields: Iterable[bytes | _Open]) -> int:
    return sum(
        struct.calcsize(field) if isinstance(field, _Open) else len(concrete(field))
        for field in fields
    )


def _joined(fields: list[bytes]) -> bytes:
    """Neighbours that do not depend on the sizes are joined now, and the rest for each size."""
    parts: list[bytes] = []
    for is_symbolic, group in groupby(fields, lambda field: concrete(field) is not field):
        run = [*group]
        parts += run if is_symbolic else [b"".join(run)]
    return parts[0] if len(parts) == 1 else lift(b"".join, tuple(parts))
