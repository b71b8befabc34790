"""Attention in NumPy, a few rows of scores at a time."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....runtime.cpu import as_given
from ....runtime.plan import contiguous_strides
from ....runtime.random import RandomState
from ...arrays import Floats
from . import dropout
from .heads import Heads, default_scale, diagonal

_PIECE_ELEMENTS = 1 << 20


class _Piece(NamedTuple):
    """Some rows of some heads, over the keys up to the last that those rows may see."""

    heads: slice
    rows: slice
    query: Floats
    key: Floats
    value: Floats
    row_max: Floats
    row_sum: Floats
    weights: Floats
    """The softmax."""
    keep: NDArray[np.bool_] | None


class _Attention:
    def __init__(
        self,
        query: Floats,
        key: Floats,
        value: Floats,
        attn_mask: NDArray[Any] | None,
        rng: RandomState | None,
        **attributes: Any,
    ) -> None:
        self.inputs = query, key, value
        self.heads = Heads.of(query.shape, key.shape, value.shape, attributes["enable_gqa"])
        self.queries, self.keys = query.shape[-2], key.shape[-2]
        self.scale = default_scale(attributes["scale"], query.shape[-1])
        self._diagonal = diagonal(
            self.queries, self.keys, attributes["is_causal"], attributes["causal_align"]
        )
        self._rng, self._rate = rng, attributes["dropout_p"]
        # With an axis in front, so that there is always one to index.
        shape = (1, *self.heads.shape, self.queries, self.keys)
        self._mask = None if attn_mask is None else np.broadcast_to(attn_mask, shape)

    def owners(self, shape: tuple[int, ...]) -> NDArray[np.intp]:
        """For each head, which of the matrices of a tensor of this shape it reads."""
        steps = self.heads.strides(shape[:-2], contiguous_strides(shape[:-2]))
        return np.dot(
            steps, np.indices(self.heads.sizes).reshape(len(steps), self.heads.count)
        ).astype(np.intp)

    def dropped(self, values: Floats, piece: _Piece) -> Floats:
        if piece.keep is None:
            return values
        return np.where(piece.keep, values * (1 / (1 - self._rate) if self._rate < 1 else 0), 0)

    def pieces(self) -> Iterator[_Piece]:
        matrices = [(_flat(tensor), self.owners(tensor.shape)) for tensor in self.inputs]
        width = max(tensor.shape[-1] for tensor in self.inputs)
        blocks = max(1, _PIECE_ELEMENTS // (max(self.keys, 1) * dropout.BLOCK))
        row_step = blocks * dropout.BLOCK
        head_step = max(
            1, _PIECE_ELEMENTS // ((self.queries + width + 1) * (self.keys + width + 1))
        )
        for heads, rows in itertools.product(
            _slices(self.heads.count, head_step), _slices(self.queries, row_step)
        ):
            keys = slice(0, min(max(rows.stop + self._diagonal, 0), self.keys))
            spans = zip(matrices, (rows, keys, keys), strict=True)
            yield self._piece(heads, rows, *(flat[at[heads], span] for (flat, at), span in spans))

    def _piece(
        self, heads: slice, rows: slice, query: Floats, key: Floats, value: Floats
    ) -> _Piece:
        keys = key.shape[1]
        scores = query @ key.mT
        scores *= self.scale
        if self._mask is not None:
            at: Any = np.unravel_index(np.arange(heads.start, heads.stop), self._mask.shape[:-2])
            mask = self._mask[(*at, rows, slice(keys))]
            if mask.dtype != np.bool_:
                scores += mask.astype(scores.dtype, copy=False)
            hidden = ~mask if mask.dtype == np.bool_ else mask == -np.inf
            np.copyto(scores, -np.inf, where=hidden)
            padding = hidden.all(axis=1)  # It may hold anything, and 0 * NaN is not 0.
            key[padding], value[padding] = 0, 0
        if (edge := max(rows.start + self._diagonal, 0)) < keys:
            last = np.arange(rows.start, rows.stop)[:, None] + self._diagonal
            np.copyto(scores[..., edge:], -np.inf, where=np.arange(edge, keys) > last)
        row_max = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        scores -= np.where(row_max == -np.inf, 0, row_max)
        weights = np.exp(scores, out=scores)
        row_sum = weights.sum(axis=-1, keepdims=True)
        weights /= np.where(row_sum == 0, 1, row_sum)
        keep = None
        if self._rng is not None:
            spans = range(heads.start, heads.stop), range(rows.start, rows.stop)
            keep = dropout.keep_mask(self._rng, self._rate, *spans, self.queries, keys)
        return _Piece(heads, rows, query, key, value, row_max, row_sum, weights, keep)


@as_given("attn_mask")
def forward(query: Floats, key: Floats, value: Floats, **others: Any) -> tuple[Floats, ...]:
    attention = _Attention(query, key, value, **others)
    widths = (value.shape[-1], 1, 1)
    shape = (attention.heads.count, attention.queries)
    out, row_max, row_sum = (np.empty((*shape, width), query.dtype) for width in widths)
    for piece in attention.pieces():
        at = piece.heads, piece.rows
        out[at] = attention.dropped(piece.weights, piece) @ piece.value
        row_max[at], row_sum[at] = piece.row_max, piece.row_sum
    rows = (*attention.heads.shape, attention.queries)
    return out.reshape(*rows, widths[0]), row_max.reshape(rows), row_sum.reshape(rows)


@as_given("attn_mask")
def backward(
    query: Floats,
    key: Floats,
    value: Floats,
    attn_mask: NDArray[Any] | None,
    out: Floats,
    out_grad: Floats,
    needs: Collection[str],
    **others: Any,
) -> dict[str, Floats]:
    attention = _Attention(query, key, value, attn_mask, **others)
    inputs: dict[str, Any] = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    sums = {name: _Sum(attention, inputs[name].shape, query.dtype) for name in needs}
    out, out_grad = _flat(out), _flat(out_grad)
    for piece in attention.pieces():
        heads, rows = at = piece.heads, piece.rows
        keys = slice(piece.key.shape[1])
        if "value" in sums:
            sums["value"].add(
                heads, keys, attention.dropped(piece.weights, piece).mT @ out_grad[at]
            )
        grad = attention.dropped(out_grad[at] @ piece.value.mT, piece)
        grad -= (out_grad[at] * out[at]).sum(axis=-1, keepdims=True)
        grad *= piece.weights
        if "query" in sums:
            sums["query"].add(heads, rows, grad @ piece.key * attention.scale)
        if "key" in sums:
            sums["key"].add(heads, keys, grad.mT @ piece.query * attention.scale)
        if "attn_mask" in sums:
            sums["attn_mask"].add(heads, rows, grad)
    return {f"{name}_grad": total.total for name, total in sums.items()}


class _Sum:
    """An input's gradient, summed over whatever the input is broadcast along."""

    def __init__(self, attention: _Attention, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.total = np.zeros(shape, dtype)
        self._matrices = _flat(np.atleast_2d(self.total))
        self._owners = attention.owners(shape)

    def add(self, heads: slice, rows: slice, terms: Floats) -> None:
        _, height, width = self._matrices.shape
        if height == 1 and terms.shape[1]:
            terms, rows = terms.sum(axis=1, keepdims=True, dtype=np.float64), slice(1)
        if width == 1:
            terms = terms.sum(axis=2, keepdims=True)
        part, owners = self._matrices[:, rows, : terms.shape[2]], self._owners[heads]
        if len(self._matrices) == len(self._owners):
            part[heads] += terms
        else:
            for owner, term in zip(owners, terms, strict=True):
                part[owner] += term


def _flat(tensor: Floats) -> Floats:
    return tensor.reshape(int(np.prod(tensor.shape[:-2])), *tensor.shape[-2:])


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
