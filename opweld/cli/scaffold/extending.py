"""Add imported entries to a library that exists, and that may still hold placeholders."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...codegen import workspace
from ...codegen.frontend.library import Loaded
from ...codegen.source.diagnostics import Report, quoted
from ...codegen.source.fields import Fields
from ...codegen.source.nodes import Mapping, read_file
from ...codegen.source.project import BACKWARD_FILE, OPS_FILE, UsageError
from ...codegen.upstream.importer import Imported, as_entries, as_file, op_spelling
from . import appending, written


class ExistingLibrary:
    def __init__(self, folder: Path, name: str | None) -> None:
        """`name` is what the user says that the library is named, if anything."""
        self.folder = folder
        self.loaded = self._read(f"{folder} has an error")
        document = read_file(folder / OPS_FILE, Report())
        assert document is not None and isinstance(document.root, Mapping)
        stated = Fields(document.root, "", (), Report()).text("library")
        if name and stated and name != stated:
            raise UsageError(f"{folder} holds the library `{stated}`: leave out `--library {name}`")

    def names(self) -> Iterator[str]:
        """Every op's name and alias. They come from the text, since an unfilled entry has no op."""
        for fields, _ in self.loaded.declared:
            yield (name := _name(fields))
            aliases = fields.scalar_mapping("aliases")
            yield from (alias.text for alias, target in aliases if target.text == name)
            if fields.text("backward") == "auto":
                yield f"{name}_grad"

    def add(self, ops: list[Imported]) -> list[Path]:
        """Append every entry or none, and give the files that changed."""
        taken = {op_spelling(name): name for name in self.names()}
        spellings = (op_spelling(name) for op in ops for name in op.names)
        if clashes := [taken[spelling] for spelling in spellings if spelling in taken]:
            raise UsageError(f"{self.folder} already has {quoted(clashes)}, so nothing was written")
        edited = {}
        for path, entries in (
            (self.folder / OPS_FILE, as_entries(ops, backward=False)),
            (self.folder / BACKWARD_FILE, as_entries(ops, forward=False)),
        ):
            if entries:
                data = (
                    path.read_bytes() if path.exists() else as_file([], "", forward=False).encode()
                )
                edited[path] = appending.with_entry(data, entries, path)
        with written({}, edited):
            after = self._read(f"the entries do not fit {self.folder}")
            kept = {_name(fields): op for fields, op in after.declared}
            for fields, op in self.loaded.declared:
                if kept.get(name := _name(fields)) != op:
                    raise UsageError(f"the entries would change `{name}`, so nothing was written")
        return list(edited)

    def _read(self, problem: str) -> Loaded:
        report = Report()
        found = workspace.read([self.folder], report)
        if not found.native:
            raise UsageError(f"{self.folder} holds upstream files, not a library to add to")
        for fault in report.diagnostics:
            if fault.severity == "error" and fault.code != "unfilled":
                raise UsageError(f"{problem}, so nothing was written:\n{fault}")
        return found.native[0][1]


def _name(fields: Fields) -> str:
    return fields.text("backward_op") or fields.text("op")
