"""`opweld list` and `opweld show`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ..codegen.emit import describe
from ..codegen.source import project
from ..codegen.upstream import describe as describe_upstream
from ..codegen.workspace import Workspace
from .app import Paths, app, read_or_stop


@app.command("list")
def list_ops(paths: Paths = None) -> None:
    """List the ops. Outside a project, those that opweld ships."""
    found = _read(paths)
    listings = [
        *map(describe.listing, found.libraries),
        *map(describe_upstream.listing, found.catalogs),
    ]
    for listing in filter(None, listings):
        print(listing)


@app.command()
def show(op: Annotated[str, typer.Argument(help="The op's name.")], paths: Paths = None) -> None:
    """Print an op's declaration and its gradient's."""
    found = _read(paths)
    known: dict[str, Callable[[], str]] = {}
    for catalog in found.catalogs:
        for name, entry in catalog.entries.items():
            known[name] = partial(describe_upstream.declaration, entry, catalog)
    for declared in (op for library in found.libraries for op in library.ops):
        for name in (
            declared.name,
            *declared.aliases,
            *([declared.gradient.op.name] if declared.gradient else []),
        ):
            known[name] = partial(describe.declaration, declared)
    if op not in known:
        raise project.no_such_op(op, known)
    print(known[op](), end="")


def _read(paths: list[Path] | None) -> Workspace:
    return read_or_stop(paths or project.libraries_near(Path.cwd()) or [project.BUILT_IN])
