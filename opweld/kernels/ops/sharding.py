"""Cut a block's full weights into one rank's share. This is `opweld.shard`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...primitives import concatenate, split
from ...runtime import cast
from ...runtime.meta import as_dtype


class _Cut(NamedTuple):
    axis: int
    """It counts from the end."""
    rank: int
    stacked: int = 1
    """How many tensors lie end to end along the axis. Each is cut."""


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
    """The arguments of `fused_attention` or `fused_feedforward` for one of `size` ranks.

    `arguments` holds any of the op's, by name, as one process would pass them. Those that go with
    heads or hidden units are cut, into new arrays, and `num_heads` is divided. The rest are
    returned as they are. `shared_mask` is added where the mask's shape no longer tells.
    """
    name = getattr(op, "__name__", repr(op))
    if name not in ("fused_attention", "fused_feedforward"):
        raise TypeError(f"shard: `op` must be fused_attention or fused_feedforward, got {name}")
    if not 0 <= cast.to_int("shard", "rank", rank) < cast.to_int("shard", "size", size):
        raise ValueError(f"shard: requires 0 <= rank < size, got `rank` = {rank}, `size` = {size}")
    declared = vars(op)["op"]
    for key in arguments:
        if key not in (*declared.inputs, *declared.attributes, "generator"):
            raise TypeError(f"shard: `{key}` is not an argument of {name}")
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


def _may_be_ambiguous(share: Mapping[str, Any]) -> bool:
    """Whether a head axis of 1 in an additive mask could be this rank's head, or every head."""
    mask, weight = share["attn_mask"], share.get("qkv_weight")
    heads = 1 if weight is None else weight.shape[1]
    if share.get("transpose_qkv_wb"):
        heads = share["num_heads"]
    is_additive = as_dtype(mask.dtype) != "bool"
    return is_additive and mask.ndim >= 3 and mask.shape[-3] == heads == 1


def _share(name: str, x: Any, cut: _Cut, rank: int, size: int) -> Any:
    shape = list(x.shape)
    if x.ndim != cut.rank:
        hint = "; pass `transpose_qkv_wb` if it is transposed" if name.startswith("qkv") else ""
        raise ValueError(f"shard: `{name}` must have rank {cut.rank}, got shape {shape}{hint}")
    if shape[cut.axis] % (cut.stacked * size):
        raise ValueError(
            f"shard: axis {cut.axis + x.ndim} of `{name}`, shape {shape}, "
            f"cannot be divided among {size} ranks"
        )
    return concatenate(split(x, cut.stacked * size, cut.axis)[rank::size], cut.axis)
