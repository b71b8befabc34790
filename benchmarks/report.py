"""Turn the results into Markdown tables. It needs no GPU."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Results = dict[str, Any]
Row = dict[str, Any]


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
    if swept := by_op(results["widths"]):
        body = (
            [str(across[0]["shape"][-1]), *(pair(share(row, i) for i in (0, 1)) for row in across)]
            for across in zip(*swept.values(), strict=True)
        )
        parts += ["Share of the floor by width, %:", table(["Width", *swept], body)]
    return "\n\n".join(parts) + "\n"


def by_op(rows: list[Row]) -> dict[str, list[Row]]:
    return {op: list(group) for op, group in itertools.groupby(rows, lambda row: row["op"])}


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    cells = [
        row["op"],
        shape_of(row),
        pair(row["floor"]),
        pair(row["opweld"]),
        pair(share(row, i) for i in (0, 1)),
    ]
    cells += [pair(row[peer]) if peer in row else "" for peer in peers]
    return [*cells, pair((speedup(row, peers, i) for i in (0, 1)), ".2f")] if peers else cells


def shape_of(row: Row) -> str:
    return " x ".join(map(str, row["shape"]))


def pair(values: Iterable[float], form: str = ".0f") -> str:
    return " / ".join(format(value, form) for value in values)


def table(head: list[str], body: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *body))
