"""Draw the results. It needs no GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .report import Results, Row, by_op, shape_of, share

_DIRECTIONS = ("forward", "forward + backward")
_BLUE, _ORANGE, _GREEN, _GREY = "#0b63ce", "#e08a1e", "#5a9e6f", "#9a9a9a"
_ROW_COLOURS = {"opweld": _BLUE, "torch.compile": _ORANGE, "Liger": _GREEN, "eager": _GREY}
_ATTENTION_COLOURS = {
    "hopper": _BLUE,
    "flash": "#8dbaf2",
    "cuDNN": _ORANGE,
    "FlashAttention-2": _GREY,
}


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [
        (panel, rows, inches)
        for panel, rows, inches in (
            (_attention, results["attention"], 5.5),
            (_row_ops, results["rows"] + results["formulas"], 7),
            (_widths, results["widths"], 4),
        )
        if rows
    ]
    if not panels:
        return
    heights = [inches for *_, inches in panels]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    figure.suptitle(results["machine"]["card"])
    grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
    for i, (panel, rows, _) in enumerate(panels):
        part = figure.add_subfigure(grid[i])
        for direction, axes in enumerate(part.subplots(1, 2, sharey=True)):
            panel(axes, rows, direction)
        entries = part.axes[0].get_legend_handles_labels()
        part.legend(*entries, loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)


def _attention(axes: Any, rows: Sequence[Row], direction: int) -> None:
    def speeds(row: Row) -> dict[str, float]:
        times = {k: times[direction] for k, times in row["times"].items() if len(times) > direction}
        return {name: 100 * min(times.values()) / time for name, time in times.items()}

    labels = [f"{shape_of(row)}\n{row['case']}".strip() for row in rows]
    _bars(axes, labels, [*map(speeds, rows)], _ATTENTION_COLOURS)
    axes.set(title=f"Attention, {_DIRECTIONS[direction]}", xlabel="% of the fastest one's speed")


def _row_ops(axes: Any, rows: Sequence[Row], direction: int) -> None:
    shares = [{k: share(row, direction, k) for k in _ROW_COLOURS if k in row} for row in rows]
    _bars(axes, [f"{row['op']}\n{shape_of(row)}" for row in rows], shares, _ROW_COLOURS)
    axes.set(title=f"Row ops, {_DIRECTIONS[direction]}", xlabel="% of the bandwidth floor")


def _widths(axes: Any, rows: list[Row], direction: int) -> None:
    for op, swept in by_op(rows).items():
        points = [row["shape"][-1] for row in swept], [share(row, direction) for row in swept]
        axes.plot(*points, ".-", linewidth=0.8, label=op)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(title=f"Row ops by width, {_DIRECTIONS[direction]}", ylim=(0, 105), xlabel="width")
    axes.set_ylabel("" if direction else "% of the bandwidth floor")


def _bars(
    axes: Any, labels: list[str], groups: list[dict[str, float]], colours: Mapping[str, str]
) -> None:
    for i, (name, colour) in enumerate(colours.items()):
        ran = {at + 0.2 * i - 0.3: group[name] for at, group in enumerate(groups) if name in group}
        if ran:
            axes.barh([*ran], [*ran.values()], 0.2, color=colour, label=name)
    axes.set_yticks(range(len(labels)), labels, size=8)
    axes.set(xlim=(0, 105), ylim=(len(labels) - 0.4, -0.6))
