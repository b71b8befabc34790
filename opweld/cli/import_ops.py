"""`opweld import`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..codegen.source import project
from ..codegen.source.diagnostics import Report, Source, Span, count, printable
from ..codegen.source.names import check_name
from ..codegen.source.nodes import Scalar
from ..codegen.source.placeholders import PLACEHOLDER
from ..codegen.source.project import UsageError
from ..codegen.upstream.importer import Imported, NoEquivalentError, as_file, import_op
from ..codegen.upstream.model import Catalog, Entry, Signature
from .app import app, complain, read_or_stop


@app.command("import")
def import_ops(
    files: Annotated[list[Path], typer.Argument(help="Paddle's or OneFlow's files.")],
    ops: Annotated[
        list[str] | None,
        typer.Option("--op", help="An op to import. Repeat it for more; NAME:2 is an overload."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Import every op that can be.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="Write ops.yaml and backward.yaml here, instead of printing."),
    ] = None,
    library: Annotated[str, typer.Option(help="The new library's name.")] = "imported",
) -> None:
    """Write native entries for upstream ops. TODO marks what upstream does not say."""
    if bool(ops) == everything:
        raise UsageError("give either `--op NAME` or `--all`")
    report = Report()
    if not check_name(Scalar(Span(Source("")), library), "a library", report):
        raise UsageError(report.diagnostics[0].message)
    found = read_or_stop(files)
    if found.native or len(found.catalogs) != 1:
        raise UsageError("expected files in one upstream dialect, Paddle's or OneFlow's")
    catalog = found.catalogs[0]
    entries = catalog.entries
    names = ops or [name for name, entry in entries.items() if not entry.is_backward]
    chosen = dict(_choose(name, entries) for name in names)
    if len(chosen) < len(set(names)):
        raise UsageError("a library can hold only one overload of an op")
    imported = list(_import_each(chosen, catalog, show_notes=not everything))
    if everything:
        complain(f"{len(imported)} of {count(len(chosen), 'op')} imported")
    elif len(imported) < len(chosen):
        raise typer.Exit(1)
    if out:
        _write(imported, library, out)
    else:
        print(as_file(imported, library), end="")


def _choose(request: str, entries: dict[str, Entry]) -> tuple[Entry, tuple[Signature, ...]]:
    name, colon, number = request.partition(":")
    if name not in entries:
        raise project.no_such_op(name, entries)
    entry = entries[name]
    if entry.is_backward:
        forward = entry.forward.name.text if entry.forward else ""
        raise UsageError(f"`{name}` is a backward op: it is imported with its forward, `{forward}`")
    numbered = {str(i): (signature,) for i, signature in enumerate(entry.signatures, 1)}
    if colon and number not in numbered:
        raise UsageError(f"`{name}` has {count(len(numbered), 'signature')}, numbered from 1")
    return entry, numbered[number] if colon else entry.signatures


def _import_each(
    chosen: dict[Entry, tuple[Signature, ...]], catalog: Catalog, show_notes: bool
) -> Iterator[Imported]:
    for entry, signatures in chosen.items():
        try:
            if len(signatures) > 1:
                options = (f"`--op {entry.name}:{i}` for {s}" for i, s in enumerate(signatures, 1))
                raise NoEquivalentError(
                    "it is overloaded, and a native op has one signature", *options
                )
            imported = import_op(entry, signatures[0], catalog)
        except NoEquivalentError as error:
            complain(f"{entry.span}: `{entry.name}` has no native equivalent:")
            complain("\n".join(f"    {printable(reason)}" for reason in error.args))
            continue
        for note in imported.notes if show_notes else ():
            complain(f"note: {entry.name}: {printable(note)}")
        yield imported


def _write(imported: list[Imported], library: str, folder: Path) -> None:
    from ..codegen.emit import writer

    texts = {
        folder / project.OPS_FILE: as_file(imported, library, backward=False),
        folder / "backward.yaml": as_file(imported, library, forward=False),
    }
    for path in texts:
        if path.exists():
            raise UsageError(f"{path} exists: leave out `--out`, and paste the entries into it")
    writer.apply([writer.FileChange(path, "missing", text) for path, text in texts.items()])
    print(*(f"wrote {path}" for path in texts), sep="\n")
    print(f"`opweld check {folder}` points at each {PLACEHOLDER}")
