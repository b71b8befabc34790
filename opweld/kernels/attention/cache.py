"""Keys and values that lie in a cache, of which each sequence has a length. See `cache.cuh`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...runtime.arguments import Divisor
from ...runtime.plan import Call, Launch, Operand

_CHECKING_THREADS = 256


class Cache:
    """It is `key_cache` and `value_cache`, in pages or not, or both as one `cache_kv`."""

    def __init__(self, call: Call) -> None:
        self._call, inputs = call, call.inputs
        self.is_stacked, self.table = "cache_kv" in inputs, inputs.get("block_table")
        self.names = {
            name: "cache_kv" if self.is_stacked else f"{name}_cache" for name in ("key", "value")
        }
        """The input that holds each."""
        keys = inputs[self.names["key"]]
        self._page_size = keys.shape[3 if self.is_stacked else 1]
        self.slots = self._page_size * (self.table.shape[1] if self.table else 1)
        if mask := inputs.get("attn_mask"):
            self.slots = min(self.slots, mask.shape[-1])

    def by_head(self, role: str, given: Operand) -> list[tuple[int, int]]:
        """The (size, stride) of its sequences, heads, rows and columns."""
        axes = [*zip(given.shape, given.strides, strict=True)]
        if role not in self.names:
            return [axes[0], axes[2], axes[1], axes[3]]
        batch, heads, rows, columns = axes[1:] if self.is_stacked else self.by_head("", given)
        batch = (self.table.shape[0], 0) if self.table else batch
        return [batch, heads, (self.slots, rows[1]), columns]

    def outer_stride(self, role: str) -> int:
        """From one page to the next, or from the keys to the values."""
        given = self._call.inputs[self.names[role]]
        return given.strides[0] if (self.table or self.is_stacked) and given.shape[0] > 1 else 0

    def begin(self, reserve: Callable[[int], int]) -> tuple[dict[str, Any], list[Launch]]:
        batch, _, heads, _ = self._call.inputs["query"].shape
        found = {
            "heads": Divisor(heads),
            "length_stride": self._call.inputs["lengths"].strides[0],
            "key_stride": self.outer_stride("key"),
            "value_stride": self.outer_stride("value"),
        }
        if not self.table:
            return found, []
        found |= {
            "pages": self._call.inputs["key_cache"].shape[0],
            "page_size": self._page_size,
            "table_row": self.table.strides[0],
            "table_column": self.table.strides[1],
            "lengths_offset": reserve(4 * batch),
        }
        return found, [Launch("check_pages", batch, _CHECKING_THREADS)]
