"""`opweld new`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..codegen import workspace
from ..codegen.source import project
from ..codegen.source.diagnostics import Report
from ..codegen.source.project import UsageError
from .app import BY_DEFAULT, app, read_or_stop
from .init import generate


@app.command()
def new(
    op: Annotated[str, typer.Argument(help="The op's name.")],
    folder: Annotated[
        Path | None, typer.Argument(help=f"A folder with an ops.yaml. {BY_DEFAULT}")
    ] = None,
) -> None:
    """Add a hand-written op: two YAML entries, a .cu and a .py, which work as they stand."""
    from . import scaffold

    folder, *others = [folder] if folder else project.default_libraries()
    if others:
        names = ", ".join(map(str, [folder, *others]))
        raise UsageError(f"this project has several libraries, so name one: {names}")
    before = read_or_stop([folder]).libraries
    if folder.is_file() or not before:
        raise UsageError(f"{folder} is not a library: name a folder with an {project.OPS_FILE}")
    files = scaffold.op_files(folder, before[0], op)
    entries = scaffold.op_entries(folder, op)
    with scaffold.written(files, entries):
        report = Report()
        after = workspace.read([folder], report).libraries
        if not after or replace(after[0], ops=after[0].ops[:-1]) != before[0]:
            errors = [
                diagnostic.message
                for diagnostic in report.diagnostics
                if diagnostic.severity == "error"
            ]
            reason = errors[0] if errors else "the entry would change the op before it"
            raise UsageError(f"cannot add `{op}` to {folder}, so nothing was written: {reason}")
        generate(folder, entries | files)
