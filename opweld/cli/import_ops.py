"""`opweld import`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ..codegen.source import project
from ..codegen.source.diagnostics import Report, Source, Span, count, printable, quoted
from ..codegen.source.names import check_name
from ..codegen.source.nodes import Scalar
from ..codegen.source.placeholders import PLACEHOLDER
from ..codegen.source.project import UsageError
from ..codegen.upstream.importer import (
    Imported,
    NoEquivalentError,
    as_file,
    drop_taken_aliases,
    import_op,
)
from ..codegen.upstream.model import Catalog, Entry, LegacyNames, Signature
from .app import app, complain, read_or_stop

_LIBRARY = "imported"


@app.command("import")
def import_ops(
    files: Annotated[list[Path], typer.Argument(help="Paddle's or OneFlow's files.")],
    ops: Annotated[
        list[str] | None,
        typer.Option(
            "--op",
            help="An op's name or legacy name. Repeat it for more; NAME:2 is an overload.",
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Import every op that can be.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(help="Start a library in this folder, or add to the one there."),
    ] = None,
    library: Annotated[
        str | None, typer.Option(help=f"A new library's name. By default, `{_LIBRARY}`.")
    ] = None,
) -> None:
    """Write native entries for upstream ops. TODO marks what upstream does not say."""
    from .scaffold.extending import ExistingLibrary

    if bool(ops) == everything:
        raise UsageError("give either `--op NAME` or `--all`")
    report = Report()
    new_name = _LIBRARY if library is None else library
    if not check_name(Scalar(Span(Source("")), new_name), "a library", report):
        raise UsageError(report.diagnostics[0].message)
    found = read_or_stop(files)
    if found.native or len(found.catalogs) != 1:
        raise UsageError("expected files in one upstream dialect, Paddle's or OneFlow's")
    catalog = found.catalogs[0]
    entries = catalog.entries
    if catalog.legacy and not entries:
        raise UsageError("the files hold only legacy names: give Paddle's op files too")
    existing = ExistingLibrary(out, library) if out and (out / project.OPS_FILE).is_file() else None
    names = ops or [name for name, entry in entries.items() if not entry.is_backward]
    choices = [_choose(name, entries, catalog.legacy) for name in names]
    chosen = dict(choices)
    if any(chosen[entry] != signatures for entry, signatures in choices):
        raise UsageError("a library can hold only one overload of an op")
    imported = list(_import_each(chosen, catalog))
    drop_taken_aliases(imported, existing.names() if existing else ())
    for op in () if everything else imported:
        for note in op.notes:
            complain(f"note: {op.name}: {printable(note)}")
    if everything:
        complain(f"{len(imported)} of {count(len(chosen), 'op')} imported")
    elif len(imported) < len(chosen):
        raise typer.Exit(1)
    if not out:
        print(as_file(imported, new_name), end="")
        return
    for path in existing.add(imported) if existing else _write_new(imported, new_name, out):
        print(f"added to {path}" if existing else f"wrote {path}")
    print(f"`opweld check {out}` points at each {PLACEHOLDER}")


def _choose(
    request: str, entries: dict[str, Entry], legacy: dict[str, LegacyNames]
) -> tuple[Entry, tuple[Signature, ...]]:
    name, colon, number = request.partition(":")
    base = entries.get(name.removesuffix("_"))
    if name not in entries and base and base.inplace:
        return replace(base, name=name), base.signatures
    entry = entries.get(name) or _by_legacy_name(name, entries, legacy)
    if entry.is_backward:
        forward = entry.forward.name.text if entry.forward else ""
        raise UsageError(f"`{name}` is a backward op: it is imported with its forward, `{forward}`")
    numbered = {str(i): (signature,) for i, signature in enumerate(entry.signatures, 1)}
    if colon and number not in numbered:
        raise UsageError(f"`{name}` has {count(len(numbered), 'signature')}, numbered from 1")
    return entry, numbered[number] if colon else entry.signatures


def _by_legacy_name(name: str, entries: dict[str, Entry], legacy: dict[str, LegacyNames]) -> Entry:
    renamed = {op: names.op for op, names in legacy.items() if names.op}
    meant = [op for op, old in renamed.items() if old == name]
    given = [op for op in meant if op in entries]
    if len(given) == 1:
        return entries[given[0]]
    if not meant:
        raise project.no_such_op(
            name, [*entries, *(renamed[op] for op in renamed if op in entries)]
        )
    advice = "name one of them" if given else "give the file that declares it"
    raise UsageError(
        printable(f"`{name}` is the legacy name of {quoted(given or meant)}: {advice}")
    )


def _import_each(
    chosen: dict[Entry, tuple[Signature, ...]], catalog: Catalog
) -> Iterator[Imported]:
    for entry, signatures in chosen.items():
        try:
            if len(signatures) > 1:
                options = (f"`--op {entry.name}:{i}` for {s}" for i, s in enumerate(signatures, 1))
                raise NoEquivalentError(
                    "it is overloaded, and a native op has one signature", *options
                )
            yield import_op(entry, signatures[0], catalog)
        except NoEquivalentError as error:
            complain(f"{entry.span}: `{entry.name}` has no native equivalent:")
            complain("\n".join(f"    {printable(reason)}" for reason in error.args))


def _write_new(imported: list[Imported], library: str, folder: Path) -> list[Path]:
    from . import scaffold

    if folder.is_file():
        raise UsageError(f"{folder} is a file: give `--out` the library's folder")
    files = {
        folder / project.OPS_FILE: as_file(imported, library, backward=False).encode(),
        folder / project.BACKWARD_FILE: as_file(imported, library, forward=False).encode(),
    }
    with scaffold.written(files, {}):
        return list(files)
