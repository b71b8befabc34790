"""The generating example gives the greedy tokens of transformers."""

import contextlib
import runpy
from types import SimpleNamespace

import pytest
import torch
import transformers

from support import backends, jax_backend
from support.libraries import ROOT

PROMPTS = [[5, 9, 2, 40, 7], [11], [3, 3, 60]]


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "generate.py")))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3
    )
    model, folder = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return model.eval(), folder / "config.json", folder / "model.safetensors"


@torch.no_grad()
def greedy(model, prompt, count):
    for _ in range(count):
        prompt = [*prompt, model(torch.tensor([prompt])).logits[0, -1].argmax().item()]
    return tuple(prompt[-count:])


@pytest.mark.parametrize("name", ["torch", "jax", *backends.parameters(["numpy", "cupy"])])
def test_a_batch_of_prompts_of_different_lengths(example, saved, name):
    model, *files = saved
    want = [greedy(model, prompt, 6) for prompt in PROMPTS]
    assert len({token for tokens in want for token in tokens}) > 4
    with jax_backend.running_on("cpu") if name == "jax" else contextlib.nullcontext():
        steps = [*example.generate(name, *example.load(*files), PROMPTS, 6)]
    assert [*zip(*steps, strict=True)] == want


def test_a_model_of_another_kind_is_refused(example, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ValueError, match="`model_type` must be among"):
        example.load(tmp_path / "config.json", tmp_path / "model.safetensors")
