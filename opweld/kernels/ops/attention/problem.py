"""One call, as every attention plan sees it. `problem.cuh` reads the arguments made here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from ....runtime.abi import MAX_ROW_AXES
from ....runtime.arguments import Arguments, Axes, Divisor
from ....runtime.plan import Call, NeedsCopy, Operand, Unsupported, contiguous_strides
from ....runtime.rules import cdiv
from ...views import merge_axes
from . import dropout
from .heads import Heads, default_scale, diagonal

_MAX_LENGTH = 2**29
"""Kernels count queries and keys, and add them to the diagonal, in 32 bits."""
_MODERATE_SCALE = 2.0**64
"""Kernels that scale late multiply and divide by the scale in float32."""
_STATISTICS = ("row_max", "row_sum")
_SCRATCH_ALIGNMENT = 256
_SECTION_BYTES = 24 << 20
"""What the blocks that run together may read again and again: about half of an L2 cache."""


class Problem:
    def __init__(self, call: Call) -> None:
        self.call = call
        query, key, value = (call.metas[name].shape for name in ("query", "key", "value"))
        self.heads = Heads.of(query, key, value, call.attributes["enable_gqa"])
        self.dtype = call.metas["query"].dtype
        self.queries: int = query[-2]
        self.keys: int = key[-2]
        self.width: int = query[-1]
        self.value_width: int = value[-1]
        self.scale = float(default_scale(call.attributes["scale"], self.width))
        self.causal: bool = call.attributes["is_causal"]
        self.deterministic: bool = call.deterministic or call.attributes["deterministic"]
        self.diagonal = diagonal(
            self.queries, self.keys, self.causal, call.attributes["causal_align"]
        )
        self.seen_keys = max(min(self.queries + self.diagonal, self.keys), 0)
        tensors = {**call.inputs, **call.outputs}
        self.operands = {name: _as_matrices(name, tensor) for name, tensor in tensors.items()}
        self.head_strides = {
            name: self.heads.strides(operand.shape[:-2], operand.strides[:-2])
            for name, operand in self.operands.items()
        }
        self.mask = self.operands.get("attn_mask")
        self.scratch_bytes = 0

    @property
    def is_empty(self) -> bool:
        """Whether every output is empty or zero."""
        forward = "out" in self.call.outputs
        return not (self.heads.count and self.queries and (forward or self.keys))

    @property
    def mask_has_rows(self) -> bool:
        return self.mask is not None and self.mask.strides[-2] != 0

    def own_steps(self, name: str) -> tuple[int, ...]:
        """Along each axis of the heads, how far an input moves among its own matrices."""
        leading = self.call.metas[name].shape[:-2]
        return self.heads.strides(leading, contiguous_strides(leading))

    def required_copies(self, unreadable: Iterable[str] = ()) -> NeedsCopy | Unsupported | None:
        """The inputs to copy first, with those that are `unreadable`; or why no copy would do."""
        bands = self.heads.count * cdiv(self.queries, dropout.BLOCK)
        if max(self.queries, self.keys) > _MAX_LENGTH or bands >= 2**32:
            return Unsupported("the limits are 2^29 queries or keys, and 2^36 queries in all heads")
        unindexable = [
            name
            for name in self.call.inputs
            if not _fits(self.heads.sizes, self.head_strides[name])
        ]
        inputs = [
            name for name in ("query", "key", "value", "attn_mask") if name in self.call.metas
        ]
        uncopyable = [
            *map(self.own_steps, inputs),
            *(self.head_strides[name] for name in self.call.outputs),
        ]
        if not all(_fits(self.heads.sizes, strides) for strides in uncopyable):
            return Unsupported(
                f"an input's broadcast cuts the leading axes into over {MAX_ROW_AXES}"
            )
        names = dict.fromkeys([*unindexable, *unreadable])
        return NeedsCopy({name: self.call.inputs[name].shape for name in names}) if names else None

    def arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "heads": self.heads.count,
            "queries": self.queries,
            "keys": self.seen_keys,
            "width": self.width,
            "value_width": self.value_width,
            "diagonal": self.diagonal,
            "scale": self.scale,
        }
        for name in (*self.call.inputs, *self.call.outputs):
            *_, row, column = self.operands[name].strides
            head = Axes(merge_axes(self.heads.sizes, self.head_strides[name]))
            found[name] = {"head": head, "row": row, "column": column}
        return found

    def readers(self, steps: tuple[int, ...]) -> dict[str, Any]:
        """The heads that share each matrix of a tensor which moves by `steps` along their axes."""
        axes = list(zip(self.heads.sizes, contiguous_strides(self.heads.sizes), steps, strict=True))
        first, others = (
            merge_axes(*_unzip((size, stride) for size, stride, step in axes if bool(step) == own))
            for own in (True, False)
        )
        members = math.prod(size for size, _ in others)
        return {"first": Axes(first), "others": Axes(others), "members": members}

    def declarations(self, **constants: int) -> tuple[str, ...]:
        additive = self.mask is not None and self.mask.dtype != bool
        constants |= {
            "kMaskHasRows": self.mask_has_rows,
            "kMaskIsDense": self.mask is not None
            and (self.mask.strides[-1] == 1 or self.keys == 1),
            "kScalesFirst": additive or not 1 / _MODERATE_SCALE < self.scale < _MODERATE_SCALE,
        }
        return tuple(
            f"static constexpr {value.__class__.__name__} {name} = {str(value).lower()};"
            for name, value in constants.items()
        )

    def reserve(self, size: int) -> int:
        """The offset of this many more bytes of scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += cdiv(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return offset

    def schedule(self, heads: int, tiles: int, rows_reread: int) -> Arguments:
        """The order of `tiles` blocks for each of `heads`. Only causal tiles differ in length."""
        head_bytes = max(rows_reread * (self.width + self.value_width) * self.dtype.itemsize, 1)
        section = min(max(_SECTION_BYTES // head_bytes, 1), heads) if self.causal else 1
        opening = heads % section
        return {
            "opening": Divisor(opening),
            "opening_tiles": opening * tiles,
            "section": Divisor(section),
            "section_tiles": Divisor(section * tiles),
        }


def _as_matrices(name: str, given: Operand) -> Operand:
    """With two axes or more, and a stride of 0 along each axis of size 1."""
    shape, strides = given.shape, given.strides
    if name in _STATISTICS:
        shape, strides = (*shape, 1), (*strides, 0)
    shape, strides = (1, 1)[len(shape) :] + shape, (0, 0)[len(shape) :] + strides
    steps = (0 if size == 1 else step for size, step in zip(shape, strides, strict=True))
    return given._replace(shape=shape, strides=tuple(steps))


def _fits(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return len(merge_axes(sizes, strides)) <= MAX_ROW_AXES


def _unzip(pairs: Iterable[tuple[int, int]]) -> tuple[list[int], list[int]]:
    listed = list(pairs)
    return [a for a, _ in listed], [b for _, b in listed]
