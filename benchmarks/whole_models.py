"""Time whole models with random weights: untouched, accelerated, compiled by block, and Liger's."""

from __future__ import annotations

import argparse
import copy
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import opweld

from . import report
from .compare import relative_errors

DTYPE = torch.bfloat16
ROUNDS = 7
TOLERANCE = 0.02
"""The largest relative error of a step's result, against that of the untouched model."""
PEERS = ("torch.compile", "Liger")
"""Liger is last, since it patches transformers for the whole process."""

LLAMA = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "head_dim": 64}
LLAMA |= {"intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
QWEN = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
QWEN |= {"intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
GEMMA = {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 1152, "head_dim": 256}
GEMMA |= {"intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4}
GEMMA |= {"num_key_value_heads": 1, "sliding_window": 512}


class Workload(NamedTuple):
    model: Any
    blocks: Iterable[nn.Module]
    step: Callable[[], Tensor]
    tolerance: float = TOLERANCE


def _decoder(sizes: Mapping[str, Any]) -> Any:
    defaults = {"num_key_value_heads": 8, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(**{**defaults, **sizes})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def training(sizes: Mapping[str, Any], tokens: tuple[int, int] = (4, 2048)) -> Workload:
    """Its compiled blocks are the layers and the loss."""
    model = _decoder(sizes).train()
    ids = torch.randint(model.config.vocab_size, tokens)

    def step() -> Tensor:
        model.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    return Workload(model, model.model.layers, step)


def generating(sizes: Mapping[str, Any], tokens: int = 32) -> Workload:
    """Random weights leave near ties between tokens, so its result is the first logits.

    Those carry the rounding of every layer. So they may be twice as far from the untouched model's
    as that is from float32.
    """
    model = _decoder(sizes).eval()
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    with torch.no_grad():
        rounded, exact = (m(ids).logits[:, -1] for m in (model, copy.deepcopy(model).float()))
    (error,) = relative_errors([rounded], [exact])
    return Workload(model, (), lambda: model.generate(ids, **options).logits[0], 2 * error)


def flux(tokens: tuple[int, int] = (4096, 512), **sizes: Any) -> Workload:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(num_layers=2, num_single_layers=4, **sizes).to(DTYPE).eval()
    config, (image, text) = model.config, tokens
    shapes = {
        "hidden_states": (1, image, config.in_channels),
        "encoder_hidden_states": (1, text, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        "timestep": (1,),
        "img_ids": (image, 3),
        "txt_ids": (text, 3),
    }
    inputs = {name: torch.randn(shape, dtype=DTYPE) for name, shape in shapes.items()}
    blocks = *model.transformer_blocks, *model.single_transformer_blocks
    return Workload(model, blocks, torch.no_grad()(lambda: model(**inputs).sample))


Job = tuple[str, Callable[[], Workload], Sequence[str]]
JOBS: dict[str, Job] = {
    "llama": ("Llama 3.2 1B, 4 x 2048 tokens, with backward", partial(training, LLAMA), PEERS),
    "qwen3": ("Qwen3 1.7B, the same", partial(training, QWEN), PEERS),
    "gemma": ("Gemma 3 1B, the same", partial(training, GEMMA), PEERS),
    "flux": ("Flux, 2 + 4 blocks, 4096 + 512 tokens", flux, PEERS[:1]),
    "generate": ("Llama 3.2 1B, generating 32 tokens", partial(generating, LLAMA), ()),
}


def _prepare(workload: Workload, runner: str) -> None:
    model = workload.model
    if runner == "opweld":
        opweld.nn.accelerate(model)
    elif runner == "torch.compile":
        torch.compiler.reset()
        for block in workload.blocks:
            block.compile(dynamic=False)
        if model.training:
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
    elif runner == "Liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)


def _run(make: Callable[[], Workload], runner: str, device: str) -> tuple[Tensor, dict[str, Any]]:
    gc.collect()
    torch.manual_seed(0)
    with torch.device(device):
        workload = make()
    wait, times = torch.get_device_module(device).synchronize, []
    for index in range(2 + ROUNDS):
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        wait()
        start = time.perf_counter()
        if not index:
            _prepare(workload, runner)
        result = workload.step()
        wait()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else 0
    found = {"milliseconds": 1000 * statistics.median(times[2:]), "first_seconds": times[0]}
    return result.float().cpu(), found | {"peak_mib": peak, "tolerance": workload.tolerance}


def measure(jobs: Sequence[Job], peers: Sequence[str], device: str) -> dict[str, dict[str, Any]]:
    """For each model, each runner's median step, first step and peak memory."""
    results: dict[str, dict[str, Any]] = {name: {} for name, _, _ in jobs}
    untouched: dict[str, Tensor] = {}
    for runner in ("eager", "opweld", *(peer for peer in PEERS if peer in peers)):
        for name, make, its_peers in jobs:
            if runner in PEERS and runner not in its_peers:
                continue
            got, results[name][runner] = _run(make, runner, device)
            want = untouched.setdefault(name, got)
            error = results[name][runner]["error"] = relative_errors([got], [want])[0]
            print(name, runner, results[name][runner], file=sys.stderr, flush=True)
            if runner == "opweld" and not error <= results[name][runner]["tolerance"]:
                raise AssertionError(f"{name}: a relative error of {error:.3g}")
    return results


def markdown(results: Mapping[str, Mapping[str, Any]]) -> str:
    head = ["Model", "Run by", "Step, ms", "Over opweld's time", "Peak memory, MiB"]
    rows = (
        [
            name,
            runner,
            f"{found['milliseconds']:.1f}",
            f"{found['milliseconds'] / runners['opweld']['milliseconds']:.2f}",
            f"{found['peak_mib']:.0f}",
        ]
        for name, runners in results.items()
        for runner, found in runners.items()
    )
    first = next(iter(results.values()))
    starts = ", ".join(f"{runner} {found['first_seconds']:.1f}" for runner, found in first.items())
    return f"{report.table(head, rows)}\n\nThe first model's first step, in seconds: {starts}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_models", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "the benchmark needs a GPU that PyTorch can use; see `opweld doctor`\n")
    with tempfile.TemporaryDirectory() as folder:  # Every compiler starts on an empty cache.
        for compiler in ("OPWELD", "TORCHINDUCTOR", "TRITON"):
            os.environ[f"{compiler}_CACHE_DIR"] = str(Path(folder, compiler))
        results = measure([JOBS[name] for name in options.only], options.peers, "cuda")
    machine = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    machine |= {"transformers": transformers.__version__}
    print(machine, markdown(results), sep="\n\n")
    if options.out:
        options.out.write_text(json.dumps(machine | {"models": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
