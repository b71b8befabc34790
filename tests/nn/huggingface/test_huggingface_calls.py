"""Hugging Face models with `attn_implementation="opweld"`, held to "eager"."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from sweep import OP
from torch.testing import assert_close

import opweld

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES |= {"initializer_range": 0.3}
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def calls(monkeypatch):
    """The mask's shape, `is_causal` and the key's shape, in each call to the op."""
    seen = []

    def spy(query, key, value, mask, dropout, causal, **options):
        seen.append((None if mask is None else tuple(mask.shape), causal, tuple(key.shape)))
        return opweld.scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, **options
        )

    monkeypatch.setattr(OP, spy)
    return seen


def pair(config, device="cpu", kind="AutoModelForCausalLM"):
    models = []
    for name in ("opweld", "eager"):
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


def logits(model, inputs):
    """Those of the tokens alone: padding on the left sees no key, so its own mean nothing."""
    seen = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return model(**inputs).logits[seen.bool()]


def assert_same_generation(models, inputs, tolerance=1e-4, **options):
    got, want = (
        each.generate(**inputs, max_new_tokens=5, disable_compile=True, **GREEDY, **options)
        for each in models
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
    if cache == "dynamic":
        mask, causal, keys = calls[2]
        assert (causal, keys) == (True, (3, 2, 8, 8))
        assert mask in (None, (3, 1, 1, 8))


@pytest.mark.parametrize("window", [4, 64])
def test_a_sliding_window(calls, window):
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=window)
    assert_same_generation(pair(config), batch())
    assert calls[0][0] == (3, 1, 1, 7)


def test_an_encoder_with_padding(device, calls):
    models = pair(transformers.BertConfig(**SIZES), device, "AutoModel")
    inputs = batch(device)
    assert_close(*(each(**inputs).last_hidden_state for each in models))
    assert calls[0][:2] == ((3, 1, 1, 7), False)


def test_cross_attention_and_a_position_bias():
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    inputs = batch() | {f"decoder_{k}": v for k, v in batch(padding=(0, 1, 2), length=4).items()}
    seen = inputs["decoder_attention_mask"].bool()
    models = pair(config, kind="AutoModelForSeq2SeqLM")
    assert_close(*(each(**inputs).logits[seen] for each in models))


def test_a_users_own_mask_is_taken_as_it_is():
    (ours, theirs), inputs = llama(), batch()
    keep = inputs.pop("attention_mask").bool()[:, None, None]  # Not causal.
    additive = torch.where(keep, 0.0, -torch.inf)
    want = theirs(**inputs, attention_mask=additive).logits
    for mask in (keep, additive, additive.double()):
        assert_close(ours(**inputs, attention_mask=mask).logits, want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("padding", [(0, 3, 5), (0, 0, 0)])
def test_a_model_that_writes_to_its_mask_is_heeded(padding, mode):
    models, inputs = llama(), batch(padding=padding)

    def hide_a_key(module, args, kwargs):
        kwargs["attention_mask"][..., 6:, :].select(3, 5).fill_(-torch.inf)

    for each in models:
        each.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        assert_close(*(logits(each, inputs) for each in models))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [(0, 3, 5), (0, 0, 0)])
def test_a_model_that_reads_its_mask_gets_that_of_eager(padding, cache):
    models, masks = llama(), ([], [])
    for model, seen in zip(models, masks, strict=True):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs, seen=seen: seen.append(kwargs["attention_mask"].clone()),
            with_kwargs=True,
        )
    options = {"cache_implementation": cache, "prefill_chunk_size": 4}
    assert_same_generation(models, batch(padding=padding), **options)
    assert len(masks[0]) == 6
    assert_close(*masks, rtol=0, atol=0)


def test_reading_a_mask_does_not_change_what_a_checkpoint_recomputes(calls):
    (ours, _), inputs = llama(use_cache=False), batch()
    ours.gradient_checkpointing_enable()

    def read(module, args, kwargs):
        kwargs["attention_mask"].sum()

    ours.model.layers[1].register_forward_pre_hook(read, with_kwargs=True)
    logits(ours.train(), inputs).sum().backward()
    assert calls == [((3, 1, 1, 7), True, (3, 2, 7, 8))] * 4


def test_a_mask_for_other_lengths_is_used_whole():
    config = transformers.LlamaConfig(**SIZES, attn_implementation="opweld")
    mask = transformers.masking_utils.create_causal_mask(config, torch.ones(1, 4, 8), None, None)
    attend = transformers.AttentionInterface()["opweld"]
    query, key = torch.randn(2, 1, 2, 4, 8)
    with pytest.raises(ValueError, match="attn_mask"):  # "eager" could not add it either.
        attend(torch.nn.Identity(), query[:, :, :2], key, key, mask)


@pytest.mark.parametrize(("dynamic", "window"), [(False, 4), (True, None)])
@pytest.mark.parametrize("padded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_compiled_model_needs_no_dense_mask(padded, dynamic, window):
    config = transformers.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=window)
    (ours, theirs), inputs = pair(config), batch()
    inputs = inputs if padded else {"input_ids": inputs["input_ids"]}
    seen = []

    def backend(graph, example):
        for node in graph.graph.nodes:
            value = node.meta.get("example_value")
            if isinstance(value, torch.Tensor) and value.ndim == 4 and value.dtype == torch.bool:
                seen.append(value.shape[2])
            assert "where" not in str(node.target)
        return graph

    ours.compile(backend=backend, fullgraph=True, dynamic=dynamic)
    assert_close(logits(ours, inputs), logits(theirs, inputs))
    assert set(seen) == ({1} if padded else set())


def test_compiled_steps_into_a_static_cache_share_one_graph():
    (ours, theirs), graphs = llama(), []

    def backend(graph, example):
        graphs.append({type(each) for each in example})
        return graph

    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    options = batch() | GREEDY | {"max_new_tokens": 5, "cache_implementation": "static"}
    got = ours.generate(**options, compile_config=config)
    assert_close(got.logits, theirs.generate(**options).logits)
    # A CUDA graph copies its inputs, which would build the whole mask.
    assert graphs == [{torch.Tensor, torch.nn.Parameter}]


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    (ours, theirs), inputs = llama(use_cache=False), batch()
    exported = torch.export.export(ours, (), inputs, strict=strict).module()
    inputs = batch(padding=(2, 0, 1))
    assert_close(logits(exported, inputs), logits(theirs, inputs))


@pytest.mark.parametrize("how", ["checkpointed", "compiled", "one layer compiled"])
def test_training(how):
    (ours, theirs), inputs = llama(use_cache=False), batch()
    if how == "checkpointed":
        ours.gradient_checkpointing_enable()
    else:
        part = ours if how == "compiled" else ours.model.layers[0]
        part.compile(backend="aot_eager", fullgraph=True)
    for each in (ours, theirs):
        logits(each.train(), inputs).square().mean().backward()
    grads = ([p.grad for p in each.parameters()] for each in (ours, theirs))
    assert_close(*grads)


def test_attention_dropout_applies_in_training():
    (ours, _), inputs = llama(attention_dropout=0.5), batch()
    assert torch.equal(ours(**inputs).logits, ours(**inputs).logits)
    assert not torch.equal(ours.train()(**inputs).logits, ours(**inputs).logits)


def test_the_keywords_of_a_training_step_are_accepted():
    inputs = batch(padding=(0, 0, 0))
    ids = inputs["input_ids"]
    inputs |= {"labels": ids, "shift_labels": ids.roll(-1, 1), "token_type_ids": ids * 0}
    inputs |= {"num_items_in_batch": torch.tensor(9), "output_hidden_states": True}
    inputs |= {"output_attentions": False, "return_dict": True, "use_cache": False, "other": None}
    assert_close(*(each(**inputs).loss for each in llama()))


def test_a_models_wish_for_determinism_reaches_the_op():
    config = transformers.ModernBertConfig(**SIZES, deterministic_flash_attn=True)
    model = pair(config, kind="AutoModel")[0]
    with mock.patch(OP, side_effect=opweld.scaled_dot_product_attention) as op:
        model(**batch())
    assert op.call_args.kwargs["deterministic"] is True


def test_a_pretrained_model_generates_the_same_tokens(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="opweld", dtype=torch.float32
        ).to(device)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")

    def both():
        yield model
        model.set_attn_implementation("eager")
        yield model

    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    assert not inputs["attention_mask"].all()
    assert_same_generation(both(), inputs, tolerance=1e-3)
