"""Models and calls that a hook which guesses gets wrong without a word."""

import pytest
import tiny_models
import torch
import transformers
from sweep import OP
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import opweld

IDS = torch.randint(3, 30, (2, 11), generator=torch.Generator().manual_seed(0))


def tiny(model_type, **options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {model_type}")
    default = transformers.CONFIG_MAPPING[model_type]()
    config = tiny_models.shrink(default, tiny_models.SHAPES[0], options)
    return tiny_models.model_classes(model_type)[0], config


def pair(model_type, **options):
    return [tiny_models.build(*tiny(model_type, **options), name) for name in ("opweld", "eager")]


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4)


def test_a_decoder_that_does_not_call_itself_causal_does_not_see_the_future():
    models = pair("pegasus_x")
    assert_close(*(each(input_ids=IDS, decoder_input_ids=IDS).logits for each in models))


def test_layers_that_share_keys_and_keep_only_the_last_queries():
    models = pair("gemma4_text", num_kv_shared_layers=2)
    assert_close(*(each(IDS, logits_to_keep=4).logits for each in models))
    options = {"cache_implementation": "static", "disable_compile": True, "max_new_tokens": 3}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(each.generate(IDS, **options).logits for each in models))


def test_a_choice_of_keys_is_honoured():
    ours, theirs = pair("deepseek_v32", index_topk=3)
    want = theirs(IDS).logits
    assert_close(ours(IDS).logits, want)
    assert (pair("deepseek_v32", index_topk=11)[1](IDS).logits - want).abs().max() > 0.1


def test_a_choice_of_keys_needs_no_mask_beside_it():
    query, key, value = torch.randn(3, 1, 2, 3, 8)
    indices = torch.tensor([[[2, -1], [0, -1], [1, 1]]], dtype=torch.int32)
    attend = ALL_ATTENTION_FUNCTIONS["opweld"]
    out, _ = attend(torch.nn.Identity(), query, key, value, None, indices=indices)
    assert_close(out, value.transpose(1, 2)[:, [2, 0, 1]])


def test_a_choice_of_blocks_is_refused():
    cls, config = tiny("minimax_m3_vl_text", index_block_size=2, index_topk_blocks=2)
    layers = transformers.configuration_utils.ALLOWED_LAYER_TYPES
    kind = "indexed_attention" if "indexed_attention" in layers else "minimax_m3_sparse"
    config.layer_types = [kind] * config.num_hidden_layers
    refused = r"cannot serve MiniMax\w+: `block_indices`"
    with pytest.raises(ValueError, match=refused):
        tiny_models.load(cls, config, "opweld")
    model = tiny_models.load(cls, config, "eager")
    model.config._attn_implementation = "opweld"  # This goes round the check at loading.
    with pytest.raises(ValueError, match=refused):
        model(IDS)


def test_a_model_is_judged_by_its_class_whatever_the_class_of_its_config():
    class OwnConfig(transformers.BloomConfig):
        pass

    class OwnModel(transformers.BloomModel):
        pass

    config = OwnConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=2)
    for cls in (transformers.BloomForCausalLM, OwnModel):
        with pytest.raises(ValueError, match=r"BloomAttention does not use .*AttentionInterface"):
            tiny_models.load(cls, config, "opweld")


def flattened(*documents):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": each.tolist()} for each in documents])


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_packed_documents_each_get_their_own_logits(model_type, use_cache, monkeypatch):
    monkeypatch.setattr(OP, None)  # They go to the op that takes no mask.
    ours, theirs = pair(model_type, sliding_window=4)
    documents = IDS[0, :7], IDS[0, 7:], IDS[1]
    want = torch.cat([theirs(each[None]).logits for each in documents], dim=1)
    assert_close(ours(**flattened(*documents), use_cache=use_cache).logits, want)


def test_documents_that_only_their_positions_show_need_no_mask(monkeypatch):
    ours, theirs = pair("mistral", sliding_window=3)
    positions = torch.stack([torch.arange(IDS.shape[1]) % size for size in (5, 8)])
    want = theirs(IDS, position_ids=positions, use_cache=False).logits
    masks = []
    attention = ours.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda *args: masks.append(args[2]), with_kwargs=True)
    monkeypatch.setattr(OP, None)
    assert_close(ours(IDS, position_ids=positions, use_cache=False).logits, want)
    assert masks[0]["attention_mask"].built is None
    assert (masks[0]["attention_mask"][0, 0, 6] == 0).nonzero().tolist() == [[5], [6]]


def test_packed_documents_in_several_rows_are_refused():
    packing = flattened(IDS[0], IDS[1])
    bounds = {name: packing[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    with pytest.raises(ValueError, match="LlamaAttention: `cu_seq_lens_q`"):
        pair("llama")[0](IDS, **bounds)


@pytest.mark.parametrize("value", [torch.ones(2), 0, False])
def test_an_unknown_keyword_is_refused(value):
    with pytest.raises(ValueError, match="LlamaAttention: it passes `temperature`"):
        pair("llama")[0](IDS, temperature=value)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])  # GPT-2 does not hand the keyword on.
def test_attention_weights_are_refused(model_type):
    with pytest.raises(ValueError, match="`output_attentions`"):
        pair(model_type)[0](IDS, output_attentions=True)


@pytest.mark.parametrize(
    ("model_type", "options"), [("gemma2", {"attn_logit_softcapping": 0.05}), ("gpt_oss", {})]
)
def test_capped_scores_and_sinks_with_their_gradients(model_type, options):
    found = []
    for model in pair(model_type, sliding_window=4, **options):
        outputs = model(IDS, labels=IDS)
        found.append((outputs.logits, torch.autograd.grad(outputs.loss, [*model.parameters()])))
    assert_close(*found)


def test_every_way_of_loading_refuses(tmp_path):
    (cls, config), cause = tiny("git"), "a table of its own"
    model = tiny_models.load(cls, config, "eager")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="opweld")
    with pytest.raises(ValueError, match=cause):
        cls.from_pretrained(tmp_path, attn_implementation="opweld")
    with pytest.raises(ValueError, match=cause):
        model.set_attn_implementation("opweld")
    assert model.config._attn_implementation == "eager"


def test_a_model_with_attention_of_its_own_is_never_switched():
    model = tiny_models.load(*tiny("bloom"), "eager")
    model.set_attn_implementation("opweld")  # transformers declines, with a warning.
    assert model.config._attn_implementation == "eager"


def test_a_part_that_cannot_be_served_can_be_left_to_eager():
    vision, text = tiny("sam_vision_model")[1], tiny("llama")[1]
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    with torch.device("meta"):
        with pytest.raises(ValueError, match="cannot serve SamVision"):
            tiny_models.load(transformers.LlavaModel, config, "opweld")
        names = {"text_config": "opweld", "vision_config": "eager"}
        model = tiny_models.load(transformers.LlavaModel, config, names)
    assert model.language_model.config._attn_implementation == "opweld"


def test_registering_twice_changes_nothing():
    before = transformers.PreTrainedModel.get_correct_attn_implementation
    opweld.register_with_transformers()
    assert transformers.PreTrainedModel.get_correct_attn_implementation is before


class OwnAttention(torch.nn.Module):
    is_causal = True

    def forward(self, x, mask, config):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        attend = ALL_ATTENTION_FUNCTIONS[config._attn_implementation]
        return attend(self, heads, heads, heads, mask)[0]


class OwnDecoder(transformers.PreTrainedModel):
    _supports_sdpa = True

    def __init__(self, config):
        super().__init__(config)
        self.attention = OwnAttention()

    def forward(self, x, masked=True):
        mask = transformers.masking_utils.create_causal_mask(self.config, x, None, None)
        return self.attention(x, mask if masked else None, self.config)


def test_a_users_own_model_is_served_unless_only_a_flag_says_that_it_is_causal():
    configs = (transformers.PreTrainedConfig(attn_implementation=n) for n in ("opweld", "sdpa"))
    (ours, theirs), x = map(OwnDecoder, configs), torch.randn(2, 5, 16)
    assert_close(ours(x), theirs(x))
    with pytest.raises(ValueError, match="OwnAttention: it sets `is_causal` but passes no mask"):
        ours(x, masked=False)
