"""The placeholder that `opweld import` leaves wherever its source is silent."""

from __future__ import annotations

import re

from .diagnostics import Report, brief
from .nodes import Mapping, Node, Scalar, Sequence

PLACEHOLDER = "TODO"

_PROSE_KEYS = ("doc", "describe")
_PLACEHOLDER_OUTSIDE_QUOTES = re.compile(rf""""(?:[^"\\]|\\.)*+"?|'[^']*+'?|\b({PLACEHOLDER})\b""")
_MOST_IN_ONE_VALUE = 64
_HINTS = {
    "args": "write a type such as `T[*B, H]`, `int` or `float`",
    "output": "write each output as in `y: T[*B, H]`",
    "kernel": "name the launch plan, as in `kernels.norm.forward`, or remove the key",
    "reference": "name the NumPy function, as in `kernels.norm.reference`",
    "backward": "name a `backward_op`, or remove the key",
    "random": "write the condition under which the op draws, or `true`",
}


def report_placeholders(entry: Mapping, report: Report) -> None:
    """Report each placeholder in an entry. Other faults at the same place are not shown."""
    for key, (_, node) in entry.pairs.items():
        if key not in _PROSE_KEYS and not key.startswith("x-"):
            _visit(node, key, _HINTS.get(key, ""), report)


def _visit(node: Node, name: str, hint: str, report: Report) -> None:
    if isinstance(node, Mapping):
        for key, (_, value) in node.pairs.items():
            _visit(value, key, hint, report)
    elif isinstance(node, Sequence):
        for item in node.items:
            _visit(item, name, hint, report)
    elif PLACEHOLDER in node.text:
        _report(node, name, hint, report)


def _report(value: Scalar, name: str, hint: str, report: Report) -> None:
    starts = [
        match.start() for match in _PLACEHOLDER_OUTSIDE_QUOTES.finditer(value.text) if match[1]
    ]
    for start in starts[:_MOST_IN_ONE_VALUE]:
        before, after = value.text[:start], value.text[start + len(PLACEHOLDER) :]
        if "[" in before and "]" in after:
            part = "the shape of "
        elif "=" in before:
            part = "the default of "
        else:
            part = "the dtype of " if after.startswith("[") and after[1:2] != "]" else ""
        span = value.at(start, len(PLACEHOLDER))
        report.error(span, "unfilled", f"{part}`{brief(name)}` is not filled in", hint)
        report.silence(span)
    if starts:
        report.silence(value.span)
