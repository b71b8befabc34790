"""Located faults, how they are collected, and how they print."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Severity = Literal["error", "warning"]
FaultCode = Literal[
    "body-fails", "body-mismatch", "duplicate-key", "duplicate-name", "empty-file", "encoding",
    "forward-mismatch", "forward-names", "gradient-order", "intermediate-order", "invalid-default",
    "invalid-name", "limit", "maybe-absent", "missing-function", "missing-key",
    "not-differentiable", "odd-default", "odd-syntax", "one-way-link", "signature", "syntax",
    "unbound-name", "unfilled", "unknown-dtype", "unknown-format", "unknown-key", "unknown-name",
    "unknown-type", "unreadable-file", "unresolved-link", "unsupported-expression", "unused",
    "wrong-form", "wrong-parameters", "wrong-type", "yaml-syntax",
]  # fmt: skip
"""Each has a section in docs/diagnostics.md."""

_EXCERPT_WIDTH = 120
# Name comparisons that one report may spend on suggestions, so that a file with thousands of
# faults is still checked in linear time.
_SUGGESTION_BUDGET = 200_000


@dataclass(frozen=True, eq=False)
class Source:
    """A decoded file."""

    path: str
    lines: tuple[str, ...] = field(default=(), repr=False)


class Span(NamedTuple):
    """Part of one line. Lines and columns count from 1."""

    source: Source
    line: int = 1
    column: int = 1
    length: int = 1

    def __str__(self) -> str:
        return f"{self.source.path}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    """One fault. `code` is stable, for tools; `hint` is printed under the source line."""

    span: Span
    code: FaultCode
    message: str
    hint: str = ""
    severity: Severity = "error"

    def __str__(self) -> str:
        head = f"{self.span}: {self.severity}[{self.code}]: {printable(self.message)}"
        source, line, column, length = self.span
        if line > len(source.lines):
            return f"{head}\n      = {self.hint}" if self.hint else head
        start = max(0, column - _EXCERPT_WIDTH // 2) if column > _EXCERPT_WIDTH else 0
        text = printable(source.lines[line - 1][start : start + _EXCERPT_WIDTH])
        indent = column - 1 - start
        carets = "^" * max(1, min(length, len(text) - indent))
        number = f"{line:5}"
        marker = f"{' ' * len(number)} | {' ' * indent}{carets} {printable(self.hint)}"
        return f"{head}\n{number} | {text}\n{marker.rstrip()}"


class Report:
    """Collects every fault of a run."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}
        self._silenced: set[tuple[Source, int, int]] = set()
        self._budget = _SUGGESTION_BUDGET
        self.errors = 0
        """How often `error` was called. Compare two readings to learn whether a step failed."""

    def add(
        self, severity: Severity, span: Span, code: FaultCode, message: str, hint: str = ""
    ) -> None:
        self.errors += severity == "error"
        if span[:3] not in self._silenced:
            self._found[Diagnostic(span, code, message, hint, severity)] = None

    def error(self, span: Span, code: FaultCode, message: str, hint: str = "") -> None:
        self.add("error", span, code, message, hint)

    def warning(self, span: Span, code: FaultCode, message: str, hint: str = "") -> None:
        self.add("warning", span, code, message, hint)

    def silence(self, span: Span) -> None:
        """Show no further fault that starts here: the one already reported explains them."""
        self._silenced.add(span[:3])

    def suggest(self, name: str, known: Collection[str]) -> str:
        """A hint that gives the known name nearest to `name`, or else a short list of them."""
        self._budget -= len(known)
        if self._budget < 0 or len(name) > _EXCERPT_WIDTH:
            return ""
        nearest = [other for other in known if other != name and other.lower() == name.lower()]
        if nearest := nearest or difflib.get_close_matches(name, sorted(known), n=1):
            return f"did you mean `{nearest[0]}`?"
        return f"expected one of {quoted(known)}" if 0 < len(known) <= 24 else ""

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Every fault, in the order of the files and then of their lines."""
        files = {
            path: i for i, path in enumerate(dict.fromkeys(d.span.source.path for d in self._found))
        }
        return sorted(self._found, key=lambda d: (files[d.span.source.path], *d.span[1:3]))


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def count(number: int, one: str, many: str = "") -> str:
    return f"{number} {one if number == 1 else many or f'{one}s'}"


def brief(text: str) -> str:
    """User text, cut to a length that suits a message."""
    return text if len(text) <= 80 else text[:77] + "..."


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)
