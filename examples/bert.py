"""Sentence embeddings from a pretrained BERT, written once and run from any of four frameworks.

It needs `pip install huggingface_hub safetensors tokenizers`.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import opweld

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
FRAMEWORKS = ("numpy", "cupy", "torch", "jax")
SENTENCES = (
    "A man is playing a guitar on stage.",
    "Someone performs music in front of a small but very attentive crowd.",
    "Interest rates rose.",
)

Weights = dict[str, dict[str, Any]]
"""Each block's name, to its op's arguments."""


class Config(NamedTuple):
    layers: int
    epsilon: float
    activation: Any


def encode(config: Config, weights: Weights, tokens: Any, positions: Any, mask: Any) -> Any:
    """The whole model. It gives the last hidden states, [batch, length, width]."""
    table = weights["embeddings"]
    x = opweld.skip_layernorm(
        table["words"][tokens],
        table["positions"][positions],
        table["scale"],
        table["bias"],
        config.epsilon,
    )
    for i in range(config.layers):
        x = opweld.fused_attention(
            x,
            **weights[f"attention{i}"],
            attn_mask=mask[:, None, None, :],
            ln_epsilon=config.epsilon,
            training=False,
        )
        x = opweld.fused_feedforward(
            x,
            **weights[f"feedforward{i}"],
            activation=config.activation,
            ln2_epsilon=config.epsilon,
            training=False,
        )
    return x


def embed(config: Config, weights: Weights, tokens: Any, positions: Any, mask: Any) -> Any:
    """The mean of each sentence's hidden states, scaled to a length of 1."""
    total = (encode(config, weights, tokens, positions, mask) * mask[:, :, None]).sum(1)
    return total / (total * total).sum(1)[:, None] ** 0.5


def locate(model: str) -> Path:
    """A local folder, or else the download of the model of that name."""
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        folder, *_ = [Path(hf_hub_download(model, name)).parent for name in FILES]
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise FileNotFoundError(f"{folder} has no {' or '.join(missing)}")
    return folder


def load(folder: Path) -> tuple[Config, Weights]:
    """Read a Hugging Face BERT, and lay its weights out as the ops take them, in float32."""
    from safetensors.numpy import load_file

    facts = json.loads((folder / "config.json").read_text("utf-8"))
    for key, supported in (
        ("model_type", ["bert"]),
        ("hidden_act", ["gelu", "relu", "silu"]),
        ("position_embedding_type", ["absolute", None]),
        ("is_decoder", [False, None]),
    ):
        if facts.get(key) not in supported:
            raise ValueError(f"`{key}` must be among {supported}, got {facts.get(key)!r}")
    stored = {}
    for name, array in load_file(folder / "model.safetensors").items():
        modern = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
        stored[modern.removeprefix("bert.")] = array.astype(np.float32)
    first_segment = stored["embeddings.token_type_embeddings.weight"][0]
    weights = {
        "embeddings": {
            "words": stored["embeddings.word_embeddings.weight"],
            "positions": stored["embeddings.position_embeddings.weight"] + first_segment,
            "scale": stored["embeddings.LayerNorm.weight"],
            "bias": stored["embeddings.LayerNorm.bias"],
        }
    }
    by_head = (3, facts["num_attention_heads"], -1)
    for i in range(facts["num_hidden_layers"]):
        prefix = f"encoder.layer.{i}."
        layer = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        qkv_weight, qkv_bias = (
            np.stack([layer[f"attention.self.{name}.{part}"] for name in ("query", "key", "value")])
            for part in ("weight", "bias")
        )
        weights[f"attention{i}"] = {
            "qkv_weight": qkv_weight.reshape(*by_head, facts["hidden_size"]),
            "qkv_bias": qkv_bias.reshape(by_head),
            "linear_weight": layer["attention.output.dense.weight"].T.copy(),
            "linear_bias": layer["attention.output.dense.bias"],
            "ln_scale": layer["attention.output.LayerNorm.weight"],
            "ln_bias": layer["attention.output.LayerNorm.bias"],
        }
        weights[f"feedforward{i}"] = {
            "linear1_weight": layer["intermediate.dense.weight"].T.copy(),
            "linear1_bias": layer["intermediate.dense.bias"],
            "linear2_weight": layer["output.dense.weight"].T.copy(),
            "linear2_bias": layer["output.dense.bias"],
            "ln2_scale": layer["output.LayerNorm.weight"],
            "ln2_bias": layer["output.LayerNorm.bias"],
        }
    return Config(facts["num_hidden_layers"], facts["layer_norm_eps"], facts["hidden_act"]), weights


def tokenize(folder: Path, sentences: Sequence[str], limit: int) -> list[NDArray[Any]]:
    """Tokens, positions and a mask, padded to the longest sentence and cut at `limit`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(limit)
    encoded = tokenizer.encode_batch(list(sentences))
    tokens = np.array([sentence.ids for sentence in encoded], np.int32)
    mask = np.array([sentence.attention_mask for sentence in encoded], bool)
    return [tokens, np.indices(tokens.shape, np.int32)[1], mask]


def converter(framework: str) -> Callable[[NDArray[Any]], Any]:
    """From a NumPy array to the framework's, on a GPU if it has one."""
    module = import_module("jax.numpy" if framework == "jax" else framework)
    if framework == "torch":
        return partial(module.asarray, device="cuda" if module.cuda.is_available() else "cpu")
    return module.asarray


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--framework", choices=FRAMEWORKS, default="numpy")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a local folder")
    options = parser.parse_args(arguments)
    try:
        convert = converter(options.framework)
        folder = locate(options.model)
        config, weights = load(folder)
        inputs = tokenize(folder, options.sentences, len(weights["embeddings"]["positions"]))
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"cannot run {options.model} from {options.framework}: {error}\n")

    weights = {name: {k: convert(v) for k, v in block.items()} for name, block in weights.items()}
    function = partial(embed, config)
    if options.framework == "jax":
        function = import_module("jax").jit(function)
    vectors = function(weights, *map(convert, inputs))

    print(f"Cosine similarities, from {options.framework} on {vectors.device}:")
    similarities = (vectors[:, None] * vectors).sum(2).tolist()
    for row, sentence in zip(similarities, options.sentences, strict=True):
        print(*(f"{value:6.3f}" for value in row), "", sentence)


if __name__ == "__main__":
    main()
