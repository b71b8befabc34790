"""From a translation unit to its kernels, through a disk cache of PTX."""

from __future__ import annotations

import secrets
from functools import lru_cache
from pathlib import Path

from opweld.runtime.cuda import cache, nvrtc

from .kernel import Kernel
from .ptx import Module

_FOLDER = Path(__file__).parents[2] / "build" / "ptx"


def ptx_of(unit: nvrtc.Unit) -> str:
    path = _FOLDER / f"{unit.name}-{cache._key(unit)}.ptx"
    if not path.exists():
        text = nvrtc.compile_to_ptx(unit)
        _FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}")
        draft.write_text(text)
        draft.replace(path)
    return path.read_text()


@lru_cache(maxsize=64)
def kernels_of(unit: nvrtc.Unit, names: tuple[str, ...]) -> tuple[Kernel, ...]:
    module = Module(ptx_of(unit))
    return tuple(Kernel(module, name) for name in names)
