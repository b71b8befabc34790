"""Launch plans. A plan function maps a `Call` to a `Plan`; it sees no data and needs no GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .meta import Meta

MIN_CAPABILITY = 80
VECTOR_BYTES = 16

Access = Literal["aligned", "shifted", "strided"]
"""How a kernel reads an input: whole vectors, vectors spliced from two, or single elements."""


class Device(NamedTuple):
    name: str
    capability: int
    """As in 90 for compute capability 9.0."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block may ask for."""
    resident_threads: int = 2048
    """The most threads that a multiprocessor holds."""


class Operand(NamedTuple):
    """An input's layout."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    """In elements."""
    misalignment: int = 0
    """Its address modulo `VECTOR_BYTES`."""


@dataclass(frozen=True)
class Call:
    op: str
    inputs: Mapping[str, Operand]
    """The inputs that are present and have data."""
    outputs: Mapping[str, Operand]
    """The outputs that are wanted. They are contiguous and aligned."""
    attributes: Mapping[str, Any]
    """The structural attributes. Plain floats change without a new plan, so they are not here."""
    symbols: Mapping[str, Any]
    """The dimensions and dtypes that InferMeta bound."""
    random: bool
    device: Device
    metas: Mapping[str, Meta] = field(default_factory=dict)
    """Every input that is present, with data or without."""


class View(NamedTuple):
    """An input as a matrix of rows."""

    access: Access
    row_axes: tuple[tuple[int, int], ...]
    """(size, stride) of each leading axis, outermost first."""
    column_stride: int
    flat: bool
    """Compile in that there is only one leading axis."""


class Launch(NamedTuple):
    function: str
    """A `__device__` function in the plan's source, which takes the op's parameter struct."""
    blocks: int
    threads: int
    shared_bytes: int = 0
    blocks_per_multiprocessor: int = 1
    """Caps the registers so that this many blocks fit."""


@dataclass(frozen=True)
class Plan:
    source: Path
    launches: tuple[Launch, ...]
    """With none, the outputs are zeros."""
    views: Mapping[str, View] = field(default_factory=dict)
    """An input without a view is passed as a bare pointer."""
    declarations: tuple[str, ...] = ()
    """C++ lines for the `Variant` struct. Keep sizes out of them, or each size compiles anew."""
    rows: int = 0
    width: int = 0
    scratch_bytes: int = 0
    options: tuple[str, ...] = ()
    """More options for NVRTC."""
    omit: tuple[str, ...] = ()
    """Optional outputs that this call does not produce."""
    notes: tuple[str, ...] = ()
    """For `explain`: what was chosen, and why faster ways were passed over."""


class NeedsCopy(NamedTuple):
    """A plan function's answer when it cannot read these inputs in place.

    Each is broadcast to its shape here and made contiguous, and the function is asked again.
    """

    shapes: Mapping[str, tuple[int, ...]]


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))
