"""Stream text from a small Llama through `fused_multi_transformer`, in any of four frameworks.

It needs `pip install huggingface_hub safetensors tokenizers`.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opweld
from opweld import primitives

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
FRAMEWORKS = ("numpy", "cupy", "torch", "jax")
PROMPTS = ("The three laws of motion are", "Once upon a time, in a village by the sea,", "def")


class Config(NamedTuple):
    key_heads: int
    head_size: int
    epsilon: float
    rope_theta: float


class State(NamedTuple):
    tokens: Any
    """The newest of each sequence, which is not yet in the caches."""
    lengths: Any
    caches: list[Any]


def layers(config: Config, weights: Any, tokens: Any, positions: Any, **caching: Any) -> Any:
    return opweld.fused_multi_transformer(
        weights["embedding"][tokens],
        **weights["layers"],
        **caching,
        rotary_embs=weights["rotary"][:, positions][:, :, None],
        rotary_emb_dims=1,
        use_neox_rotary_style=True,
        norm_type="rmsnorm",
        epsilon=config.epsilon,
        activation="swiglu",
        gqa_group_size=config.key_heads,
    )


def choose(config: Config, weights: Any, hidden: Any) -> Any:
    normalized = opweld.fused_rms_norm(hidden, weights["norm"], epsilon=config.epsilon)
    return primitives.linear(normalized, weights["head"].T).argmax(-1)


def decode(config: Config, weights: Any, state: State) -> State:
    """Nothing here is read on the host, so one graph serves every step."""
    tokens, lengths, caches = state
    caching = {"cache_kvs": caches, "time_step": lengths[:1], "seq_lens": lengths}
    hidden, caches = layers(config, weights, tokens[:, None], lengths[:, None], **caching)
    return State(choose(config, weights, hidden[:, 0]), lengths + 1, caches)


def stepper(framework: str, config: Config, weights: Any, state: State) -> Callable[[State], State]:
    """The framework's quickest way to repeat `decode`, starting from this state."""
    module, step = import_module(framework), partial(decode, config)
    if framework == "jax":
        return partial(module.jit(step, donate_argnums=1), weights)
    if framework == "numpy" or (framework == "torch" and not state.tokens.is_cuda):
        return partial(step, weights)

    def advance() -> None:
        state.tokens[...], state.lengths[...], _ = step(weights, state)

    step(weights, state)  # This compiles the kernels, and writes the slots that `advance` will.
    if framework == "torch":
        with module.cuda.graph(graph := module.cuda.CUDAGraph()):
            advance()
        replay = graph.replay
    else:
        module.cuda.get_current_stream().synchronize()
        with module.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            advance()
            replay = stream.end_capture().launch
    return lambda same: replay() or same


def generate(
    framework: str, config: Config, stored: Any, prompts: Sequence[Sequence[int]], count: int
) -> Iterator[list[int]]:
    """The next token of each prompt, `count` times."""
    lengths = np.array([*map(len, prompts)], np.int32)
    if not lengths.all():
        raise ValueError("a prompt has no tokens")
    longest, convert = int(lengths.max()), converter(framework)
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    angles = np.tile(np.arange(longest + count)[:, None] / config.rope_theta**exponents, 2)
    weights = convert(stored | {"rotary": np.array([np.cos(angles), np.sin(angles)], np.float32)})
    shape = 2, len(prompts), config.key_heads, longest + count, config.head_size
    caches = convert([np.zeros(shape, np.float32) for _ in stored["layers"]["ln_scales"]])
    padded = np.array([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts], np.int32)
    tokens, positions, rows, ends = convert(
        [padded, np.arange(longest)[None], np.arange(len(prompts)), lengths]
    )
    hidden, caches = layers(config, weights, tokens, positions, cache_kvs=caches, seq_lens=ends)
    state = State(choose(config, weights, hidden[rows, ends - 1]), ends, caches)
    step = stepper(framework, config, weights, state)
    for i in range(count):
        state = step(state) if i else state
        yield state.tokens.tolist()


def converter(framework: str) -> Callable[[Any], Any]:
    """From NumPy arrays in lists and dicts to the framework's, on a GPU if it has one."""
    module = import_module("jax.numpy" if framework == "jax" else framework)
    has_gpu = framework == "torch" and module.cuda.is_available()
    asarray = partial(module.asarray, device="cuda") if has_gpu else module.asarray

    def convert(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {name: convert(value) for name, value in tree.items()}
        if isinstance(tree, list):
            return [*map(convert, tree)]
        return None if tree is None else asarray(tree)

    return convert


def load(config_file: Path, weights_file: Path) -> tuple[Config, dict[str, Any]]:
    """Read a Hugging Face Llama, and lay its weights out as the op takes them, in float32."""
    from safetensors.numpy import load_file

    facts = json.loads(config_file.read_text("utf-8"))
    facts |= facts.get("rope_parameters") or {}
    for key, supported in (
        ("model_type", ["llama"]),
        ("hidden_act", ["silu"]),
        ("rope_type", ["default", None]),
        ("rope_scaling", [None]),
        ("attention_bias", [False, None]),
        ("mlp_bias", [False, None]),
    ):
        if facts.get(key) not in supported:
            raise ValueError(f"`{key}` must be among {supported}, got {facts.get(key)!r}")
    stored = {name: array.astype(np.float32) for name, array in load_file(weights_file).items()}
    width, heads = facts["hidden_size"], facts["num_attention_heads"]
    size = facts.get("head_dim") or width // heads

    def joined(*parts: str) -> list[Any]:
        return [
            np.concatenate([stored[f"model.layers.{i}.{part}.weight"] for part in parts])
            for i in range(facts["num_hidden_layers"])
        ]

    qkvs = joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    lists = {
        "ln_scales": joined("input_layernorm"),
        "qkv_weights": [weight.reshape(-1, size, width) for weight in qkvs],
        "linear_weights": [weight.T for weight in joined("self_attn.o_proj")],
        "ffn_ln_scales": joined("post_attention_layernorm"),
        "ffn1_weights": [weight.T for weight in joined("mlp.gate_proj", "mlp.up_proj")],
        "ffn2_weights": [weight.T for weight in joined("mlp.down_proj")],
    }
    biases = [f"{name}_biases" for name in ("ln", "qkv", "linear", "ffn_ln", "ffn1", "ffn2")]
    embedding = stored["model.embed_tokens.weight"]
    weights = {
        "embedding": embedding,
        "layers": lists | dict.fromkeys(biases),
        "norm": stored["model.norm.weight"],
        "head": stored.get("lm_head.weight", embedding),
    }
    key_heads = facts.get("num_key_value_heads") or heads
    return Config(key_heads, size, facts["rms_norm_eps"], facts.get("rope_theta", 1e4)), weights


def locate(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model, name).resolve(strict=True)
    return Path(import_module("huggingface_hub").hf_hub_download(model, name))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--framework", choices=FRAMEWORKS, default="numpy")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a local folder")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add to each prompt")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be positive")
    try:
        config_file, weights_file, tokenizer_file = (locate(options.model, name) for name in FILES)
        config, weights = load(config_file, weights_file)
        tokenizer = import_module("tokenizers").Tokenizer.from_file(str(tokenizer_file))
        texts = [tokenizer.encode(prompt).ids for prompt in options.prompts]
        # The first text is shown as it grows, but for a character whose bytes are not all there.
        shown = 0
        for tokens in generate(options.framework, config, weights, texts, options.tokens):
            texts = [[*text, token] for text, token in zip(texts, tokens, strict=True)]
            whole = tokenizer.decode(texts[0]).rstrip("\N{REPLACEMENT CHARACTER}")
            print(whole[shown:], end="", flush=True)
            shown = len(whole)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"cannot run {options.model} from {options.framework}: {error}\n")
    print("", *tokenizer.decode_batch(texts[1:]), sep="\n\n")


if __name__ == "__main__":
    main()
