"""The disk cache of cubins.

It takes no locks. An entry appears by an atomic rename and carries its own checksum, so a race
or a damaged file costs a compile and nothing else; so does a folder that cannot be written.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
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
    path = folder() / f"{unit.name}-{_key(unit)}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, binary = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(binary).digest() == checksum:
            return binary
    binary, _ = nvrtc.compile_unit(unit)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(binary).digest() + binary)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return binary


def _key(unit: Unit) -> str:
    sources = [(path.name, text) for path, text in nvrtc.headers(unit).items()]
    major, _ = nvrtc.version()  # Any driver of that major version loads the cubin.
    facts = (major, nvrtc.OPTIONS, unit.options, unit.architecture, unit.source, sources)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:40]
