"""Find, without running it, where a composite's body takes an array as true or false."""

from __future__ import annotations

import ast
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..source.diagnostics import Report, Source, Span
from .library import Declared
from .sources import Function, NotFoundError, Sources


def check_truth_tests(entries: Iterable[Declared], folder: Path, report: Report) -> None:
    sources = Sources(folder)
    for _, op in entries:
        with suppress(NotFoundError):
            if op and op.composite and (function := sources.find(op.composite)):
                arrays = {tensor.name for tensor in op.inputs if not tensor.is_list}
                for name in _tested(function.node, arrays):
                    message = f"the body of `{op.name}` takes the array `{name.id}` as a condition"
                    hint = f"test for an absent one with `{name.id} is None`"
                    report.error(_span(function, name), "body-fails", message, hint)


def _tested(function: ast.FunctionDef | ast.Lambda, arrays: set[str]) -> Iterator[ast.Name]:
    """A name that is bound again may be anything by then, so it is left to `--run`."""
    body = function.body if isinstance(function.body, list) else [function.body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    rebound = {node.arg for node in nodes if isinstance(node, ast.arg)} | {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    for node in nodes:
        match node:
            case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.Assert(test):
                conditions = test.values if isinstance(test, ast.BoolOp) else [test]
            case ast.UnaryOp(ast.Not(), operand):
                conditions = [operand]
            case ast.BoolOp(_, values):
                conditions = values[:-1]
            case _:
                continue
        for condition in conditions:
            if isinstance(condition, ast.Name) and condition.id in arrays - rebound:
                yield condition


def _span(function: Function, name: ast.Name) -> Span:
    with tokenize.open(function.path) as file:
        lines = file.read().split("\n")
    column = len(lines[name.lineno - 1].encode()[: name.col_offset].decode())  # `ast` counts bytes.
    return Span(Source(str(function.path), tuple(lines)), name.lineno, column + 1, len(name.id))
