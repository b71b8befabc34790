"""Cut a block's full weights into one rank's share. This is `opweld.shard`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...primitives import concatenate, split
from ...runtime import cast
from ...runtime.meta import as_dtype
from .paddle_rows import GATES


class _Cut(NamedTuple):
    axis: int
    """It counts from the end."""
    rank: int
    stacked: int = 1
    """How many tensors lie end to end along the axis. Each is cut."""


_OPS = ("fused_attention", "fused_feedforward", "fused_multi_transformer")
_FEEDFORWARD = {
    "linear1_weight": _Cut(-1, 2),
    "linear1_bias": _Cut(-1, 1),
    "linear2_weight": _Cut(-2, 2),
}
_ATTENTION = {
    "qkv_weight": _Cut(-3, 4),
    "qkv_bias": _Cut(-2, 3),
    "linear_weight": _Cut(-2, 2),
    "cache_kv": _Cut(-3, 5),
}
_TRANSPOSED = {"qkv_weight": _Cut(-1, 2, 3), "qkv_bias": _Cut(-1, 1, 3)}


def shard(
    op: Callable[..., Any], arguments: Mapping[str, Any], rank: int, size: int
) -> dict[str, Any]:
    """A block's arguments, or those of `fused_multi_transformer`, for one of `size` ranks.

    `arguments` holds any of the op's, by name, as one process would pass them. Those that go with
    heads or hidden units are cut, into new arrays, and `num_heads` is divided. The rest are
    returned as they are. `shared_mask` is added where the mask's shape no longer tells.
    """
    name = getattr(op, "__name__", repr(op))
    if name not in _OPS:
        raise TypeError(f"shard: `op` must be {' or '.join(_OPS)}, got {name}")
    if not 0 <= cast.to_int("shard", "rank", rank) < cast.to_int("shard", "size", size):
        raise ValueError(f"shard: requires 0 <= rank < size, got `rank` = {rank}, `size` = {size}")
    declared = vars(op)["op"]
    for key in arguments:
        if key not in (*declared.inputs, *declared.attributes, "generator"):
            raise TypeError(f"shard: `{key}` is not an argument of {name}")
    if name == "fused_multi_transformer":
        return {**arguments, **_layers(arguments, rank, size)}
    result = dict(arguments)
    cuts = dict(_FEEDFORWARD if name == "fused_feedforward" else _ATTENTION)
    heads = arguments.get("num_heads", -1)
    if arguments.get("transpose_qkv_wb"):
        if heads < 1:
            raise ValueError("shard: `transpose_qkv_wb` needs `num_heads`, the count on all ranks")
        cuts |= _TRANSPOSED
    if heads > 0:
        if heads % size:
            raise ValueError(f"shard: `num_heads` = {heads} cannot be divided among {size} ranks")
        result["num_heads"] = heads // size
    mask = arguments.get("attn_mask")
    if mask is not None and mask.ndim >= 3 and mask.shape[-3] != 1:
        cuts["attn_mask"] = _Cut(-3, mask.ndim)
    for key, cut in cuts.items():
        if arguments.get(key) is not None:
            result[key] = _share(key, arguments[key], cut, rank, size)
    if mask is not None and _may_be_ambiguous(result):
        result["shared_mask"] = "attn_mask" not in cuts
    return result


def _layers(arguments: Mapping[str, Any], rank: int, size: int) -> dict[str, Any]:
    """The arguments of `fused_multi_transformer` that change."""
    key_heads, found = arguments.get("gqa_group_size", -1), dict[str, Any]()
    halves = 2 if arguments.get("activation") in GATES else 1
    heads = -3 if arguments.get("trans_qkvw", True) else -2
    cuts = {
        "qkv_weights": _Cut(heads, 3 if key_heads > 0 else 4),
        "qkv_biases": _Cut(-2, 2 if key_heads > 0 else 3),
        "linear_weights": _Cut(-2, 2),
        "ffn1_weights": _Cut(-1, 2, halves),
        "ffn1_biases": _Cut(-1, 1, halves),
        "ffn2_weights": _Cut(-2, 2),
        "cache_kvs": _Cut(-3, 5),
    }
    if key_heads > 0:
        if key_heads % size:
            raise ValueError(
                f"shard: `gqa_group_size` = {key_heads} cannot be divided among {size} ranks"
            )
        found["gqa_group_size"] = key_heads // size
    for name, cut in cuts.items():
        if arguments.get(name) is not None:
            grouped = key_heads if name.startswith("qkv") else 0
            entries = enumerate(arguments[name])
            found[name] = [_share(f"{name}[{i}]", x, cut, rank, size, grouped) for i, x in entries]
    mask = arguments.get("attn_mask")
    if mask is not None and mask.ndim == 4 and mask.shape[1] != 1:
        found["attn_mask"] = _share("attn_mask", mask, _Cut(-3, 4), rank, size)
    return found


def _may_be_ambiguous(share: Mapping[str, Any]) -> bool:
    """Whether a head axis of 1 in an additive mask could be this rank's head, or every head."""
    mask, weight = share["attn_mask"], share.get("qkv_weight")
    heads = 1 if weight is None else weight.shape[1]
    if share.get("transpose_qkv_wb"):
        heads = share["num_heads"]
    is_additive = as_dtype(mask.dtype) != "bool"
    return is_additive and mask.ndim >= 3 and mask.shape[-3] == heads == 1


def _share(name: str, x: Any, cut: _Cut, rank: int, size: int, key_heads: int = 0) -> Any:
    """With `key_heads`, the axis ends in that many heads of keys, and as many of values."""
    shape = list(x.shape)
    if x.ndim != cut.rank:
        hint = "; pass `transpose_qkv_wb` if it is transposed" if name in _TRANSPOSED else ""
        raise ValueError(f"shard: `{name}` must have rank {cut.rank}, got shape {shape}{hint}")
    if shape[cut.axis] % (cut.stacked * size):
        raise ValueError(
            f"shard: axis {cut.axis + x.ndim} of `{name}`, shape {shape}, "
            f"cannot be divided among {size} ranks"
        )
    if key_heads > 0:
        heads = split(x, shape[cut.axis], cut.axis)
        kinds = heads[: -2 * key_heads], heads[-2 * key_heads : -key_heads], heads[-key_heads:]
        own = (kind[rank * len(kind) // size : (rank + 1) * len(kind) // size] for kind in kinds)
        return concatenate([head for kind in own for head in kind], cut.axis)
    return concatenate(split(x, cut.stacked * size, cut.axis)[rank::size], cut.axis)
