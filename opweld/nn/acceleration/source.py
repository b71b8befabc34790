"""From a function to the syntax tree of its source, and from a changed tree back to a function."""

from __future__ import annotations

import ast
import copy
import linecache
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple


class UnreadableError(Exception):
    """It is not known what a function does."""


class Source(NamedTuple):
    layers: tuple[FunctionType, ...]
    """The function's decorators, outermost first, and then the function that they wrap."""
    tree: ast.FunctionDef
    owner: str
    """The class that it was written in, on which the spelling of private names depends."""

    @property
    def function(self) -> FunctionType:
        return self.layers[-1]

    @property
    def parameters(self) -> list[str]:
        args = self.tree.args
        return [arg.arg for arg in (*args.posonlyargs, *args.args, *args.kwonlyargs)]

    def resolve(self, node: ast.expr) -> Any:
        """The object that a global name, or an attribute of one, stands for. Otherwise None."""
        if isinstance(node, ast.Attribute):
            parent = self.resolve(node.value)
            return None if parent is None else getattr(parent, node.attr, None)
        code = self.function.__code__
        own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        is_global = isinstance(node, ast.Name) and node.id not in own
        return self.function.__globals__.get(node.id) if is_global else None  # type: ignore[attr-defined]

    def rebuilt(self, tree: ast.FunctionDef, names: Mapping[str, Any]) -> FunctionType:
        """The function with this body, under copies of its decorators. It can read `names`."""
        function = self.layers[-1]
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells |= {name: CellType(value) for name, value in names.items()}
        # The function is nested, so that its free names stay free. Its line numbers are kept.
        outline = f"def _outer({', '.join(cells)}):\n class {self.owner or '_'}: pass"
        module: Any = ast.parse(outline)
        module.body[0].body[0].body = [definition := copy.copy(tree)]
        definition.decorator_list = []
        compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec")
        new = next(inner for inner in _codes(compiled) if inner.co_name == tree.name)
        result = _copied(function, new, tuple(cells[name] for name in new.co_freevars))
        for wrapper, wrapped in zip(self.layers[-2::-1], self.layers[::-1], strict=False):
            closure = tuple(
                CellType(result) if _holds(cell, wrapped) else cell
                for cell in wrapper.__closure__ or ()
            )
            inner, result = result, _copied(wrapper, wrapper.__code__, closure)
            vars(result)["__wrapped__"] = inner
        return result


@lru_cache(maxsize=1024)
def read(function: Any) -> Source:
    """The source counts only if it compiles to the very code that runs."""
    layers = [function]
    while isinstance(layers[-1], FunctionType) and (inner := vars(layers[-1]).get("__wrapped__")):
        if not any(_holds(cell, inner) for cell in layers[-1].__closure__ or ()):
            raise UnreadableError("a decorator hides the function that it wraps")
        layers.append(inner)
    if not isinstance(layers[-1], FunctionType):
        raise UnreadableError("it is not a Python function")
    code = layers[-1].__code__
    lines = linecache.getlines(code.co_filename, layers[-1].__globals__)
    definitions, codes = _parsed("".join(lines), code.co_filename)
    if code not in codes or (found := definitions.get(code.co_firstlineno)) is None:
        raise UnreadableError("its source is missing, or has changed since it was imported")
    return Source(tuple(layers), *found)


@lru_cache(maxsize=32)
def _parsed(
    text: str, filename: str
) -> tuple[dict[int, tuple[ast.FunctionDef, str]], set[CodeType]]:
    try:
        module = ast.parse(text, filename)
        compiled = compile(module, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, set()
    found = _definitions(module, "")
    first_lines = (
        ({*(d.lineno for d in pair[0].decorator_list), pair[0].lineno}, pair) for pair in found
    )
    return {min(lines): pair for lines, pair in first_lines}, set(_codes(compiled))


def _definitions(node: ast.AST, owner: str) -> Iterator[tuple[ast.FunctionDef, str]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child, owner
        if not isinstance(child, ast.expr):
            yield from _definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


def _copied(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    new = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(new, name, getattr(function, name))
    vars(new).update(vars(function))
    return new
