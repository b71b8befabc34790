"""The `opweld` command. It exits with 0, with 1 for faults, or with 2 for wrong usage."""

from __future__ import annotations

import gc
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from . import describe, project
from .diagnostics import Report
from .ir import Library
from .library import load
from .project import UsageError

app = typer.Typer(
    help="Check op declarations, and generate their code.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DEFAULT = "By default, the library in the current project."
Paths = Annotated[list[Path] | None, typer.Argument(help=f"YAML files or folders. {_DEFAULT}")]
Folder = Annotated[Path | None, typer.Argument(help=f"A folder with an ops.yaml. {_DEFAULT}")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opweld {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def check(paths: Paths = None) -> None:
    """Report every fault in the declarations."""
    report = Report()
    groups = project.group_files(paths or project.default_libraries())
    entries = sum(load(files, report).entries for files in groups)
    _stop_on_errors(report)
    print(f"{_count(entries, 'entry', 'entries')} checked, no errors")


@app.command()
def gen(
    folder: Folder = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing; fail if anything is out of date.")
    ] = False,
) -> None:
    """Regenerate a library's generated/ folder."""
    from . import render, writer  # Jinja is not needed by the other commands.

    if folder and folder.is_file():
        raise UsageError(f"{folder} is a file: name the folder that holds {project.OPS_FILE}")
    folders = [folder] if folder else project.default_libraries()
    changes = {
        each: writer.pending_changes(each / "generated", render.render(library))
        for each, library in zip(folders, _libraries(folders), strict=True)
    }
    for each, pending in changes.items():
        if not check:
            writer.apply(pending, each)
        for change in pending:
            done = "removed" if change.text is None else "wrote"
            print(f"{change.path}: {change.state}" if check else f"{done} {change.path}")
        if not pending:
            print(f"{each / 'generated'} is up to date")
    if check and any(changes.values()):
        print("error: the generated code is out of date; run `opweld gen`", file=sys.stderr)
        raise typer.Exit(1)


@app.command("list")
def list_ops(paths: Paths = None) -> None:
    """List the ops. Outside a project, those that opweld ships."""
    for library in _libraries(paths or _project_or_built_in()):
        print(describe.listing(library))


@app.command()
def show(op: Annotated[str, typer.Argument(help="The op's name.")], paths: Paths = None) -> None:
    """Print an op's declaration and its gradient's."""
    known = {
        name: each
        for library in _libraries(paths or _project_or_built_in())
        for each in library.ops
        for name in (each.name, *each.aliases, *([each.gradient.op.name] if each.gradient else []))
    }
    if op not in known:
        raise UsageError(
            f"there is no op `{op}`; {Report().suggest(op, known) or 'see `opweld list`'}"
        )
    print(describe.declaration(known[op]), end="")


@app.command()
def doctor() -> None:
    """Show the backends, the card, the versions, and what to install."""
    from .doctor import print_findings

    print_findings()


def _project_or_built_in() -> list[Path]:
    return project.libraries_near(Path.cwd()) or [project.BUILT_IN]


def _libraries(paths: list[Path]) -> list[Library]:
    report = Report()
    loaded = [load(files, report).library for files in project.group_files(paths)]
    _stop_on_errors(report)
    return [library for library in loaded if library]


def _stop_on_errors(report: Report) -> None:
    diagnostics = report.diagnostics
    for diagnostic in diagnostics:
        print(diagnostic, file=sys.stderr)
    if errors := sum(each.severity == "error" for each in diagnostics):
        print(_count(errors, "error", "errors"), file=sys.stderr)
        raise typer.Exit(1)


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def main() -> None:
    # A run builds millions of nodes and frees none; collecting makes large files superlinear.
    gc.disable()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opweld")
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
