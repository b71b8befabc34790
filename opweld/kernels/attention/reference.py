"""Attention in NumPy, a few rows of scores at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime.plan import contiguous_strides
from ...runtime.random import RandomState
from ..arrays import Floats
from . import dropout
from .heads import Heads
from .indexed import Indexed
from .settings import Settings

_PIECE_ELEMENTS = 1 << 20

Terms = list[tuple[str, Any, tuple[Any, ...]]]
"""For each read of an input: its name, its share of the gradient, and its indices."""


class _Piece(NamedTuple):
    """Some rows of some heads, over the keys that those rows may see."""

    heads: slice
    rows: slice
    keys: slice
    query: Floats
    key: Floats
    value: Floats
    products: Floats
    """They are scaled, and kept only if there is a score function."""
    row_max: Floats
    row_sum: Floats
    weights: Floats
    """The softmax."""
    keep: NDArray[np.bool_] | None


@dataclass
class Attention:
    """One call. The formulas take `b`, `h`, `i` and `j` as arrays that broadcast together."""

    query: Floats
    key: Floats
    value: Floats
    settings: Settings
    _: KW_ONLY
    attn_mask: NDArray[Any] | None = None
    sinks: Floats | None = None
    rng: RandomState | None = None
    dropout_rate: float = 0
    packed_in: tuple[int, int] | None = None
    """For dropout in one of several sequences: its first head, and the queries of them all."""
    indexed: Mapping[str, Indexed] = field(default_factory=dict)
    score: Callable[..., Any] | None = None
    mask: Callable[..., Any] | None = None
    score_gradients: Callable[..., tuple[Any, Terms]] | None = None
    """From the arguments of `score` and its gradient to that of `s`, and those of the inputs."""

    def __post_init__(self) -> None:
        shapes = self.query.shape, self.key.shape, self.value.shape
        self.heads = Heads.of(*shapes, self.settings.grouped)
        self._queries, self._keys = self.query.shape[-2], self.key.shape[-2]
        self._scale = self.settings.scale_for(self.query.shape[-1])
        self._lower, self._upper = self.settings.band.diagonals(self._queries, self._keys)
        if cap := self.settings.softcap:
            self.score = lambda s, *_: cap * np.tanh(s / cap)
            self.score_gradients = lambda s, *rest: (rest[-1] * (1 - np.tanh(s / cap) ** 2), [])

    def forward(self, out: str = "out", statistics: bool = True) -> dict[str, Floats]:
        width, shape = self.value.shape[-1], (self.heads.count, self._queries)
        result, row_max, row_sum = (np.empty((*shape, n), self.query.dtype) for n in (width, 1, 1))
        for piece in self._pieces():
            at = piece.heads, piece.rows
            result[at] = self._dropped(piece.weights, piece) @ piece.value
            row_max[at], row_sum[at] = piece.row_max, piece.row_sum
        rows = (*self.heads.shape, self._queries)
        found = {"row_max": row_max.reshape(rows), "row_sum": row_sum.reshape(rows)}
        return {out: result.reshape(*rows, width), **(found if statistics else {})}

    def backward(
        self, out: Floats, out_grad: Floats | None, needs: Collection[str], lse_grad: Any = None
    ) -> dict[str, Floats]:
        own = {name: getattr(self, name) for name in needs if name not in self.indexed}
        shapes = {name: x.shape + (1, 1) * (name == "sinks") for name, x in own.items()}
        sums = {name: _Sum(self, shape, self.query.dtype) for name, shape in shapes.items()}
        further = {
            name: np.zeros(np.shape(self.indexed[name].tensor))  # type: ignore[arg-type]
            for name in needs
            if name not in own
        }
        out, out_grad = _flat(out), _flat(np.zeros_like(out) if out_grad is None else out_grad)
        for piece in self._pieces():
            heads, rows = at = piece.heads, piece.rows
            delta = (out_grad[at] * out[at]).sum(axis=-1, keepdims=True)
            if lse_grad is not None:
                delta -= np.where(piece.row_sum == 0, 0, _flat(lse_grad[..., None])[at])
            if "sinks" in sums:
                weight = np.exp(self._sinks[heads] - piece.row_max) / piece.row_sum
                sums["sinks"].add(heads, rows, np.where(piece.row_sum == 0, 0, -weight * delta))
            if "value" in sums:
                dropped = self._dropped(piece.weights, piece)
                sums["value"].add(heads, piece.keys, dropped.mT @ out_grad[at])
            grad = self._dropped(out_grad[at] @ piece.value.mT, piece)
            grad -= delta
            grad *= piece.weights
            if "attn_mask" in sums:
                sums["attn_mask"].add(heads, rows, grad, piece.keys)
            grad = self._through_score(piece, grad, further)
            if "query" in sums:
                sums["query"].add(heads, rows, grad @ piece.key * self._scale)
            if "key" in sums:
                sums["key"].add(heads, piece.keys, grad.mT @ piece.query * self._scale)
        totals = {name: total.total.reshape(own[name].shape) for name, total in sums.items()}
        return {f"{name}_grad": total for name, total in (totals | further).items()}

    def owners(self, shape: tuple[int, ...]) -> NDArray[np.intp]:
        """For each head, which of the matrices of a tensor of this shape it reads."""
        steps = self.heads.strides(shape[:-2], contiguous_strides(shape[:-2]))
        return np.dot(
            steps, np.indices(self.heads.sizes).reshape(len(steps), self.heads.count)
        ).astype(np.intp)

    @cached_property
    def _sinks(self) -> Floats:
        assert self.sinks is not None
        return np.broadcast_to(self.sinks, self.heads.shape).reshape(-1, 1, 1)

    def _through_score(self, piece: _Piece, grad: Floats, further: Mapping[str, Any]) -> Floats:
        """A hidden score's slope may be anything, so a zero is kept apart from it."""
        if self.score_gradients is None:
            return grad
        passed, terms = self.score_gradients(piece.products, *self._places(*piece[:3]), grad)
        for name, term, indices in terms:
            if name in further:
                self.indexed[name].add(further[name], np.where(grad == 0, 0, term), *indices)
        return np.where(grad == 0, 0, passed)

    def _places(self, heads: slice, rows: slice, keys: slice) -> tuple[Any, ...]:
        flat, i, j = np.ogrid[heads, rows, keys]
        return *np.divmod(flat, (1, *self.heads.shape)[-1]), i, j

    def _dropped(self, values: Floats, piece: _Piece) -> Floats:
        if piece.keep is None:
            return values
        gain = 1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0
        return np.where(piece.keep, values * gain, 0)

    def _pieces(self) -> Iterator[_Piece]:
        inputs = self.query, self.key, self.value
        matrices = [(_flat(tensor), self.owners(tensor.shape)) for tensor in inputs]
        width = max(tensor.shape[-1] for tensor in inputs)
        span = min(self._keys, self._upper - self._lower + 1024)
        row_step = max(1, _PIECE_ELEMENTS // (max(span, 1) * dropout.BLOCK)) * dropout.BLOCK
        head_elements = (self._queries + width + 1) * (self._keys + width + 1)
        for heads, rows in itertools.product(
            _slices(self.heads.count, max(1, _PIECE_ELEMENTS // head_elements)),
            _slices(self._queries, row_step),
        ):
            end = min(max(rows.stop + self._upper, 0), self._keys)
            keys = slice(min(max(rows.start + self._lower, 0), end), end)
            spans = zip(matrices, (rows, keys, keys), strict=True)
            tensors = (flat[at[heads], span] for (flat, at), span in spans)
            yield self._piece(heads, rows, keys, *tensors)

    def _piece(
        self, heads: slice, rows: slice, keys: slice, query: Floats, key: Floats, value: Floats
    ) -> _Piece:
        mask, places = self._mask_of(heads, rows, keys), self._places(heads, rows, keys)
        hidden = None if mask is None else ~mask if mask.dtype == np.bool_ else mask == -np.inf
        if hidden is not None:
            padding = hidden.all(axis=1)  # It may hold anything, and 0 * NaN is not 0.
            key[padding], value[padding] = 0, 0
        products = scores = query @ key.mT
        scores *= self._scale
        if self.score:
            scores = np.broadcast_to(self.score(products, *places), scores.shape).astype(key.dtype)
        if mask is not None and mask.dtype != np.bool_:
            scores += mask.astype(scores.dtype, copy=False)
        if hidden is not None:
            np.copyto(scores, -np.inf, where=hidden)
        if self.mask:
            np.copyto(scores, -np.inf, where=np.logical_not(self.mask(*places)))
        *_, i, j = places
        if self.settings.band.left is not None:
            np.copyto(scores, -np.inf, where=j < i + self._lower)
        if self.settings.band.right is not None:
            np.copyto(scores, -np.inf, where=j > i + self._upper)
        row_max = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        if self.sinks is not None:
            row_max = np.maximum(row_max, self._sinks[heads])
        scores -= (base := np.where(row_max == -np.inf, 0, row_max))
        weights = np.exp(scores, out=scores)
        row_sum = weights.sum(axis=-1, keepdims=True)
        if self.sinks is not None:
            row_sum += np.exp(self._sinks[heads] - base)
        weights /= np.where(row_sum == 0, 1, row_sum)
        keep = self._keep(heads, rows, keys)
        return _Piece(
            heads, rows, keys, query, key, value, products, row_max, row_sum, weights, keep
        )

    def _mask_of(self, heads: slice, rows: slice, keys: slice) -> NDArray[Any] | None:
        if self.attn_mask is None:
            return None
        leading = (1, *self.heads.shape)  # With an axis in front, there is always one to index.
        at: Any = np.unravel_index(np.arange(heads.start, heads.stop), leading)
        mask = np.broadcast_to(self.attn_mask, (*leading, self._queries, self._keys))
        return mask[(*at, rows, keys)]

    def _keep(self, heads: slice, rows: slice, keys: slice) -> NDArray[np.bool_] | None:
        if self.rng is None:
            return None
        first, queries = self.packed_in or (0, self._queries)
        spans = range(first + heads.start, first + heads.stop), range(rows.start, rows.stop)
        return dropout.keep_mask(self.rng, self.dropout_rate, *spans, queries, keys.stop)[..., keys]


class _Sum:
    """An input's gradient, summed over whatever the input is broadcast along."""

    def __init__(self, attention: Attention, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.total = np.zeros(shape, dtype)
        self._matrices = _flat(np.atleast_2d(self.total))
        self._owners = attention.owners(shape)

    def add(self, heads: slice, rows: slice, terms: Floats, columns: slice = slice(None)) -> None:
        _, height, width = self._matrices.shape
        if height == 1:
            terms, rows = terms.sum(axis=1, keepdims=True, dtype=np.float64), slice(1)
        if width == 1:
            terms, columns = terms.sum(axis=2, keepdims=True), slice(1)
        part, owners = self._matrices[:, rows, columns], self._owners[heads]
        if len(self._matrices) == len(self._owners):
            part[heads] += terms
        else:
            for owner, term in zip(owners, terms, strict=True):
                part[owner] += term


def _flat(tensor: Floats) -> Floats:
    return tensor.reshape(int(np.prod(tensor.shape[:-2])), *tensor.shape[-2:])


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
