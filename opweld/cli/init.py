"""`opweld init`."""

from __future__ import annotations

import io
import os
import shlex
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ..codegen.source.project import UsageError
from .app import app
from .gen import gen


def generate(library: Path, written: Mapping[Path, bytes]) -> None:
    """Run `gen`, and then say in brief what was written."""
    with redirect_stdout(io.StringIO()):
        gen(library)
    for path in (*written, f"{library / 'generated'}{os.sep}"):
        print(f"wrote {path}")


@app.command()
def init(
    name: Annotated[Path, typer.Argument(help="The project's folder, which names its package.")],
) -> None:
    """Start a project: a library with one working op, its tests and a CI workflow."""
    from . import scaffold

    library = name / scaffold.package_name(name)
    if name.is_file() or os.path.lexists(library):
        taken = name if name.is_file() else library
        raise UsageError(f"{taken} already exists, so nothing was written")
    files = scaffold.project_files(name)
    with scaffold.written(files, {}):
        generate(library, files)
    print(f"\nNext:\n  cd {shlex.quote(str(name))}\n  opweld test")
