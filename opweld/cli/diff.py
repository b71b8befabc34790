"""`opweld diff`."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..codegen import workspace
from ..codegen.ir.ops import Library
from ..codegen.source import project
from ..codegen.source.diagnostics import Report, count, printable
from ..codegen.source.project import UsageError
from ..codegen.workspace import Workspace
from .app import BY_DEFAULT, app, read_or_stop, stop_on_errors


@app.command()
def diff(
    old: Annotated[str, typer.Argument(help="A folder or file, or a git revision of NEW.")],
    new: Annotated[Path | None, typer.Argument(help=f"A folder or file. {BY_DEFAULT}")] = None,
) -> None:
    """Say what changed, and fail if a caller would break."""
    paths = [new] if new else project.default_libraries()
    is_path = bool(old) and Path(old).exists()
    if is_path and len(paths) > 1:
        raise UsageError("this project has several libraries: name the one to compare as NEW")
    lines = []
    for path in paths:
        after = read_or_stop([path])
        before = read_or_stop([Path(old)]) if is_path else _read_revision(old, path)
        lines += list(_changes(before, after))
    for breaks, text in lines:
        print(f"{'breaking' if breaks else 'compatible'}: {printable(text)}")
    broken = sum(breaks for breaks, _ in lines)
    print(f"{count(len(lines), 'change')}, {broken or 'none'} breaking" if lines else "no changes")
    raise typer.Exit(int(broken > 0))


def _read_revision(revision: str, path: Path) -> Workspace:
    from ..codegen.diff.revisions import check_out

    folder = path if path.is_dir() else path.parent
    report = Report()
    with tempfile.TemporaryDirectory() as copy:
        if (start := check_out(revision, path, Path(copy))) is None:
            return Workspace()
        if (path / project.OPS_FILE).is_file() and not (start / project.OPS_FILE).is_file():
            return Workspace()
        found = workspace.read([start], report, lambda path: f"{revision}:{folder / path.name}")
    stop_on_errors(report)
    return found


def _changes(old: Workspace, new: Workspace) -> Iterator[tuple[bool, str]]:
    from ..codegen.diff.native import compare_libraries
    from ..codegen.diff.upstream import compare_catalogs
    from ..codegen.upstream.model import Catalog

    was, now = _dialects(old), _dialects(new)
    if was and was != now:
        raise UsageError(f"cannot compare {was} files with {now} files")
    if new.catalogs and not any(catalog.named for catalog in (*old.catalogs, *new.catalogs)):
        raise UsageError("these files declare no ops, and legacy names are not compared")
    before, after = (next(iter(side.libraries), Library("", ())) for side in (old, new))
    changes = list(compare_libraries(before, after))
    earlier = {catalog.dialect: catalog for catalog in old.catalogs}
    for catalog in new.catalogs:
        changes += compare_catalogs(earlier.get(catalog.dialect, Catalog(catalog.dialect)), catalog)
    return ((change.breaks, f"{name}: {change.text}") for name, change in changes)


def _dialects(found: Workspace) -> str:
    names = [*(["native"] if found.native else []), *sorted(c.dialect for c in found.catalogs)]
    return " and ".join(names)
