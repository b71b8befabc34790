"""Open a library: its declarations, and the generated code that matches them."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..codegen import workspace
from ..codegen.emit import render, writer
from ..codegen.ir.lists import by_position
from ..codegen.ir.ops import Library, Op
from ..codegen.source import project
from ..codegen.source.diagnostics import Report
from ..codegen.source.names import usable_name
from ..codegen.source.project import UsageError
from .shapes import free_lets

Location = str | os.PathLike[str] | ModuleType
"""A library's folder, or its imported package."""


@dataclass(frozen=True)
class Subject:
    """An op's declaration, with its generated function."""

    op: Op
    function: Callable[..., Any]

    @cached_property
    def by_position(self) -> set[str]:
        return by_position(self.op)

    @cached_property
    def free_lets(self) -> dict[str, set[str]]:
        return free_lets(self.op)


def folder_of(library: Location) -> Path:
    if not isinstance(library, ModuleType):
        return Path(library)
    if not hasattr(library, "__path__"):
        raise UsageError(f"`{library.__name__}` is a module; expected a library's package")
    return Path(next(iter(library.__path__)))


def declarations(library: Location) -> Library:
    folder = folder_of(library)
    if folder.is_file():
        raise UsageError(f"{folder} is a file: name the folder that holds {project.OPS_FILE}")
    report = Report()
    found = workspace.read([folder], report)
    if errors := [
        str(diagnostic) for diagnostic in report.diagnostics if diagnostic.severity == "error"
    ]:
        raise UsageError("\n".join([f"the declarations in {folder} have faults:", *errors]))
    if not found.libraries:
        raise UsageError(f"{folder} is in an upstream dialect: convert it with `opweld import`")
    return found.libraries[0]


def subjects(libraries: Sequence[Location], names: Sequence[str] = ()) -> list[Subject]:
    """The named ops, or all. An alias or a gradient op's name stands for its op."""
    found: list[tuple[set[str], Subject]] = []
    for library in libraries:
        folder, declared = folder_of(library), declarations(library)
        if changes := writer.pending_changes(folder / "generated", render.render(declared, folder)):
            raise UsageError(
                f'{changes[0].path} is {changes[0].state}: run `opweld gen "{folder}"` first'
            )
        api = _import_api(library)
        for op in declared.ops:
            spellings = {op.name, *op.aliases, *([op.gradient.op.name] if op.gradient else [])}
            found.append((spellings, Subject(op, getattr(api, op.name))))
    known = {name for spellings, _ in found for name in spellings}
    if unknown := [name for name in names if name not in known]:
        raise project.no_such_op(unknown[0], known)
    return [subject for spellings, subject in found if not names or spellings.intersection(names)]


def _import_api(library: Location) -> ModuleType:
    try:
        name = library.__name__ if isinstance(library, ModuleType) else import_folder(Path(library))
        return import_module(f"{name}.generated.api")
    except UsageError:
        raise
    except Exception as error:  # The package's own `__init__.py` may raise anything.
        raise UsageError(
            f"cannot import {folder_of(library)}: {type(error).__name__}: {error}"
        ) from error


def import_folder(folder: Path, name: str = "") -> str:
    """Import the outermost package around `folder` from there, whatever else is installed."""
    top = folder = folder.resolve()
    while top.parent != top and (top.parent / "__init__.py").is_file():
        top = top.parent
    name = name or (top.name if top.name.isidentifier() else usable_name(top.name))
    if module := sys.modules.get(name):
        if top not in [Path(folder).resolve() for folder in getattr(module, "__path__", ())]:
            raise UsageError(f"cannot import {top} as `{name}`: that name is taken by {module!r}")
    else:
        spec = ModuleSpec(name, None, is_package=True)
        if (top / "__init__.py").is_file():
            spec = importlib.util.spec_from_file_location(name, top / "__init__.py") or spec
        spec.submodule_search_locations = [str(top)]
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            if spec.loader:
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return ".".join([name, *folder.relative_to(top).parts])
