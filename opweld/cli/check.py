"""`opweld check`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from ..codegen import workspace
from ..codegen.frontend.bodies import check_bodies
from ..codegen.frontend.truth_tests import check_truth_tests
from ..codegen.source import formats, project
from ..codegen.source.diagnostics import Report, count
from .app import Paths, app, complain, print_diagnostics


class Format(StrEnum):
    text = "text"
    json = "json"
    github = "github"


@app.command()
def check(
    paths: Paths = None,
    output: Annotated[Format, typer.Option("--format", help="How to print.")] = Format.text,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    run: Annotated[
        bool, typer.Option(help="Run composites' bodies on shapes. That imports their library.")
    ] = False,
) -> None:
    """Report every fault in native, Paddle or OneFlow files."""
    report = Report()
    found = workspace.read(paths or project.default_libraries(), report)
    sound = []
    for folder, loaded in found.native:
        errors = report.errors
        check_bodies(loaded.declared, folder, report)
        if run and report.errors == errors:
            sound.append((folder, loaded))
        else:
            check_truth_tests(loaded.declared, folder, report)
    if sound:
        from ..testing.isolation import check_composites

        check_composites(sound, report)
    diagnostics = report.diagnostics
    errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    warnings = len(diagnostics) - errors
    failed = bool(errors or (strict and warnings))
    if output is Format.json:
        print(formats.as_json(diagnostics, found.entries))
    else:
        if output is Format.github:
            print(
                *(f"{formats.as_annotation(diagnostic)}\n" for diagnostic in diagnostics),
                sep="",
                end="",
            )
        else:
            print_diagnostics(diagnostics)
        summary = [
            f"{count(found.entries, 'entry', 'entries')} checked",
            count(errors, "error") if errors else "no errors",
            *([count(warnings, "warning")] if warnings else []),
        ]
        (complain if failed else print)(", ".join(summary))
    raise typer.Exit(int(failed))
