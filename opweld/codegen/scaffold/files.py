"""Write files so that a failure, even in a later step, leaves everything as it was."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..project import UsageError


@contextmanager
def written(new: Mapping[Path, bytes], edited: Mapping[Path, bytes]) -> Iterator[None]:
    """Write the files, and undo it all if the block raises. None of `new` may exist."""
    for path in new:
        if os.path.lexists(path):
            raise UsageError(f"{path} already exists, so nothing was written")
    for path in edited:
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"{path} is read-only, so nothing was written")
    with ExitStack() as undo:
        for path, data in {**new, **edited}.items():
            if path in edited and path.exists():
                before = path.read_bytes()
                _replace(path, data)
                undo.callback(_replace, path, before)
                continue
            for parent in reversed(path.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(_remove_if_empty, parent)
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(data)
        yield
        undo.pop_all()


def _replace(path: Path, data: bytes) -> None:
    path = path.resolve()  # A link stays a link.
    with tempfile.TemporaryDirectory(prefix=".opweld-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        shutil.copymode(path, draft)
        draft.replace(path)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
