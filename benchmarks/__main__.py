"""Time the ops beside their peers; write tables, JSON and a chart."""

from __future__ import annotations

import argparse
import json
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import opweld

from . import (
    attention,
    blocks,
    chart,
    decoding,
    host,
    measure,
    model_ops,
    report,
    timing,
    transforms,
    variants,
    workloads,
)

MODULES = {
    "attention": attention,
    "blocks": blocks,
    "decoding": decoding,
    "host": host,
    "models": model_ops,
    "transforms": transforms,
    "variants": variants,
}
"""The sections that have a module of their own, with `measure(peers)` and `markdown(rows)`."""
SECTIONS = ("rows", "formulas", "widths", *MODULES)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--out", type=Path, help="by default benchmarks/results, or build/benchmarks for a part"
    )
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--no-peers", action="store_true", help="time opweld alone")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "the benchmark needs a GPU that PyTorch can use; see `opweld doctor`\n")
    try:
        needs_liger = not options.no_peers and bool(
            {"rows", "formulas", "models"} & {*options.only}
        )
        liger = {"Liger": metadata.version("liger-kernel")} if needs_liger else {}
    except metadata.PackageNotFoundError:
        parser.exit(1, 'Liger is missing: pip install ".[bench]", or pass --no-peers\n')
    whole = set(options.only) == set(SECTIONS) and not options.no_peers
    options.out = options.out or Path("benchmarks/results" if whole else "build/benchmarks")
    options.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):  # Graphs cannot be captured on the default one.
        results = _run(options.only, () if options.no_peers else measure.PEERS)
    results["machine"]["versions"] |= liger
    table = report.markdown(results)
    for section, module in MODULES.items():
        table += f"\n{module.markdown(results[section])}\n" if results[section] else ""
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (options.out / "results.md").write_text(table, "utf-8")
    chart.draw(results, options.out / "results.png")
    print(table)


def _run(sections: list[str], peers: tuple[str, ...]) -> dict[str, Any]:
    import cupy

    bandwidth = timing.copy_bytes_per_microsecond()
    versions = {"opweld": opweld.__version__, "torch": torch.__version__, "CuPy": cupy.__version__}
    results: dict[str, Any] = {
        "machine": {
            "card": torch.cuda.get_device_name(),
            "bandwidth_tb_s": bandwidth / 1e6,
            "versions": versions,
        },
        "peers": peers,
    }
    for section, jobs, against in (
        ("rows", workloads.ROWS, peers),
        ("formulas", workloads.FORMULAS, peers),
        ("widths", workloads.width_sweep(), ()),
    ):
        results[section] = []
        for done, (workload, shape) in enumerate(jobs if section in sections else ()):
            if sys.stderr.isatty():
                print(f"\r{section}: {done} of {len(jobs)}", end="", file=sys.stderr)
            results[section].append(measure.measure(workload, shape, against, bandwidth))
    for section, module in MODULES.items():
        results[section] = module.measure(peers) if section in sections else []
    return results


if __name__ == "__main__":
    main()
