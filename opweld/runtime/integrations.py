"""Make a library known to other packages. Each is imported only when it is asked for."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from .op import Op


def register_with_torch(library: ModuleType | None = None) -> None:
    """Define `torch.ops.<library>.<op>` for every op of a library, by default the built-in one.

    An op registers itself when it is first traced. Call this to use `torch.ops` directly, and
    before `torch.export.load`. Calling it again does nothing.
    """
    from .frameworks.torch.library import register

    library = import_module("opweld") if library is None else library
    if not (isinstance(library, ModuleType) and hasattr(library, "raw")):
        raise TypeError(
            f"register_with_torch: `library` must be an imported op library, got {library!r}"
        )
    for value in vars(import_module(".ops", library.raw.__package__)).values():
        if isinstance(value, Op):
            register(value)
