"""The disk cache of cubins, and of the PTX that the emulator runs.

It takes no locks. An entry appears by an atomic rename and carries its own checksum, so a race
or a damaged file costs a compile and nothing else; so does a folder that cannot be written.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from ..plan import Unit
from . import nvrtc

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("OPWELD_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opweld"


def cubin(unit: Unit) -> bytes:
    """The unit's cubin, compiled now if the cache has no sound copy."""
    return _kept(f"{unit.name}-{_key(unit)}", lambda: nvrtc.compile_unit(unit)[0])


def ptx(unit: Unit) -> str:
    """It names its sources by their paths, so those are in its key."""
    name = f"{unit.name}-{_key(unit, unit.include_folders)}.ptx"
    return _kept(name, lambda: nvrtc.compile_to_ptx(unit)).decode(errors="replace")


def _kept(name: str, make: Callable[[], bytes]) -> bytes:
    path = folder() / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(binary).digest() == checksum:
            return binary
    binary = make()
    draft = path.with_name(f".{secrets.token_hex(8)}")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return binary


def _key(unit: Unit, *more: object) -> str:
    sources = [(path.name, text) for path, text in nvrtc.headers(unit).items()]
    major, _ = nvrtc.version()  # Any driver of that major version loads the cubin.
    facts = (major, nvrtc.OPTIONS, unit.options, unit.architecture, unit.source, sources)
    return hashlib.sha256(repr((*facts, *more)).encode()).hexdigest()[:40]
