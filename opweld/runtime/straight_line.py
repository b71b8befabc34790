"""Compile the straight-line code that the runtime writes for its hot paths."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import Any


def define(name: str, parameters: str, body: Iterable[str], /, **scope: Any) -> Any:
    """A function with these lines, whose global names are those in `scope`."""
    exec(_compiled("\n    ".join([f"def {name}({parameters}):", *body]) + "\n"), scope)
    return scope[name]


def listed(items: Iterable[object]) -> str:
    """A tuple of any length, as an expression or as the target of an assignment."""
    return f"({''.join(f'{item}, ' for item in items)})"


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<opweld>", "exec")
