"""Fine-tune a small language model with and without `opweld.nn.accelerate`, and compare the two.

It needs the `transformers` extra. The text is opweld's own manual, unless you give another.
"""

from __future__ import annotations

import argparse
import copy
import gc
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import opweld

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
PROMPT = "The three laws of motion are"


class Run(NamedTuple):
    greedy_tokens: list[int]
    """What the model says before it is tuned, in float32."""
    losses: list[float]
    tokens_per_second: float
    peak_mib: float | None


def run(model: Any, prompt: Tensor, batches: Tensor) -> Run:
    """The weights stay in float32. On a GPU the products are in bfloat16."""
    on_gpu = batches.is_cuda
    greedy = model.eval().generate(prompt, max_new_tokens=32, do_sample=False)[0].tolist()
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, fused=True)
    losses, times = [], []
    for ids in batches:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None
    return Run(greedy, losses, batches[0].numel() / statistics.median(times), peak)


def compare(model: Any, prompt: Tensor, batches: Tensor) -> dict[str, Run]:
    runs = {}
    for name in ("untouched", "accelerated"):
        twin = copy.deepcopy(model).to(batches.device)
        if name == "accelerated":
            opweld.nn.accelerate(twin)
        runs[name] = run(twin, prompt, batches)
        del twin
        gc.collect()
    return runs


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, nargs="+", default=MANUAL, help="UTF-8 files")
    parser.add_argument("--steps", type=int, default=40 if on_gpu else 4)
    parser.add_argument("--batch", type=int, default=16 if on_gpu else 3)
    parser.add_argument("--length", type=int, default=1024 if on_gpu else 256)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = "\n".join(path.read_text("utf-8-sig") for path in options.text)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if min(options.steps, options.batch, options.length - 1) < 1 or options.length > len(ids):
        parser.error(f"it needs a step, a row, and a --length from 2 to the text's {len(ids)}")
    torch.manual_seed(0)
    windows, device = ids.unfold(0, options.length, 1), "cuda" if on_gpu else "cpu"
    batches = windows[torch.randint(len(windows), (options.steps, options.batch))].to(device)
    prompt = torch.tensor([tokenizer(PROMPT).input_ids], device=device)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    runs = compare(model, prompt, batches)

    print("| Model | Tokens a second | Peak memory, MiB | First loss | Last loss |")
    print("|---|---|---|---|---|")
    for name, (_, losses, speed, peak) in runs.items():
        memory = "-" if peak is None else f"{peak:.0f}"
        print(f"| {name} | {speed:.0f} | {memory} | {losses[0]:.4f} | {losses[-1]:.4f} |")
    if not on_gpu:
        print("\nOn a CPU the ops run as NumPy references, which are not fast.")
    want, got = (found.greedy_tokens for found in runs.values())
    if got != want:
        raise SystemExit(f"greedy tokens differ: {tokenizer.batch_decode([want, got])}")
    print(f"\nBoth gave the same greedy tokens: {tokenizer.decode(got)!r}")


if __name__ == "__main__":
    main()
