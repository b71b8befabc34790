"""The `opweld` command. It exits with 0, with 1 for faults, or with 2 for wrong usage."""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from .. import __version__
from ..codegen.source.project import UsageError
from . import about, bench, browse, build, check, diff, gen, import_ops, init, new, test
from .app import app, complain

__all__ = ["main", "run"]

_COMMANDS = about, bench, browse, build, check, diff, gen, import_ops, init, new, test
"""Importing each of these adds its commands to `app`."""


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


def run(args: Sequence[str] | None = None) -> int:
    """Run one command line, by default the process's own, and give its exit status."""
    try:
        app(args, prog_name="opweld")
    except SystemExit as stop:
        return int(stop.code or 0)
    except (UsageError, OSError) as error:
        complain(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    return 0


def main() -> None:
    # A run builds millions of nodes and frees none; collecting makes large files superlinear.
    gc.disable()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(run())
