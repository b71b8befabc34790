"""A tiny random model of any type that transformers knows, made by shrinking its default config."""

import copy
import importlib
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 256
MOST_PARAMETERS = 60_000_000

SHAPES = [(64, 4, 16), (256, 2, None), (128, 2, 64), (None, None, None)]
"""The width, the heads and a head's width to try, in turn. None leaves the default."""

_WIDTH = (
    r"(\w+_)?(hidden_size|hidden_dim|embed_dim|d_model)(_global)?|n_embd|dim|emb_dim|"
    r"embedding_(size|dim)|projection_dim|output_dim|pooler_output_size|output_proj_dims"
)
_HEADS = r"(\w+_)?(attention_heads|n_heads?|num_heads)"
_KEY_HEADS = r"(\w+_)?(key_value_heads|kv_heads|query_groups|attention_groups)"
_DEPTH = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth|layers"
_EACH = "layer|_types$"
_SMALLER = {
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|feedforward\w*)\w*": 64,
    r"d_ff|dff|d_inner|mlp_dim|\w+_lora_rank": 64,
    r"\w*vocab(_size\w*)?": VOCABULARY,
    r"(moe_)?(num|n)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|index_topk_blocks|index_block_size": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|index_local_blocks": 1,
    r"index_topk|indexer_budget|num_queries|num_query_tokens|mm_tokens_per_image": 4,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
    r"max_position_embeddings|n_positions": 1024,
    r"num_kv_shared_layers": 0,
    r"max_source_positions": 32,
}
_MISSING = {
    "head_dim": 16,
    "default_language": "en_XX",
    "image_token_index": 199,
    "mlp_layer_types": ["dense"] * 3,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 64,
    "prediction_length": 4,
    "top_k_experts": 2,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 200},
}
"""Settings that some default configs leave at None, although their models need them."""

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
_DETR = {"backbone_config": _RESNET | {"out_indices": [2, 3, 4]}}
_GIVEN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "conditional_detr": _DETR,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deformable_detr": _DETR,
    "detr": _DETR,
    "falcon_h1": _MAMBA,
    "glm5_next_text": {"index_kpool": 2},
    "gpt_neo": {"attention_types": [[["global"], 3]]},
    "granitemoehybrid": _MAMBA | _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "full_attention"]},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "num_quantizers": 2},
    "nemotron_h": {"n_groups": 1, "mamba_num_heads": 8, "mamba_head_dim": 16},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "table-transformer": _DETR,
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}
"""Settings that the rules above would leave at odds with the others."""
_HEADS_FIRST = [
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MULTIMODAL_LM",
]


def model_classes(model_type):
    """The classes with a head that generates, and the plain one, that take this type's config."""
    config = transformers.CONFIG_MAPPING[model_type]
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _HEADS_FIRST]
    names = [table[model_type] for table in tables if model_type in table]
    names = names or [modeling_auto.MODEL_MAPPING_NAMES.get(model_type)]
    found = [getattr(transformers, name, None) for name in names if isinstance(name, str)]
    found = [each for each in found if getattr(each, "config_class", None) is config]
    if found:
        return list(dict.fromkeys(found))
    module = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    return [
        each
        for each in vars(module).values()
        if getattr(each, "config_class", None) is config and "forward" in vars(each)
    ][:1]


def shrink(config, shape, options, tokens=None):
    """A small config like this one, with those of the `options` that it has."""
    tokens = {} if tokens is None else tokens
    width, heads, head_width = shape
    fields = inspect.signature(type(config)).parameters
    values = {name: value for name, value in vars(config).items() if name in fields}
    plain = vars(type(config)())
    depth = getattr(config, "num_hidden_layers", None)
    layers = _layers_to_keep(values, depth) if isinstance(depth, int) else [0, 1]
    # A backbone's owner reads its layers by their numbers, so it keeps them all.
    is_backbone = "_out_indices" in vars(config)
    changes = {"out_indices": config.out_indices} if is_backbone else {}
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrink(value, shape, options, tokens)
        elif name in options:
            changes[name] = options[name]
        elif re.search(r"token_(id|index)$", name) and isinstance(value, int | list):
            value = value[0] if isinstance(value, list) else value
            changes[name] = value if value < 3 else tokens.setdefault(value, 200 + len(tokens))
        elif name == "kv_source_layers":
            changes[name] = [min(layer, len(layers) - 2) for layer in range(len(layers))]
        elif name == "pad_token_id":
            changes[name] = 0
        elif name in ("vision_feature_layer", "word_timestamp_layer") and value is not None:
            changes[name] = [1] * len(value) if isinstance(value, list | tuple) else 1
        elif value is None and name in _MISSING and (shape[0] == 64 or name != "head_dim"):
            changes[name] = _MISSING[name]
        elif isinstance(value, list) and len(value) == depth and name == "intermediate_size":
            changes[name] = 64
        elif isinstance(value, list | tuple) and len(value) == depth and re.search(_EACH, name):
            changes[name] = [value[layer] for layer in layers]
        elif fields[name].default is None and value == plain.get(name):
            continue  # The config works this out from the others.
        elif type(value) is not int:
            changes[name] = value
        elif re.fullmatch(_DEPTH, name) and not is_backbone:
            changes[name] = len(layers) if value == depth else min(value, 2)
        elif re.fullmatch(_WIDTH, name):
            changes[name] = width or value
        elif re.fullmatch(_KEY_HEADS, name) and heads:
            grouped = value != values.get("num_attention_heads")
            changes[name] = heads // 2 if grouped else heads
        elif re.fullmatch(_HEADS, name):
            changes[name] = heads or value
        elif name in ("head_dim", "d_kv", "rotary_dim"):
            changes[name] = head_width or value
        elif name == "image_size" and isinstance(values.get("patch_size"), int) and width:
            changes[name] = 4 * values["patch_size"]
        else:
            limits = [most for rule, most in _SMALLER.items() if re.fullmatch(rule, name)]
            changes[name] = min([value, *limits])
    return type(config)(**copy.deepcopy(changes | _GIVEN.get(config.model_type, {})))


def _layers_to_keep(values, depth):
    """The first layers, the last, and one of each kind."""
    lists = [each for each in values.values() if isinstance(each, list) and len(each) == depth]
    kinds = list(zip(*(each for each in lists if each and isinstance(each[0], str)), strict=True))
    kept = {0, 1, depth - 1, *(kinds.index(kind) for kind in kinds)}
    if len(set(kinds)) > 1:
        kept.add(depth - 2)
    return sorted(layer for layer in kept if 0 <= layer < depth)


def load(cls, config, implementation):
    config = copy.deepcopy(config)
    return cls._from_config(config, attn_implementation=implementation, dtype=torch.float32)


def build(cls, config, implementation):
    """The same weights for any implementation, and large enough for a wrong mask to show."""
    torch.manual_seed(0)
    model = load(cls, config, implementation)
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.ndim > 1 and weight.numel():
                inputs = weight.shape[-1] if weight.ndim < 3 else weight[0].numel()
                weight.normal_(std=inputs**-0.5)
            elif weight.is_floating_point() and weight.numel() and weight.abs().max() < 0.2:
                weight.uniform_(0.1, 0.4)  # A gate or a layer's scale would shut attention off.
    return model.eval()


def is_small(cls, config):
    with torch.device("meta"):
        model = load(cls, config, "eager")
    return sum(each.numel() for each in (*model.parameters(), *model.buffers())) < MOST_PARAMETERS
