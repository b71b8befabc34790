"""Masks that a model sees as those of "eager", and that the op gets in their smallest form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

_PROPERTIES = """
    _base device dtype grad is_cuda is_leaf is_mkldnn is_nested is_quantized is_sparse layout ndim
    requires_grad shape
"""
_METHODS = """
    _is_view dim is_conj is_floating_point is_neg size storage_offset stride untyped_storage
"""
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
}
"""What a model or `torch.compile` may ask of a mask without reading it."""


class Mask(Tensor):
    """An additive mask [B, 1, L, S] that is built only if something reads it.

    Some models slice their mask, merge it with another, or add it to scores of their own. They get
    the tensor that "eager" would have given them, so they compute what they would have computed.
    """

    keep: Tensor | None
    """The keys that may be seen, as booleans [B, 1, 1 or L, N]. None keeps all."""
    causal_keys: int | None
    """For a causal mask, the N keys up to the last query. The other S - N are an empty cache."""
    built: Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.contiguous:  # `generate` asks this of a static cache's masks.
            return args[0]
        if function not in _DESCRIBING:
            args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    def whole(self) -> Tensor:
        if self.built is None:
            self.built = _additive(self, self.keep, self.causal_keys)
        return self.built

    def describes(self, queries: int, keys: int) -> bool:
        """Whether `keep` and `causal_keys` say all that the mask does, for scores of this size."""
        built = self.built
        # A mask that was only read stays small, so that a checkpointed layer saves the same tensors
        # when it is run again. The count of writes cannot be traced, and inference keeps none.
        written = built is not None and (
            torch.compiler.is_compiling() or built.is_inference() or built._version > 0
        )
        return not written and self.shape[2:] == (queries, keys)


def make_mask(**given: Any) -> Tensor | None:
    """None only where "eager" has none, which is never for a causal mask."""
    length, causal_keys = given["q_length"], _causal_keys(given)
    if causal_keys is not None:
        keep = _padding(given, causal_keys)
    else:
        function = given.get("mask_function")
        rows = 1 if function is masking_utils.bidirectional_mask_function else length
        keep = _booleans(given, q_length=rows)
        if keep is None:
            return None
    # Code that got at this storage behind the subclass's back would give NaN, not a wrong number.
    blank = torch.full(
        (), torch.nan, dtype=given.get("dtype", torch.float32), device=given.get("device")
    ).expand(given["batch_size"], 1, length, given["kv_length"])
    if type(blank) is not Tensor:  # A fake tensor has no subclass.
        return _additive(blank, keep, causal_keys)
    mask = blank.as_subclass(Mask)
    mask.keep, mask.causal_keys, mask.built = keep, causal_keys, None
    return mask


def _booleans(given: dict[str, Any], **changes: Any) -> Any:
    return masking_utils.sdpa_mask(**given | changes | {"allow_is_causal_skip": False})


def _causal_keys(given: dict[str, Any]) -> int | None:
    """How many keys the last query sees, if the mask is plainly causal and that needs no wait."""
    start, window = given.get("q_offset", 0), given.get("local_size")
    # transformers forbids the skip once a pattern is laid over the causal one, and for the steps of
    # a static cache, whose shapes must not change.
    if not given.get("allow_is_causal_skip", True) or isinstance(start, Tensor):
        return None
    end = start + given["q_length"]
    if window is None:
        causal = masking_utils.causal_mask_function
        plain = given.get("mask_function", causal) is causal
    else:
        plain = end <= window
    keys = end - given.get("kv_offset", 0)
    return keys if plain and given["q_length"] <= keys <= given["kv_length"] else None


def _padding(given: dict[str, Any], keys: int) -> Tensor | None:
    """The last query's row of a causal mask, or None if it hides nothing."""
    padding, length = given.get("attention_mask"), given["q_length"]
    end = given.get("q_offset", 0) + length
    # Reading the padding waits for the device, so it is done only where "sdpa" does it too.
    if padding is None or (length in (1, keys) and _is_full(padding, end)):
        return None
    return _booleans(given, q_length=1, q_offset=end - 1)[..., :keys]


def _is_full(padding: Tensor, length: int) -> bool:
    if torch.compiler.is_compiling() or type(padding) is not Tensor or padding.is_meta:
        return False
    if padding.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return padding.shape[-1] >= length and bool(padding[:, :length].all())


def _additive(like: Tensor, keep: Tensor | None, causal_keys: int | None) -> Tensor:
    shape, device = like.shape, like.device
    if causal_keys is not None:
        last_seen = torch.arange(causal_keys - shape[2], causal_keys, device=device)
        causal = torch.arange(causal_keys, device=device) <= last_seen[:, None]
        keep = causal if keep is None else causal & keep
        keep = torch.nn.functional.pad(keep, (0, shape[3] - causal_keys))
    assert keep is not None
    zero = torch.zeros((), dtype=like.dtype, device=device)
    return torch.where(keep.expand(shape), zero, torch.finfo(like.dtype).min)
