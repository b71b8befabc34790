"""Find the Python functions that a declaration names, and read what they return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def resolve(op: str, generated_package: str | None, path: str) -> Callable[..., Any]:
    """The function at `path`, which is relative to the library that holds the generated code."""
    library = (generated_package or "").rpartition(".")[0]
    module, _, name = f"{library}.{path}".lstrip(".").rpartition(".")
    try:
        function: Callable[..., Any] | None = getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ImportError(
            f"{op}: its declaration names `{path}`, but there is no `{module}`"
        ) from None
    if function is None:
        raise ImportError(f"{op}: its declaration names `{path}`, but `{module}` has no `{name}`")
    return function


def by_name(op: str, path: str, result: Any, outputs: Sequence[str]) -> Mapping[str, Any]:
    """A body returns one value, a tuple in the declared order, or a dict by name."""
    if isinstance(result, Mapping):
        if unknown := [name for name in result if name not in outputs]:
            raise ValueError(
                f"{op}: `{path}` returned `{unknown[0]}`, which is not among {list(outputs)}"
            )
        return result
    values = result if isinstance(result, tuple) else (result,)
    if len(values) != len(outputs):
        raise ValueError(
            f"{op}: `{path}` returned {len(values)} values for the outputs {list(outputs)}"
        )
    return dict(zip(outputs, values, strict=True))


def on_demand() -> Any:
    """That module runs the generator, which lies above the runtime and takes a while to import."""
    return import_module("opweld.on_demand")
