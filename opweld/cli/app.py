"""What the commands share. Each is a module that adds itself to `app`.

Every run imports them all, so import anything slow (NumPy, Jinja) inside the command.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ..codegen import workspace
from ..codegen.source.diagnostics import Diagnostic, Report, count

app = typer.Typer(
    help="Check op declarations, and generate their code.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

BY_DEFAULT = "By default, the library in the current project."
Paths = Annotated[list[Path] | None, typer.Argument(help=f"YAML files or folders. {BY_DEFAULT}")]


def complain(text: object) -> None:
    print(text, file=sys.stderr)


def stop_on_errors(report: Report) -> None:
    """Exit with 1 if there are errors, having printed them. Warnings are for `check`."""
    errors = [diagnostic for diagnostic in report.diagnostics if diagnostic.severity == "error"]
    if errors:
        print_diagnostics(errors)
        complain(count(len(errors), "error"))
        raise typer.Exit(1)


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        complain(diagnostic)


def read_or_stop(paths: Iterable[Path]) -> workspace.Workspace:
    report = Report()
    found = workspace.read(paths, report)
    stop_on_errors(report)
    return found
