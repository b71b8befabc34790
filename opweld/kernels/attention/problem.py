"""One call, as every attention plan sees it. `problem.cuh` reads the arguments made here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...runtime.abi import MAX_ROW_AXES
from ...runtime.arguments import Arguments, Axes, Divisor
from ...runtime.meta import acc
from ...runtime.plan import (
    Call,
    Launch,
    NeedsCopy,
    Operand,
    Plan,
    Unsupported,
    contiguous_strides,
)
from ...runtime.rules import cdiv
from ..views import merge_axes
from . import dropout
from .cache import Cache
from .heads import Heads
from .settings import MAX_LENGTH, Formulas, Settings

_MODERATE_SCALE = 2.0**64
"""Kernels that scale late multiply and divide by the scale in float32."""
_BY_TOKEN = ("query", "key", "value", "out")
_BY_QUERY = ("row_max", "row_sum", "lse")
_OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")
_CACHE = ("key_cache", "value_cache", "cache_kv", "lengths", "block_table")
_SCRATCH_ALIGNMENT = 256
_SECTION_BYTES = 24 << 20
"""What the blocks that run together may read again and again: about half of an L2 cache."""


class Problem:
    """Its tensors go by the names that the built-in ops give them."""

    def __init__(self, call: Call, settings: Settings, formulas: Formulas | None) -> None:
        self.call, self.settings, self.formulas = call, settings, formulas
        self.indexed = formulas.indexed if formulas else {}
        out = formulas.out if formulas else "out"
        self.is_backward = out in call.inputs
        self.is_packed = not formulas and _OFFSETS[0] in call.inputs
        self.sequences: int = call.metas[_OFFSETS[0]].shape[0] + 1 if self.is_packed else 1
        """With two for the rows outside the offsets."""
        self.cache = Cache(call) if not formulas and "lengths" in call.inputs else None
        others = {*self.indexed, *(f"{name}_grad" for name in self.indexed), *_OFFSETS, *_CACHE}
        renamed = {out: "out", f"{out}_grad": "out_grad"}
        tensors = {**call.inputs, **call.outputs}
        self.names = {renamed.get(name, name): name for name in tensors if name not in others}
        """Each tensor's name in the op."""
        self.names |= self.cache.names if self.cache else {}
        self.has_out_grad = "out_grad" in self.names
        if self.is_backward:  # Without a gradient of its own, the output is read and ignored.
            self.names.setdefault("out_grad", out)
        self.inputs = [name for name, own in self.names.items() if own in call.inputs]
        self.operands = {
            name: self._matrices(name, tensors[own]) for name, own in self.names.items()
        }

        query, key, value = (self.operands[name].shape for name in _BY_TOKEN[:3])
        self.heads = Heads.of(query, key, value, settings.grouped)
        self.head_strides = {
            name: self.heads.strides(operand.shape[:-2], operand.strides[:-2])
            for name, operand in self.operands.items()
        }
        self.dtype = call.metas["query"].dtype
        self.queries: int = query[-2]
        self.keys: int = key[-2]
        self.width: int = query[-1]
        self.value_width: int = value[-1]
        self.scale = settings.scale_for(self.width)
        self.deterministic: bool = call.deterministic or settings.deterministic
        # Each packed or cached sequence adds its own corner to the diagonals.
        is_ragged = self.is_packed or self.cache is not None
        lengths = (0, 0) if is_ragged else (self.queries, self.keys)
        self.lower, self.upper = settings.band.diagonals(*lengths)
        sees_all = is_ragged or settings.band.right is None
        self.seen_keys = (
            self.keys if sees_all else max(min(self.queries + self.upper, self.keys), 0)
        )
        self.mask = self.operands.get("attn_mask")
        self.has_mask_formula = bool(formulas and formulas.mask_reads is not None)
        self.scattered = [name for name in self.indexed if f"{name}_grad" in call.outputs]
        self.scratch_bytes = 0

    def _matrices(self, name: str, given: Operand) -> Operand:
        """With a matrix for each head, and a stride of 0 along each axis of size 1."""
        role, axes = name.removesuffix("_grad"), [*zip(given.shape, given.strides, strict=True)]
        axes += [(1, 0)] * (2 if role == "sinks" else role in _BY_QUERY)
        if self.is_packed and role != "sinks":
            axes = [axes[1], axes[0], axes[2]] if role in _BY_TOKEN else axes
            axes = [(self.sequences, 0), *axes]
        if self.cache and role in _BY_TOKEN:
            axes = self.cache.by_head(role, given)
        axes = [(1, 0)] * (2 - len(axes)) + axes
        steps = tuple(0 if size == 1 else step for size, step in axes)
        return given._replace(shape=tuple(size for size, _ in axes), strides=steps)

    def wants(self, output: str) -> bool:
        return output in self.names and output not in self.inputs

    @property
    def is_empty(self) -> bool:
        """Whether every output is empty or zero."""
        needs_no_keys = not self.is_backward or self.wants("sinks_grad")
        return not (self.heads.count and self.queries and (needs_no_keys or self.keys))

    @property
    def is_uneven(self) -> bool:
        """Whether tiles may differ widely in their work."""
        _, right, _ = self.settings.band
        return right is not None or self.has_mask_formula or self.is_packed

    @property
    def mask_has_rows(self) -> bool:
        return self.has_mask_formula or (self.mask is not None and self.mask.strides[-2] != 0)

    @property
    def mask_cancels(self) -> bool:
        """Whether it shifts all of a query's scores alike, which changes no result."""
        shifts_alike = self.operands["attn_mask_grad"].shape[-1] == 1
        return shifts_alike and "sinks" not in self.names and "lse_grad" not in self.names

    @property
    def mask_steps(self) -> tuple[int, ...] | None:
        """Along each axis of the heads, 0 if they share their mask. None if there is no mask."""
        if not self.formulas or (reads := self.formulas.mask_reads) is None:
            return self.head_strides["attn_mask"] if self.mask else None
        shape = [
            size if axis in reads else 1 for axis, size in zip("bh", self.heads.shape, strict=True)
        ]
        return self.heads.strides(shape, (1, 1))

    def in_each_sequence(self, matrices: int) -> int:
        return matrices // self.sequences if self.is_packed else matrices

    def tiles(self, rows: int, tile_rows: int) -> int:
        """How many a launch takes for each head. Packed ones are slots, of which some are empty."""
        return rows // tile_rows + self.sequences if self.is_packed else cdiv(rows, tile_rows)

    def own_steps(self, name: str) -> tuple[int, ...]:
        """Along each axis of the heads, how far an input moves among its own matrices."""
        given = self.call.metas[name].shape if name == "attn_mask" else self.operands[name].shape
        return self.heads.strides(given[:-2], contiguous_strides(given[:-2]))

    def required_copies(self, unreadable: Iterable[str] = ()) -> NeedsCopy | Unsupported | None:
        """The inputs to copy first, with those that are `unreadable`; or why no copy would do."""
        counted = self.heads.count if self.call.random else self.in_each_sequence(self.heads.count)
        bands = max(counted * cdiv(self.queries, dropout.BLOCK), self.heads.count)
        if max(self.queries, self.keys, self.sequences) > MAX_LENGTH or bands >= 2**32:
            return Unsupported("the limits are 2^29 queries or keys, and 2^36 queries in all heads")
        sizes = self.heads.sizes
        unindexable = [name for name in self.inputs if not _fits(sizes, self.head_strides[name])]
        uncopyable = [
            *(self.own_steps(name) for name in (*_BY_TOKEN[:3], "attn_mask") if name in self.names),
            *(self.head_strides[name] for name in self.names if self.wants(name)),
        ]
        if not all(_fits(sizes, strides) for strides in uncopyable):
            return Unsupported(
                f"an input's broadcast cuts the leading axes into over {MAX_ROW_AXES}"
            )
        names = [self.names[name] for name in (*unindexable, *unreadable)]
        return NeedsCopy({name: self.call.inputs[name].shape for name in names}) if names else None

    def begin(self, queries: int, keys: int) -> tuple[dict[str, Any], list[Launch]]:
        """The arguments that every kernel takes with tiles of this size, and the first launches."""
        found: dict[str, Any] = {
            "heads": self.in_each_sequence(self.heads.count),
            "queries": self.queries,
            "keys": self.seen_keys,
            "all_queries": Divisor(self.queries),
            "all_keys": Divisor(self.keys),
            "query_tiles": Divisor(self.tiles(self.queries, queries)),
            "width": self.width,
            "value_width": self.value_width,
            "lower": self.lower,
            "upper": self.upper,
            "scale": self.scale,
        }
        for name, operand in self.operands.items():
            *_, row, column = operand.strides
            head = Axes(merge_axes(self.heads.sizes, self.head_strides[name]))
            found[name] = {"head": head, "row": row, "column": column}
        if cap := self.settings.softcap:
            found["softcap"] = {"cap": cap, "reciprocal": 1 / cap}
        if self.formulas:
            found["query_heads"] = Divisor(self.heads.shape[-1])
            found["indexed"] = [*map(self._indexing, self.indexed)] or 0
        if self.cache:
            found["cache"], launches = self.cache.begin(self.reserve)
            return found, launches
        if not self.is_packed:
            return found, []
        found["sequences"] = {
            "count": self.sequences,
            "heads": Divisor(self.heads.shape[-1]),
            "key_heads": self.operands["key"].shape[1],
            "query_stride": self.call.inputs[_OFFSETS[0]].strides[0],
            "key_stride": self.call.inputs[_OFFSETS[1]].strides[0],
            "offset": self.reserve(32 * self.sequences),
            "query_list": self.reserve(8 * self.tiles(self.queries, queries)),
            "key_list": self.reserve(8 * self.tiles(self.keys, keys)),
        }
        return found, [Launch("list_sequences", 1, 1024)]

    def _indexing(self, name: str) -> dict[str, Any]:
        """Every input has as many axes here as the one with most, so that they form an array."""
        operand, broadcasts = self.call.inputs.get(name), self.indexed[name]
        shape, strides = (operand.shape, operand.strides) if operand else ((), ())
        axes = [*zip(shape, strides, contiguous_strides(shape), strict=True)]
        axes = [(1, 0, 0)] * (len(broadcasts) - len(axes)) + axes
        # As an unsigned number, -1 lies above nearly every index.
        given = zip(axes, broadcasts, strict=True)
        axes = [(-1, 0, 0) if stays and axis[0] == 1 else axis for axis, stays in given]
        axes += [(1, 0, 0)] * (max(1, *map(len, self.indexed.values())) - len(axes))
        described = [dict(zip(("size", "stride", "step"), axis, strict=True)) for axis in axes]
        return {"axes": described} | self.sums(math.prod(shape) if name in self.scattered else 0)

    def sums(self, count: int) -> dict[str, int]:
        """Room for a gradient that is summed atomically."""
        return {"count": count, "sums_offset": self.reserve(count * acc(self.dtype).itemsize)}

    def readers(self, steps: tuple[int, ...]) -> dict[str, Any]:
        """The heads that share each matrix of a tensor which moves by `steps` along their axes."""
        axes = list(zip(self.heads.sizes, contiguous_strides(self.heads.sizes), steps, strict=True))
        first, others = (
            merge_axes(*_unzip((size, stride) for size, stride, step in axes if bool(step) == own))
            for own in (True, False)
        )
        members = math.prod(size for size, _ in others)
        return {"first": Axes(first), "others": Axes(others), "members": members}

    def plan(
        self, source: Path, launches: Iterable[Launch], constants: dict[str, int], **more: Any
    ) -> Plan:
        return Plan(
            source,
            tuple(launches),
            declarations=self._declarations(constants),
            headers=(self.formulas.header,) if self.formulas else (),
            scratch_bytes=self.scratch_bytes,
            writes=dict.fromkeys(self.call.inplace, "apart"),
            **more,
        )

    def _declarations(self, constants: dict[str, int]) -> tuple[str, ...]:
        formulas, mask, capped = self.formulas, self.mask, bool(self.settings.softcap)
        scores = formulas.scores if formulas else capped
        is_moderate = 1 / _MODERATE_SCALE < self.scale < _MODERATE_SCALE
        constants = {
            "kIsBackward": self.is_backward,
            "kPacked": self.is_packed,
            "kCached": self.cache is not None,
            "kPaged": bool(self.cache and self.cache.table),
            "kHasLower": self.settings.band.left is not None,
            "kHasUpper": self.settings.band.right is not None,
            "kHasMask": mask is not None,
            "kMaskHasRows": self.mask_has_rows,
            "kMaskIsDense": mask is not None and (mask.strides[-1] == 1 or self.keys == 1),
            "kMasks": self.has_mask_formula,
            "kScores": scores,
            "kHasSlope": formulas.has_slope if formulas else capped,
            "kScalesFirst": scores or bool(mask and mask.dtype != bool) or not is_moderate,
            "kScatters": bool(self.scattered),
            "kScattersMask": False,
            "kHasSinks": "sinks" in self.names,
            "kHasSinksGrad": "sinks_grad" in self.names,
            "kHasStatistics": "row_max" in self.names,
            "kHasLse": "lse" in self.names or "lse_grad" in self.names,
            "kHasOutGrad": self.has_out_grad,
        } | constants
        scoring = formulas.scoring if formulas else "opweld::attention::SoftCap"
        rate = formulas.dropout_rate if formulas else "0" if self.cache else "p.dropout_p"
        members = {name: self.names[name] for name in _BY_TOKEN[1:3]}
        members |= {name: self.member(name) for name in self.names if name in ("out", "out_grad")}
        return (
            *(
                f"static constexpr {value.__class__.__name__} {name} = {str(value).lower()};"
                for name, value in constants.items()
            ),
            f"template <class P, class A> using Scoring = {scoring}<P, A>;",
            f"static double dropout_rate(const auto& p) {{ return {rate}; }}",
            *(
                f"static auto& {a}_of(const auto& p) {{ return p.{b}; }}"
                for a, b in members.items()
            ),
        )

    def member(self, name: str) -> str:
        """The output or its gradient, in the op's C++ parameters."""
        if not self.formulas:
            return self.names[name]
        return self.formulas.members[name == "out_grad"]

    def reserve(self, size: int) -> int:
        """The offset of this many more bytes of scratch memory."""
        offset = self.scratch_bytes
        self.scratch_bytes += cdiv(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return offset

    def schedule(self, heads: int, tiles: int, rows_reread: int) -> Arguments:
        """The order of `tiles` blocks for each of `heads`."""
        head_bytes = max(rows_reread * (self.width + self.value_width) * self.dtype.itemsize, 1)
        section = min(max(_SECTION_BYTES // head_bytes, 1), heads) if self.is_uneven else 1
        opening = heads % section
        return {
            "opening": Divisor(opening),
            "opening_tiles": opening * tiles,
            "section": Divisor(section),
            "section_tiles": Divisor(section * tiles),
        }


def _fits(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return len(merge_axes(sizes, strides)) <= MAX_ROW_AXES


def _unzip(pairs: Iterable[tuple[int, int]]) -> tuple[list[int], list[int]]:
    listed = list(pairs)
    return [a for a, _ in listed], [b for _, b in listed]
