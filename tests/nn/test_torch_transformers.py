"""Hugging Face models with `attn_implementation="opweld"`, held to `sdpa`."""

import copy

import pytest
import torch

import opweld
from support.torch_calls import assert_same

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES |= {"initializer_range": 0.3}
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def calls(monkeypatch):
    """The mask's shape, `is_causal` and the key's shape, in each call to the op."""
    opweld.register_with_transformers()
    seen = []

    def spy(query, key, value, mask, dropout, causal, **options):
        seen.append((None if mask is None else tuple(mask.shape), causal, tuple(key.shape)))
        return opweld.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, **options
        )

    monkeypatch.setattr("opweld.nn.huggingface.scaled_dot_product_attention", spy)
    return seen


def pair(config, device="cpu", kind="AutoModelForCausalLM"):
    opweld.register_with_transformers()
    models = []
    for name in ("opweld", "sdpa"):
        torch.manual_seed(0)
        model = getattr(transformers, kind).from_config(copy.copy(config), attn_implementation=name)
        models.append(model.to(device).eval())
    return models


def llama(device="cpu", **more):
    return pair(transformers.LlamaConfig(**SIZES, num_key_value_heads=2, **more), device)


def batch(device="cpu", padding=(0, 3, 5), length=7):
    mask = torch.arange(length) >= torch.tensor(padding)[:, None]
    ids = torch.randint(2, 50, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def assert_same_generation(models, inputs, tolerance=1e-4, **options):
    got, want = (
        model.generate(**inputs, max_new_tokens=5, disable_compile=True, **GREEDY, **options)
        for model in models
    )
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [(0, 3, 5), (0, 0, 0)])
def test_generation_with_grouped_heads_needs_no_dense_mask(device, calls, cache, padding):
    assert_same_generation(llama(device), batch(device, padding), cache_implementation=cache)
    assert calls[0] == ((3, 1, 1, 7) if any(padding) else None, True, (3, 2, 7, 8))
    assert all(mask is None or mask[1:3] == (1, 1) for mask, _, _ in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [(0, 3, 5), (0, 0, 0)])
def test_several_tokens_after_a_cache(calls, cache, padding):
    inputs = batch(padding=padding, length=10)
    options = {"cache_implementation": cache, "prefill_chunk_size": 4}
    assert_same_generation(llama(), inputs, **options)
    assert cache == "static" or ((3, 1, 1, 8), True, (3, 2, 8, 8)) in calls


@pytest.mark.parametrize("window", [4, 64])
def test_a_sliding_window(calls, window):
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=window)
    assert_same_generation(pair(config), batch())
    assert calls[0][0] == (3, 1, 7 if window == 4 else 1, 7)


def test_an_encoder_with_padding(device, calls):
    models = pair(transformers.BertConfig(**SIZES), device, "AutoModel")
    inputs = batch(device)
    assert_same(*(model(**inputs).last_hidden_state for model in models), exact=False)
    assert calls[0][:2] == ((3, 1, 1, 7), False)


def test_cross_attention_and_a_position_bias():
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    inputs = batch() | {f"decoder_{k}": v for k, v in batch(padding=(0, 1, 2), length=4).items()}
    seen = inputs["decoder_attention_mask"].bool()
    models = pair(config, kind="AutoModelForSeq2SeqLM")
    assert_same(*(model(**inputs).logits[seen] for model in models), exact=False)


def test_a_users_own_mask_is_taken_as_it_is():
    inputs = batch()
    inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None]  # Not causal.
    assert_same(*(each(**inputs).logits for each in llama()), exact=False)


def test_a_model_that_computes_with_its_mask_sees_the_whole_one():
    models, inputs = llama(), batch()

    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][:, :, :, 5] = False

    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_same(*(model(**inputs).logits for model in models), exact=False)


@pytest.mark.parametrize("how", ["checkpointed", "compiled", "one layer compiled"])
def test_training(how):
    (ours, theirs), inputs = llama(use_cache=False), batch()
    if how == "checkpointed":
        ours.gradient_checkpointing_enable()
    else:
        part = ours if how == "compiled" else ours.model.layers[0]
        part.compile(backend="aot_eager", fullgraph=True)
    for each in (ours, theirs):
        each.train()(**inputs).logits.square().mean().backward()
    grads = ([p.grad for p in each.parameters()] for each in (ours, theirs))
    assert_same(*grads, exact=False)


def test_attention_dropout_applies_in_training():
    (ours, _), inputs = llama(attention_dropout=0.5), batch()
    assert torch.equal(ours(**inputs).logits, ours(**inputs).logits)
    assert not torch.equal(ours.train()(**inputs).logits, ours(**inputs).logits)


def test_what_cannot_be_served_is_refused():
    opweld.register_with_transformers()
    capped = transformers.Gemma2Config(**SIZES, num_key_value_heads=2, head_dim=8)
    own = transformers.BloomConfig(vocab_size=50, hidden_size=8, n_layer=1, n_head=2)
    for config, message in [(capped, "no capped scores"), (own, "cannot serve BloomConfig")]:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="opweld")
        with pytest.raises(ValueError, match=message):
            model(**batch())


def test_a_pretrained_model_generates_the_same_tokens(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    opweld.register_with_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="opweld", dtype=torch.float32
        ).to(device)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")

    def both():
        yield model
        model.set_attn_implementation("sdpa")
        yield model

    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    assert not inputs["attention_mask"].all()
    assert_same_generation(both(), inputs, tolerance=1e-3)
