"""Print diagnostics for a person, for a program, or for GitHub's annotations."""

from __future__ import annotations

import json
from collections.abc import Sequence

from .diagnostics import Diagnostic

_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = {**_IN_MESSAGE, ord(":"): "%3A", ord(","): "%2C"}


def as_json(diagnostics: Sequence[Diagnostic], entries: int) -> str:
    records = [
        {
            "file": diagnostic.span.source.path,
            "line": diagnostic.span.line,
            "column": diagnostic.span.column,
            "severity": diagnostic.severity,
            "code": diagnostic.code,
            "message": _with_hint(diagnostic),
        }
        for diagnostic in diagnostics
    ]
    return json.dumps({"ops": entries, "diagnostics": records}, indent=2)


def as_annotation(diagnostic: Diagnostic) -> str:
    """A GitHub Actions workflow command."""
    source, line, column, _ = diagnostic.span
    place = f"file={source.path.translate(_IN_PROPERTY)},line={line},col={column}"
    message = _with_hint(diagnostic).translate(_IN_MESSAGE)
    return f"::{diagnostic.severity} {place},title={diagnostic.code}::{message}"


def _with_hint(diagnostic: Diagnostic) -> str:
    return f"{diagnostic.message}; {diagnostic.hint}" if diagnostic.hint else diagnostic.message
