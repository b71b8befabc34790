"""Read whatever paths a command is given: native libraries, and files in an upstream dialect."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from . import upstream
from .frontend.library import Loaded, load_documents
from .ir.ops import Library
from .source import project
from .source.diagnostics import Report
from .source.nodes import Document, read_file
from .source.project import OPS_FILE, UsageError
from .upstream import paddle_compat
from .upstream.model import Catalog, Dialect


@dataclass
class Workspace:
    native: list[tuple[Path, Loaded]] = field(default_factory=list)
    """Each native library, with its folder."""
    catalogs: list[Catalog] = field(default_factory=list)
    """One for each upstream dialect that was met."""

    @property
    def libraries(self) -> list[Library]:
        return [loaded.library for _, loaded in self.native if loaded.library]

    @property
    def entries(self) -> int:
        return sum(loaded.entries for _, loaded in self.native) + sum(
            c.count for c in self.catalogs
        )


def read(paths: Iterable[Path], report: Report, label: Callable[[Path], str] = str) -> Workspace:
    """Read and check the paths. `label` gives a file's name in diagnostics.

    A native file brings its other half with it. An upstream file is checked against the others of
    its dialect that were given, and a Paddle file brings only the legacy names beside it.
    """
    files = _Files(report, label)
    groups: dict[Path, list[Path]] = {}
    sets: dict[Dialect, dict[int, Document]] = {}
    for path in paths:
        found = files.upstream(path)
        for dialect, document in found:
            sets.setdefault(dialect, {})[id(document)] = document
        if not found:
            group = project.library_files(path)
            groups.setdefault(group[0].resolve(), group)
    workspace = Workspace()
    for group in groups.values():
        documents = [files.read(path) for path in group]
        if not all(documents):  # The file that cannot be read may have been in any dialect.
            documents = [None if d and upstream.dialect_of(d) else d for d in documents]
        workspace.native.append((group[0].parent, load_documents(documents, report)))
    for dialect, members in sets.items():
        workspace.catalogs.append(upstream.read_catalog(dialect, members.values(), report))
    return workspace


class _Files:
    """Parses each file once."""

    def __init__(self, report: Report, label: Callable[[Path], str]) -> None:
        self._report = report
        self._label = label
        self._documents: dict[Path, Document | None] = {}

    def read(self, path: Path) -> Document | None:
        if (key := path.resolve()) not in self._documents:
            self._documents[key] = read_file(path, self._report, self._label(path))
        return self._documents[key]

    def upstream(self, path: Path) -> list[tuple[Dialect, Document]]:
        """The file, or those of the folder that opweld reads, if in an upstream dialect."""
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        if not path.is_dir():
            documents = [self.read(path)]
            if documents[0] and upstream.dialect_of(documents[0]) == "Paddle":
                documents += self._table_beside(path)
        elif (path / OPS_FILE).is_file() and not self.upstream(path / OPS_FILE):
            return []
        else:
            files = sorted(file for file in path.iterdir() if project.is_yaml(file))
            documents = [d for d in map(self.read, files) if d and upstream.is_readable(d)]
        return [(dialect, d) for d in documents if d and (dialect := upstream.dialect_of(d))]

    def _table_beside(self, path: Path) -> list[Document]:
        beside = path.with_name(paddle_compat.FILE)
        document = self.read(beside) if beside.is_file() else None
        return [document] if document and paddle_compat.is_table(document) else []
