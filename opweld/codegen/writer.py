"""Compare rendered files with a `generated/` folder, and bring it up to date in one step."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .project import UsageError
from .render import banner


@dataclass(frozen=True)
class Change:
    path: Path
    state: Literal["missing", "stale", "orphaned"]
    text: str | None


def pending_changes(folder: Path, files: Mapping[str, str]) -> list[Change]:
    """What differs, judged by content. An orphan is a file that `gen` wrote and would not now."""
    changes = []
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            changes.append(Change(path, "missing", text))
        elif path.read_text("utf-8", "replace") != text:  # A checkout's CRLF reads as LF.
            changes.append(Change(path, "stale", text))
    stale = [change.path for change in changes if change.state == "stale"]
    # A damaged file may have lost its banner, but not every file will have.
    if stale and not any(_is_generated(folder, name) for name in files):
        raise UsageError(f"{stale[0]} was not written by `opweld gen`: move it, or delete it")
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name not in files and _is_generated(folder, name):
            changes.append(Change(path, "orphaned", None))
    return changes


def _is_generated(folder: Path, name: str) -> bool:
    if not (folder / name).is_file():
        return False
    mark = banner(name).encode()
    with (folder / name).open("rb") as file:
        return file.read(len(mark)) == mark


def apply(changes: list[Change], library: Path) -> None:
    """Make every change or none: stage the new files, swap them in, and undo on any failure."""
    if not changes:
        return
    with tempfile.TemporaryDirectory(prefix=".opweld-", dir=library) as name, ExitStack() as undo:
        stage = Path(name)
        for i, change in enumerate(changes):
            if change.text is not None:
                (stage / f"{i}.new").write_text(change.text, "utf-8", newline="\n")
        for i, change in enumerate(changes):
            for parent in reversed(change.path.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            if change.state != "missing":
                os.replace(change.path, stage / f"{i}.old")
                undo.callback(os.replace, stage / f"{i}.old", change.path)
            if change.text is not None:
                os.replace(stage / f"{i}.new", change.path)
                undo.callback(change.path.unlink)
        undo.pop_all()
    # Python trusts bytecode by the second and the size, and a quick edit can keep both.
    for folder in {change.path.parent for change in changes}:
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
