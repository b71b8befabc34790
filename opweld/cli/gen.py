"""`opweld gen`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..codegen import workspace
from ..codegen.frontend.bodies import check_bodies
from ..codegen.source import project
from ..codegen.source.diagnostics import Report
from ..codegen.source.project import UsageError
from .app import BY_DEFAULT, app, complain, print_diagnostics, stop_on_errors


@app.command()
def gen(
    folder: Annotated[
        Path | None, typer.Argument(help=f"A folder with an ops.yaml. {BY_DEFAULT}")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if anything is out of date.")
    ] = False,
) -> None:
    """Regenerate a library's generated/ folder."""
    from ..codegen.emit import render, writer

    if folder and folder.is_file():
        raise UsageError(f"{folder} is a file: name the folder that holds {project.OPS_FILE}")
    report = Report()
    found = workspace.read([folder] if folder else project.default_libraries(), report)
    if found.catalogs:
        raise UsageError(
            f"these files are in {found.catalogs[0].dialect}'s dialect, which declares no shapes: "
            "convert their ops with `opweld import`"
        )
    stop_on_errors(report)
    changes = {}
    for project_files, loaded in found.native:
        assert loaded.library is not None
        # A body is often written after its declaration has been generated.
        check_bodies(loaded.declared, project_files, report, "warning")
        files = render.render(loaded.library, project_files)
        changes[project_files] = writer.pending_changes(project_files / "generated", files)
        if not (check or (project_files / "__init__.py").exists()):
            package = render.package_init(loaded.library)
            changes[project_files].append(
                writer.FileChange(project_files / "__init__.py", "missing", package)
            )
    print_diagnostics(report.diagnostics)
    if not check:
        writer.apply([change for pending in changes.values() for change in pending])
    for project_files, pending in changes.items():
        for change in pending:
            done = "removed" if change.text is None else "wrote"
            print(f"{change.path}: {change.state}" if check else f"{done} {change.path}")
        if not pending:
            print(f"{project_files / 'generated'} is up to date")
    if check and any(changes.values()):
        complain("error: the generated code is out of date; run `opweld gen`")
        raise typer.Exit(1)
