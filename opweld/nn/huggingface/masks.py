"""Masks that a model sees as those of "eager", and that the op gets in their smallest form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...runtime.frameworks.torch import internals
from .patterns import Causal, causal_pattern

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
    pattern: Causal
    """What else hides keys in a causal mask."""
    offsets: Tensor | None
    """Where each of its documents starts, counted through the whole batch."""
    built: Tensor | None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.contiguous:  # `generate` asks this of a static cache's masks.
            return args[0]
        if function not in _DESCRIBING:
            args, kwargs = internals.tree_map_only(cls, cls.whole, (args, kwargs))
        with internals.without_subclass_overrides():
            return function(*args, **(kwargs or {}))

    def whole(self) -> Tensor:
        if self.built is None:
            self.built = _additive(self, self.keep, self.causal_keys, self.pattern)
        return self.built

    def describes(self, queries: int, keys: int) -> bool:
        """Whether the fields above say all that the mask does, for scores of this size."""
        built = self.built
        # A mask that was only read stays small, so that a checkpointed layer saves the same tensors
        # when it is run again. The count of writes cannot be traced, and inference keeps none.
        written = built is not None and (
            torch.compiler.is_compiling() or built.is_inference() or built._version > 0
        )
        return not written and self.shape[2:] == (queries, keys)


def make_mask(**given: Any) -> Tensor | None:
    """None only where "eager" has none, which is never for a causal mask."""
    length, (causal_keys, pattern) = given["q_length"], _causal(given) or (None, Causal())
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
        return _additive(blank, keep, causal_keys, pattern)
    mask = blank.as_subclass(Mask)
    mask.keep, mask.causal_keys, mask.pattern, mask.built = keep, causal_keys, pattern, None
    mask.offsets = None if pattern.documents is None else _starts(pattern.documents)
    return mask


def _booleans(given: dict[str, Any], **changes: Any) -> Any:
    return masking_utils.sdpa_mask(**given | changes | {"allow_is_causal_skip": False})


def _causal(given: dict[str, Any]) -> tuple[int, Causal] | None:
    """How many keys lie up to the last query, and the pattern, if the mask is a causal one."""
    start, length = given.get("q_offset", 0), given["q_length"]
    if isinstance(start, Tensor) or (pattern := causal_pattern(given)) is None:
        return None
    keys = start + length - given.get("kv_offset", 0)
    if (documents := pattern.documents) is not None:
        # Finding them has waited for the device already.
        is_whole = documents.shape == (given["batch_size"], given["kv_length"]) and not start
        fits = is_whole and _can_be_read(documents) and given.get("attention_mask") is None
    else:
        # transformers forbids the skip for the steps of a static cache, which keep their shapes.
        fits = given.get("allow_is_causal_skip", True)
    return (keys, pattern) if fits and length <= keys <= given["kv_length"] else None


def _padding(given: dict[str, Any], keys: int) -> Tensor | None:
    """The last query's row of a causal mask, or None if it hides nothing."""
    padding, length = given.get("attention_mask"), given["q_length"]
    end = given.get("q_offset", 0) + length
    # Reading the padding waits for the device, so it is done only where "sdpa" does it too.
    if padding is None or (length in (1, keys) and _is_full(padding, end)):
        return None
    row = {"q_length": 1, "q_offset": end - 1, "mask_function": masking_utils.causal_mask_function}
    return _booleans(given, **row)[..., :keys]


def _can_be_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _starts(documents: Tensor) -> Tensor:
    is_first = documents.diff(prepend=documents[:, :1] - 1) != 0
    return is_first.flatten().nonzero()[:, 0].int()


def _is_full(padding: Tensor, length: int) -> bool:
    return _can_be_read(padding) and padding.shape[-1] >= length and bool(padding[:, :length].all())


def _additive(
    like: Tensor, keep: Tensor | None, causal_keys: int | None, pattern: Causal
) -> Tensor:
    shape, device = like.shape, like.device
    if causal_keys is not None:
        last_seen = torch.arange(causal_keys - shape[2], causal_keys, device=device)
        behind = last_seen[:, None] - torch.arange(causal_keys, device=device)
        causal = (behind >= 0) & (behind < (pattern.window or causal_keys))
        if (documents := pattern.documents) is not None:
            causal = causal & (documents[:, None, :, None] == documents[:, None, None, :])
        keep = causal if keep is None else causal & keep
        keep = torch.nn.functional.pad(keep, (0, shape[3] - causal_keys))
    assert keep is not None
    zero = torch.zeros((), dtype=like.dtype, device=device)
    return torch.where(keep.expand(shape), zero, torch.finfo(like.dtype).min)
