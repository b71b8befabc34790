"""Turn the results into Markdown tables and a chart. It needs no GPU."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Row = dict[str, Any]

DIRECTIONS = ("forward", "forward + backward")
_COLOURS = {"opweld": "#0b63ce", "torch.compile": "#e08a1e", "Liger": "#5a9e6f", "eager": "#9a9a9a"}


def share(row: Row, direction: int, name: str = "opweld") -> float:
    """How near the floor an implementation came, in percent."""
    return 100 * row["floor"][direction] / row[name][direction]


def speedup(row: Row, peers: Sequence[str], direction: int) -> float:
    """Over the fastest peer that ran this row."""
    return min(row[peer][direction] for peer in peers if peer in row) / row["opweld"][direction]


def markdown(results: Results) -> str:
    machine, peers = results["machine"], results["peers"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"{machine['card']}, copy bandwidth {machine['bandwidth_tb_s']:.2f} TB/s; {versions}.\n"
        "Each cell is forward / forward + backward."
    ]
    head = ["Op", "Shape", "Floor, µs", "opweld, µs", "Share of floor, %"]
    head += [*(f"{peer}, µs" for peer in peers), "Over the fastest peer"] if peers else []
    for section, title in (
        ("rows", "Hand-written kernels:"),
        ("formulas", "Kernels generated from a formula:"),
    ):
        if rows := results[section]:
            parts += [title, table(head, (_cells(row, peers) for row in rows))]
        if rows and peers:
            means = [
                statistics.geometric_mean(speedup(row, peers, i) for row in rows) for i in (0, 1)
            ]
            parts.append(f"Geometric mean over the fastest peer: {pair(means, '.2f')}.")
    if by_op := _by_op(results["widths"]):
        body = (
            [str(across[0]["shape"][-1]), *(pair(share(row, i) for i in (0, 1)) for row in across)]
            for across in zip(*by_op.values(), strict=True)
        )
        parts += ["Share of the floor by width, %:", table(["Width", *by_op], body)]
    if host := results["host"]:
        times = ", ".join(f"{name} {time:.1f}" for name, time in host.items())
        parts.append(f"Host time of `skip_layernorm` on 8 x 128, µs: {times}.")
    return "\n\n".join(parts) + "\n"


def draw_chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 11), layout="constrained")
    figure.suptitle(f"Share of the memory-bandwidth floor, bfloat16, {results['machine']['card']}")
    grid = figure.add_gridspec(2, 1, height_ratios=[7, 4])
    bars, lines = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    rows = results["rows"] + results["formulas"]
    for direction, axes in enumerate(bars.subplots(1, 2, sharey=True)):
        for i, (name, colour) in enumerate(_COLOURS.items()):
            ran = [
                (at + 0.2 * i - 0.3, share(row, direction, name))
                for at, row in enumerate(rows)
                if name in row
            ]
            if ran:
                places, lengths = zip(*ran, strict=True)
                axes.barh(places, lengths, 0.2, color=colour, label=name if direction else None)
        axes.set_yticks(range(len(rows)), [f"{row['op']}\n{_shape(row)}" for row in rows], size=8)
        axes.set(
            title=DIRECTIONS[direction],
            xlim=(0, 105),
            ylim=(len(rows) - 0.4, -0.6),
            xlabel="% of floor",
        )
    for direction, axes in enumerate(lines.subplots(1, 2, sharey=True)):
        for op, swept in _by_op(results["widths"]).items():
            widths, shares = (
                [row["shape"][-1] for row in swept],
                [share(row, direction) for row in swept],
            )
            axes.plot(widths, shares, ".-", linewidth=0.8, label=op if direction else None)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(title=f"opweld by width, {DIRECTIONS[direction]}", ylim=(0, 105), xlabel="width")
        axes.set_ylabel("" if direction else "% of floor")
    for part, shown in ((bars, rows), (lines, results["widths"])):
        if shown:
            part.legend(loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)


def _by_op(rows: list[Row]) -> dict[str, list[Row]]:
    return {op: list(group) for op, group in itertools.groupby(rows, lambda row: row["op"])}


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    cells = [
        row["op"],
        _shape(row),
        pair(row["floor"]),
        pair(row["opweld"]),
        pair(share(row, i) for i in (0, 1)),
    ]
    cells += [pair(row[peer]) if peer in row else "" for peer in peers]
    return [*cells, pair((speedup(row, peers, i) for i in (0, 1)), ".2f")] if peers else cells


def _shape(row: Row) -> str:
    return " x ".join(map(str, row["shape"]))


def pair(values: Iterable[float], form: str = ".0f") -> str:
    return " / ".join(format(value, form) for value in values)


def table(head: list[str], body: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *body))
