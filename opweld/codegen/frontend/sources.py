"""Find a function in a library's Python source. The source is parsed, and never run."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from ..source.nodes import MAX_FILE_BYTES

_MAX_HOPS = 16
_ALL = "*"


@dataclass(frozen=True)
class Function:
    """A function whose parameters can be read."""

    path: Path
    node: ast.FunctionDef | ast.Lambda


class NotFoundError(Exception):
    def __init__(self, reason: str, name: str = "", others: tuple[str, ...] = ()) -> None:
        super().__init__(reason)
        self.name = name
        self.others = others
        """The names that are there in place of `name`."""


@dataclass(frozen=True)
class _Module:
    path: Path
    package: tuple[str, ...]
    bindings: dict[str, list[ast.stmt]]
    """Each top-level name, to the statements that may be the last to bind it."""


class Sources:
    """The modules under one library's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._package = folder.resolve().name
        self._modules: dict[tuple[str, ...], _Module | NotFoundError | None] = {}

    def find(self, path: str) -> Function | None:
        """The function at `module.function`, or None if only running the code would show it."""
        *module, name = path.split(".")
        return self._find(tuple(module), name, frozenset())

    def _find(
        self, parts: tuple[str, ...], name: str, trail: frozenset[tuple[tuple[str, ...], str]]
    ) -> Function | None:
        if (parts, name) in trail:
            raise NotFoundError(f"`{name}` is imported in a circle and never defined")
        if len(trail) > _MAX_HOPS or (module := self._module(parts)) is None:
            return None
        trail |= {(parts, name)}
        match module.bindings.get(name):
            case None:
                return self._find_elsewhere(module, name, trail)
            case [ast.FunctionDef(decorator_list=[]) as definition]:
                return Function(module.path, definition)
            case [ast.Assign([ast.Name()], ast.Lambda() as value)]:
                return Function(module.path, value)
            case [ast.Assign([ast.Name()], ast.Name(other))] if (
                other != name and other in module.bindings
            ):
                return self._find(parts, other, trail)
            case [ast.Assign([ast.Name()], ast.Constant() | ast.List() | ast.Tuple() | ast.Dict())]:
                raise NotFoundError(f"`{name}` in {module.path} is not a function")
            case [ast.ImportFrom() as statement] if origin := self._origin(module, statement):
                original = next(a.name for a in statement.names if (a.asname or a.name) == name)
                return self._find(origin, original, trail)
        return None

    def _find_elsewhere(
        self, module: _Module, name: str, trail: frozenset[tuple[tuple[str, ...], str]]
    ) -> Function | None:
        if "__getattr__" in module.bindings:
            return None
        for statement in reversed(module.bindings.get(_ALL, [])):
            assert isinstance(statement, ast.ImportFrom)
            if not (origin := self._origin(module, statement)):
                return None
            try:
                return self._find(origin, name, trail)
            except NotFoundError:
                continue
        functions = tuple(
            binding
            for binding, found in module.bindings.items()
            if isinstance(found[0], ast.FunctionDef)
        )
        raise NotFoundError(f"{module.path} has no `{name}`", name, functions)

    def _origin(self, module: _Module, statement: ast.ImportFrom) -> tuple[str, ...] | None:
        """The module that an import reads, if it is one of this library's."""
        parts = tuple(statement.module.split(".")) if statement.module else ()
        if not statement.level:
            return parts[1:] if parts[0] == self._package else None
        kept = len(module.package) - (statement.level - 1)
        return module.package[:kept] + parts if kept >= 0 else None

    def _module(self, parts: tuple[str, ...]) -> _Module | None:
        if parts not in self._modules:
            try:
                self._modules[parts] = self._read(parts)
            except NotFoundError as error:
                self._modules[parts] = error
            except OSError as error:
                reason = f"cannot read the module `{'.'.join(parts)}`: {error.strerror}"
                self._modules[parts] = NotFoundError(reason)
        if isinstance(module := self._modules[parts], NotFoundError):
            raise module.with_traceback(None)
        return module

    def _read(self, parts: tuple[str, ...]) -> _Module | None:
        stem = self._folder.joinpath(*parts)
        if (stem / "__init__.py").is_file():
            path, package = stem / "__init__.py", parts
        elif any(stem.with_name(stem.name + suffix).is_file() for suffix in EXTENSION_SUFFIXES):
            return None
        elif (path := stem.with_name(f"{stem.name}.py")).is_file():
            package = parts[:-1]
        else:
            beside = tuple(path.stem for path in stem.parent.glob("*.py"))
            raise NotFoundError(f"there is no {path}", stem.name, beside)
        if path.stat().st_size > MAX_FILE_BYTES:
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
        except SyntaxError as error:
            raise NotFoundError(f"{path}:{error.lineno} does not parse: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise NotFoundError(f"{path} does not parse: {error}") from None
        return _Module(path, package, _bindings(tree))


def _bindings(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    bindings: dict[str, list[ast.stmt]] = {}
    for top in tree.body:
        for statement in _statements(top):
            for name in _bound_by(statement):
                if statement is top and name != _ALL:
                    bindings.pop(name, None)
                bindings.setdefault(name, []).append(statement)
    return bindings


def _statements(top: ast.stmt) -> Iterator[ast.stmt]:
    """A statement, and those in its branches, but not those of a function or a class."""
    pending: list[ast.AST] = [top]
    while pending:
        if isinstance(node := pending.pop(), ast.stmt):
            yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            pending += ast.iter_child_nodes(node)


def _bound_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.Import(names) | ast.ImportFrom(_, names):
            return [name.asname or name.name.partition(".")[0] for name in names]
        case ast.Assign(targets):
            nodes = (node for target in targets for node in ast.walk(target))
            return [n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
        case ast.AnnAssign(ast.Name(name), _, value) if value:
            return [name]
    return []
