"""Time a training step of a BERT-large encoder: opweld.nn beside torch.nn, eager and compiled."""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opweld.nn import FusedTransformerEncoderLayer

WARM_UP_STEPS = 3
STEPS_PER_ROUND = 10
ROUNDS = 5
LOSS_TOLERANCE = {"bfloat16": 1e-2, "float32": 1e-4}
"""The largest relative gap between the two curves at any step. bfloat16's own epsilon is 0.8%."""


@dataclass(frozen=True)
class Setting:
    layers: int = 4
    batch: int = 32
    length: int = 512
    width: int = 1024
    heads: int = 16
    hidden: int = 4096
    dropout: float = 0.1
    dtype: str = "bfloat16"
    device: str = "cuda"
    loss_steps: int = 100
    learning_rate: float = 3e-5
    """At 1e-4 the loss spikes, and then even PyTorch's own attention backends part ways."""


class FusedEncoder(nn.Module):
    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(FusedTransformerEncoderLayer.from_torch, encoder.layers))

    def forward(self, x: Tensor, src_key_padding_mask: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=src_key_padding_mask)
        return x


def build(setting: Setting, fused: bool) -> nn.Module:
    """Both kinds start from the same weights."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(
        setting.width, setting.heads, setting.hidden, setting.dropout, "gelu", batch_first=True
    )
    encoder = nn.TransformerEncoder(layer, setting.layers, enable_nested_tensor=False)
    model = FusedEncoder(encoder) if fused else encoder
    return model.to(setting.device, getattr(torch, setting.dtype))


def trainer(setting: Setting, model: nn.Module, compiled: bool = False) -> Callable[[], Tensor]:
    """One step: forward, loss, backward and AdamW. Only the model is ever compiled.

    Sequences fill half to all of the length. The target is the input with its features rotated.
    """
    torch.manual_seed(1)
    x = torch.randn(setting.batch, setting.length, setting.width)
    x = x.to(setting.device, getattr(torch, setting.dtype))
    lengths = torch.randint((setting.length + 1) // 2, setting.length + 1, (setting.batch, 1))
    padding = (torch.arange(setting.length) >= lengths).to(setting.device)
    target, weights = x.roll(1, -1), ~padding / (lengths.sum().item() * setting.width)
    optimizer = torch.optim.AdamW(model.parameters(), setting.learning_rate, fused=True)
    forward = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model

    def step() -> Tensor:
        errors = (forward(x, src_key_padding_mask=padding) - target).square()
        loss = (errors.sum(-1, dtype=torch.float32) * weights).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(setting: Setting, fused: bool, compiled: bool) -> dict[str, Any]:
    """The median time of a step, and the most memory that it holds, weights and optimizer too."""
    on_gpu = setting.device == "cuda"
    wait = torch.get_device_module(setting.device).synchronize
    torch.compiler.reset()
    gc.collect()
    step = trainer(setting, build(setting, fused), compiled)
    for _ in range(WARM_UP_STEPS):
        step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            step()
        wait()
        times.append((time.perf_counter() - start) / STEPS_PER_ROUND)
    return {
        "model": "opweld.nn" if fused else "torch.nn",
        "mode": "compiled" if compiled else "eager",
        "milliseconds": 1000 * statistics.median(times),
        "peak_mib": torch.cuda.max_memory_allocated() / 2**20 if on_gpu else None,
    }


def loss_curves(setting: Setting) -> dict[str, list[float]]:
    setting = replace(setting, dropout=0.0)
    curves = {}
    for name, fused in (("opweld.nn", True), ("torch.nn", False)):
        step = trainer(setting, build(setting, fused))
        curves[name] = torch.stack([step() for _ in range(setting.loss_steps)]).tolist()
    return curves


def largest_gap(curves: dict[str, list[float]]) -> float:
    """NaN if either curve has one."""
    ours, theirs = (torch.tensor(curve, dtype=torch.float64) for curve in curves.values())
    return (ours / theirs - 1).abs().max().item()


def _parse(arguments: list[str] | None) -> tuple[Setting, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    choices = {"dtype": list(LOSS_TOLERANCE), "device": ["cuda", "cpu"]}
    for field in fields(Setting):
        parser.add_argument(
            f"--{field.name.replace('_', '-')}",
            type=type(field.default),
            default=field.default,
            choices=choices.get(field.name),
            help="default: %(default)s",
        )
    parser.add_argument("--no-compile", action="store_true", help="time eager mode alone")
    parser.add_argument("--out", type=Path, help="a JSON file for the times and both curves")
    options = parser.parse_args(arguments)
    setting = Setting(**{field.name: getattr(options, field.name) for field in fields(Setting)})
    for name, value in asdict(setting).items():
        if isinstance(value, int) and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, got {value}")
    if setting.width % setting.heads or not 0 <= setting.dropout <= 1:
        parser.error("--heads must divide --width, and --dropout must be in [0, 1]")
    if setting.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "the benchmark needs a GPU that PyTorch can use; see `opweld doctor`\n")
    return setting, options


def main(arguments: list[str] | None = None) -> None:
    setting, options = _parse(arguments)
    card = torch.cuda.get_device_name() if setting.device == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}. {setting}\n")
    print("| Model | Mode | Step, ms | Peak memory, MiB |\n|---|---|---|---|")
    rows = []
    for compiled in (False,) if options.no_compile else (False, True):
        for fused in (True, False):
            rows.append(row := measure(setting, fused, compiled))
            peak = "-" if row["peak_mib"] is None else f"{row['peak_mib']:.0f}"
            print(f"| {row['model']} | {row['mode']} | {row['milliseconds']:.2f} | {peak} |")
    curves = loss_curves(setting)
    gap = largest_gap(curves)
    ends = "; ".join(f"{name} {curve[0]:.4f} to {curve[-1]:.4f}" for name, curve in curves.items())
    print(
        f"\nLoss with no dropout, over {setting.loss_steps} steps: {ends}. Largest gap {gap:.3%}."
    )
    if options.out:
        results = {"card": card, "torch": torch.__version__, "setting": asdict(setting)}
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(
            json.dumps(results | {"steps": rows, "loss": curves}, indent=1) + "\n"
        )
    if not gap <= LOSS_TOLERANCE[setting.dtype]:
        raise SystemExit(f"the loss curves differ by over {LOSS_TOLERANCE[setting.dtype]:.2%}")


if __name__ == "__main__":
    main()
