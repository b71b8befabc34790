"""The keywords that attention may ignore. A model hands on to it all that no layer took."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from .refusals import LACKING, lacking, refusal

_REASONS = {
    "The mask says the same.": """
        sliding_window max_length_q max_length_k
    """,
    "The queries and keys have their positions, and the cache is updated, before the call.": """
        cache cache_params cache_position past_key_values position_embeddings position_ids use_cache
    """,
    "These choose what the model returns, or go into its loss.": """
        labels logits_to_keep num_items_in_batch output_hidden_states output_router_logits
        return_dict shift_labels
    """,
    "These are inputs of other layers.": """
        cross_attention_gate decoder_attention_mask decoder_input_ids decoder_inputs_embeds
        decoder_position_ids encoder_attention_mask encoder_hidden_states encoder_outputs
        grid_thw image_attention_mask image_grid_thw image_sizes input_ids input_values
        mm_token_type_ids padding_cache second_per_grid_ts seq_idx token_type_ids use_streaming
    """,
}
HARMLESS = frozenset(name for names in _REASONS.values() for name in names.split())


def check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is None or name in HARMLESS or (name == "output_attentions" and not value):
            continue
        if name in LACKING:
            raise lacking(type(module), name)
        raise refusal(type(module), f"it passes `{name}`, which may change the result")
    if _collects_weights():
        raise lacking(type(module), "output_attentions")


def _collects_weights() -> bool:
    """Some models keep `output_attentions` from their layers, and would return no weights."""
    collector = transformers.utils.output_capturing._active_collector
    outputs = collector.global_var if torch.compiler.is_compiling() else collector.get()
    return outputs is not None and "attentions" in outputs
