"""Change several files so that either every change is made or none is."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGHUP", "SIGINT", "SIGTERM")]


@contextmanager
def transaction(contents: Mapping[Path, bytes | None]) -> Iterator[None]:
    """Give each file its content, or remove it for None. If the block raises, undo it all."""
    with _signals_deferred(), ExitStack() as undo:
        for path, data in contents.items():
            # Each step's undoing is registered before the step, so nothing can fall between them.
            for parent in reversed(path.parents):
                if not parent.exists():
                    undo.callback(_remove_if_empty, parent)
                    parent.mkdir()
            undo.callback(_put, path, path.read_bytes() if path.exists() else None)
            _put(path, data)
        yield
        undo.pop_all()


def _put(path: Path, data: bytes | None) -> None:
    if data is None:
        path.unlink(missing_ok=True)
        return
    path = path.resolve()  # A link stays a link.
    if path.exists() and path.read_bytes() == data:
        return
    with tempfile.TemporaryDirectory(prefix=".opweld-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Deliver a signal that would stop the process only once the block has ended."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        kind: signal.signal(kind, lambda number, _: received.append(number))
        for kind in (_SIGNALS if is_main else ())
    }
    try:
        yield
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
        for number in received:
            signal.raise_signal(number)
