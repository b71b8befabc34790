"""`attn_implementation="opweld"` for Hugging Face `transformers`: as "eager", or refused."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from .attention import attend
from .masks import make_mask
from .refusals import NAME, check_model


def register() -> None:
    if "q_length" not in inspect.signature(masking_utils.sdpa_mask).parameters:
        raise ImportError(
            "this release of transformers is too old for opweld: install 5.17 or later"
        )
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)

    # transformers has no hook by which an implementation can turn a model down. Every model calls
    # this method with the name, before it builds its layers and when the name is changed.
    validate = PreTrainedModel.get_correct_attn_implementation
    if getattr(validate, "checks_for_opweld", False):
        return

    @functools.wraps(validate)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        name = validate(model, *args, **kwargs)
        if name == NAME:
            check_model(model)
        return name

    vars(checked)["checks_for_opweld"] = True
    PreTrainedModel.get_correct_attn_implementation = checked
