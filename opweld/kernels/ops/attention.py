"""`scaled_dot_product_attention` and `varlen_attention`, on the kit's kernels and reference."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...runtime.cpu import as_given
from ...runtime.plan import Call, NeedsCopy, Plan, Unsupported
from .. import attention
from ..arrays import Floats
from ..attention import Attention, Band, Settings


def settings_of(attributes: Mapping[str, Any]) -> Settings:
    """`varlen_attention` always groups its heads, and aligns its masks bottom right."""
    left, right = (None if side < 0 else side for side in attributes["window"] or (-1, -1))
    bottom_right = attributes.get("causal_align") != "top_left"
    return Settings(
        attributes["scale"],
        attributes.get("enable_gqa", True),
        Band(left, 0 if attributes["is_causal"] else right, bottom_right),
        attributes["softcap"],
        attributes["deterministic"],
    )


def plan(call: Call) -> Plan | NeedsCopy | Unsupported:
    return attention.plan(call, settings_of(call.attributes))


def _call(query: Floats, key: Floats, value: Floats, **others: Any) -> Attention:
    return Attention(
        query,
        key,
        value,
        settings_of(others),
        attn_mask=others.get("attn_mask"),
        sinks=others["sinks"],
        rng=others["rng"],
        dropout_rate=others["dropout_p"],
        packed_in=others.get("packed_in"),
    )


@as_given("attn_mask")
def forward(**arguments: Any) -> dict[str, Floats]:
    found = _call(**arguments).forward()
    return found | {"lse": found["row_max"] + np.log(found["row_sum"])}


@as_given("attn_mask")
def backward(
    out: Floats,
    out_grad: Floats | None,
    lse_grad: Floats | None,
    needs: Collection[str],
    **others: Any,
) -> dict[str, Floats]:
    return _call(**others).backward(out, out_grad, needs, lse_grad)


def _sequences(
    query: Floats,
    key: Floats,
    value: Floats,
    cu_seqlens_q: NDArray[np.int32],
    cu_seqlens_k: NDArray[np.int32],
    **others: Any,
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """The queries and the keys of each, and the arguments of its call.

    The rows before the first offset, and those after the last, are two more, which see nothing.
    """
    spans = []
    for name, offsets, rows in (("q", cu_seqlens_q, query), ("k", cu_seqlens_k, key)):
        ends = [0, *offsets.tolist(), len(rows)]
        if ends != sorted(ends):
            raise ValueError(
                f"varlen_attention: `cu_seqlens_{name}` must never fall, and lie from 0 to the "
                f"{len(rows)} tokens, got {np.array2string(offsets, separator=', ', threshold=20)}"
            )
        spans.append([slice(*pair) for pair in pairwise(ends)])
    spans[1][0] = spans[1][-1] = slice(0)
    for index, (rows, keys) in enumerate(zip(*spans, strict=True)):
        if index and rows.start == rows.stop:
            continue
        tensors = {"query": query[rows], "key": key[keys], "value": value[keys]}
        tensors = {name: tensor.swapaxes(0, 1) for name, tensor in tensors.items()}
        yield rows, keys, others | tensors | {"packed_in": (index * query.shape[1], len(query))}


def varlen_forward(**arguments: Any) -> dict[str, Floats]:
    parts = [forward(**given) for _, _, given in _sequences(**arguments)]
    joined = {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}
    return joined | {"out": joined["out"].swapaxes(0, 1)}


def varlen_backward(
    out: Floats,
    out_grad: Floats | None,
    lse_grad: Floats | None,
    needs: Collection[str],
    **others: Any,
) -> dict[str, Floats]:
    totals = {name: np.zeros_like(others[name]) for name in needs}
    for rows, keys, given in _sequences(**others):
        own_grad = None if out_grad is None else out_grad[rows].swapaxes(0, 1)
        own_lse_grad = None if lse_grad is None else lse_grad[:, rows]
        found = backward(out[rows].swapaxes(0, 1), own_grad, own_lse_grad, needs, **given)
        for name, total in totals.items():
            if name == "sinks":
                total += found["sinks_grad"]
            else:
                total[rows if name == "query" else keys] = found[f"{name}_grad"].swapaxes(0, 1)
    return {f"{name}_grad": total for name, total in totals.items()}
