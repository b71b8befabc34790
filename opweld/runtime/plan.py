"""Launch plans. A plan function maps a `Call` to a `Plan`; it sees no data and needs no GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .arguments import Arguments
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
    """The outputs that are wanted. They are aligned, and contiguous unless they have a `layout`."""
    attributes: Mapping[str, Any]
    """The structural attributes. Plain floats change without a new plan, so they are not here."""
    symbols: Mapping[str, Any]
    """The dimensions and dtypes that InferMeta bound."""
    random: bool
    device: Device
    metas: Mapping[str, Meta] = field(default_factory=dict)
    """Every input that is present, with data or without."""
    deterministic: bool = False
    """The framework has been told that results must repeat bit for bit."""
    shapes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The declared shape of each tensor of the forward and of its gradient, as in ("*B", "H")."""
    inplace: Mapping[str, str] = field(default_factory=dict)
    """Each input that is written to, and its output. See `Plan.writes`."""
    lists: Mapping[str, Sequence[Operand]] = field(default_factory=dict)
    """Each list that is present, whose tensors are contiguous and have one dtype."""
    is_one_of_many: bool = False
    """It is one position of a formula's lists. Those whose plans compile alike share a launch."""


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
    takes_maps: bool = False
    """The function takes the descriptors of the plan's `tensor_maps` as a struct, last."""
    waits_itself: bool = False
    """The function calls `wait_for_previous_kernel`, and so can set up and prefetch before that."""


class TensorMap(NamedTuple):
    """How the tensor memory accelerator sees an input or an output. Axes go innermost first."""

    tensor: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, of each axis but the innermost."""
    box: tuple[int, ...]
    """The sizes of what one instruction copies."""
    swizzle: Literal[0, 32, 64, 128] = 0


class Table(NamedTuple):
    """How the positions that share a launch differ."""

    capacity: int
    columns: tuple[tuple[int, ...], ...]
    """For each, the 8-byte words of the parameters that take its value."""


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
    arguments: Arguments = field(default_factory=dict)
    """If there are any, each function takes them as a struct, after the op's own."""
    tensor_maps: Mapping[str, TensorMap] = field(default_factory=dict)
    specific: bool = False
    """Compile for this architecture alone, as `sm_90a`."""
    defers: str = ""
    """Why `auto` should take a later kernel, if one serves."""
    rounds_operands: bool = False
    """It rounds values on the way to the inputs' dtype, as tensor cores need. `opweld test` then
    allows for that."""
    headers: tuple[Path, ...] = ()
    """They are included after `source`, so that `declarations` can name what is in them."""
    writes: Mapping[str, Literal["strided", "apart"]] = field(default_factory=dict)
    """How it writes an input in place, if not as a rule.

    As a rule the output is that input's memory, and both are contiguous and aligned: any other
    input is copied there and back. A `strided` one is never copied, so the kernel must follow its
    strides. With `apart` the kernel fills a new array, which is then copied into the input.
    """
    table: Table | None = None
    """The runtime sets it."""


class Unsupported(NamedTuple):
    """A plan function's answer to a call that its kernel cannot serve."""

    reason: str


class NeedsCopy(NamedTuple):
    """A plan function's answer when it cannot read these inputs in place.

    Each is broadcast to its shape here and made contiguous, and the function is asked again.
    """

    shapes: Mapping[str, tuple[int, ...]]


class Unit(NamedTuple):
    """Everything that decides a cubin."""

    name: str
    source: str
    include_folders: tuple[Path, ...]
    capability: int
    options: tuple[str, ...] = ()
    specific: bool = False

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.specific else ''}"


def memory_order(rank: int, layout: tuple[int, ...] = ()) -> tuple[int, ...]:
    """Every axis, outermost in memory first. A `layout` orders the last axes, where they exist."""
    return (*range(rank - len(layout)), *(rank + axis for axis in layout if -axis <= rank))


def contiguous_strides(shape: tuple[int, ...], layout: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The strides of a tensor with no gaps. Its sizes may be symbolic."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(memory_order(len(shape), layout)):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def is_contiguous(operand: Operand) -> bool:
    axes = zip(operand.shape, operand.strides, contiguous_strides(operand.shape), strict=True)
    return 0 in operand.shape or all(size == 1 or a == b for size, a, b in axes)


def is_dense(operand: Operand) -> bool:
    return is_contiguous(operand) and not operand.misalignment


def dense(like: Meta | Operand, layout: tuple[int, ...] = ()) -> Operand:
    """An aligned tensor with no gaps."""
    return Operand(like.shape, like.dtype, contiguous_strides(like.shape, layout))
