"""Compare rendered files with a `generated/` folder, and bring it up to date in one step."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..source.project import UsageError
from ..source.transaction import transaction
from .render import FIXED_FILES, banner


@dataclass(frozen=True)
class FileChange:
    path: Path
    state: Literal["missing", "stale", "orphaned"]
    text: str | None


def pending_changes(folder: Path, files: Mapping[str, str]) -> list[FileChange]:
    """What differs, judged by content. An orphan is a file that `gen` wrote and would not now."""
    changes = []
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            changes.append(FileChange(path, "missing", text))
        elif path.read_text("utf-8", "replace") != text:  # A checkout's CRLF reads as LF.
            changes.append(FileChange(path, "stale", text))
    # A file that every library has may be damaged past recognition, and is still ours to repair.
    is_ours = any(_is_generated(folder, name) for name in files)
    for path in (change.path for change in changes if change.state == "stale"):
        name = path.relative_to(folder).as_posix()
        if not ((is_ours and name in FIXED_FILES) or banner(name).encode() in path.read_bytes()):
            raise UsageError(f"{path} was not written by `opweld gen`: move it, or delete it")
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name not in files and _is_generated(folder, name):
            changes.append(FileChange(path, "orphaned", None))
    return changes


def _is_generated(folder: Path, name: str) -> bool:
    if not (folder / name).is_file():
        return False
    mark = banner(name).encode()
    with (folder / name).open("rb") as file:
        return file.read(len(mark)) == mark


def apply(changes: list[FileChange]) -> None:
    """Make every change or none."""
    contents = {
        change.path: None if change.text is None else change.text.encode() for change in changes
    }
    with transaction(contents):
        # Python trusts bytecode by the second and the size, and a quick edit can keep both.
        for folder in {change.path.parent for change in changes}:
            shutil.rmtree(folder / "__pycache__", ignore_errors=True)
