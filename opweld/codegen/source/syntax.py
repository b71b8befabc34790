"""Turn a scalar's text into a syntax tree. Nothing here or downstream evaluates it.

Dimensions, conditions and formulas all have Python's grammar, and all come through here.
"""

from __future__ import annotations

import ast
import re
import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NoReturn, TypeVar

from .diagnostics import FaultCode, Report, Span, brief
from .nodes import Scalar

MAX_EXPRESSION_LENGTH = 1000
MAX_EXPRESSION_DEPTH = 32
MAX_TERMS = 100
MAX_FORMULA_LENGTH = 10_000

_STRING_OR_EXTENSION = re.compile(r"""("[^"]*"|'[^']*')|~\*|\[ *\]""")
_Tree = TypeVar("_Tree", ast.expr, ast.Module)


class RejectedError(Exception):
    """It ends the reading of a tree, whose fault has been reported."""


@dataclass
class _MalformedError(Exception):
    code: FaultCode
    reason: str
    line: int = 1
    column: int = 0


@dataclass(frozen=True)
class Parsed(Generic[_Tree]):
    """A tree, and the means to find any part of it in the file."""

    scalar: Scalar
    tree: _Tree
    source: str
    report: Report

    def span(self, node: ast.expr | ast.stmt) -> Span:
        """Where the node is, or its first line if it has several."""
        lines = self.source.split("\n")
        line = lines[min(node.lineno, len(lines)) - 1].encode()  # `ast` counts bytes.
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        before, part = line[: node.col_offset], line[node.col_offset : end]
        column, length = len(before.decode(errors="replace")), len(part.decode(errors="replace"))
        if isinstance(self.tree, ast.Module):
            return _in_block(self.scalar, node.lineno, column, length)
        margin = len(self.scalar.text) - len(self.scalar.text.lstrip())
        return self.scalar.at(margin + column, length)

    def text(self, node: ast.expr) -> str:
        """The node as it was written, on one line, and cut to a length that suits a message."""
        return brief(" ".join((ast.get_source_segment(self.source, node) or "").split()))

    def reject(self, node: ast.expr, code: FaultCode, message: str, hint: str = "") -> NoReturn:
        self.report.error(self.span(node), code, message, hint)
        raise RejectedError


def parse(scalar: Scalar, expected: str, report: Report) -> Parsed[ast.expr] | None:
    """Parse an expression or a tensor type. `expected` describes it for an error."""
    try:
        return Parsed(scalar, *_expression(scalar.text), report)
    except _MalformedError as error:
        message = f"cannot read `{brief(scalar.text.strip())}`: {error.reason}; expected {expected}"
        report.error(scalar.at(error.column, 1), error.code, message)
        return None


def parse_formula(scalar: Scalar, report: Report) -> Parsed[ast.Module] | None:
    if len(scalar.text) > MAX_FORMULA_LENGTH:
        message = f"the formula is longer than the limit of {MAX_FORMULA_LENGTH} characters"
        report.error(scalar.span, "limit", message)
        return None
    try:
        return Parsed(scalar, _tree(scalar.text, "exec"), scalar.text, report)
    except _MalformedError as error:
        span = _in_block(scalar, error.line, error.column, 1)
        hint = "write `compute: |`, and one `name = value` to a line"
        report.error(span, error.code, f"cannot read the formula: {error.reason}", hint)
        return None


@lru_cache(maxsize=4096)
def _expression(text: str) -> tuple[ast.expr, str]:
    if len(text) > MAX_EXPRESSION_LENGTH:
        reason = f"it is over the limit of {MAX_EXPRESSION_LENGTH} characters"
        raise _MalformedError("limit", reason)
    source = _STRING_OR_EXTENSION.sub(_as_python, re.sub(r"\s", " ", text).strip())
    pending = [(tree := _tree(source, "eval").body, 1, 0)]
    while pending:
        node, depth, links = pending.pop()
        if depth > MAX_EXPRESSION_DEPTH:
            raise _too_deep()
        if links >= MAX_TERMS:
            raise _MalformedError(
                "limit", f"it has more than the limit of {MAX_TERMS} terms in a row"
            )
        for child in ast.iter_child_nodes(node):
            # Python reads `a + b + c` as `(a + b) + c`, which is no nesting to its author.
            is_link = isinstance(child, ast.BinOp) and child is getattr(node, "left", None)
            pending.append((child, depth, links + 1) if is_link else (child, depth + 1, links))
    return tree, source


def _tree(source: str, mode: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, mode=mode)
    except SyntaxError as error:
        reason = error.msg.split(" (")[0].split(". ")[0]
        column = max(0, (error.offset or len(source)) - 1)
        raise _MalformedError("syntax", reason, error.lineno or 1, column) from None
    except ValueError as error:
        raise _MalformedError("syntax", str(error)) from None
    except (MemoryError, RecursionError):
        raise _too_deep() from None


def _as_python(match: re.Match[str]) -> str:
    """Rewrite the two forms that Python's grammar lacks: `~*B`, and the empty shape `T[]`."""
    if match[1]:
        return match[1]
    if match[0] == "~*":
        return "*~"
    subscripts = re.search(r"(?<!\bin)(?<!\belse)(?<=[\w)]) *\Z", match.string[: match.start()])
    return "[()]" if subscripts else match[0]


def _too_deep() -> _MalformedError:
    return _MalformedError("limit", f"it nests past the limit of {MAX_EXPRESSION_DEPTH} levels")


def _in_block(scalar: Scalar, line: int, column: int, length: int) -> Span:
    """From a place in a scalar of several lines to one in the file."""
    (source, first, start, _), lines = scalar.span, scalar.text.split("\n")
    line = min(line, len(lines))
    if source.lines[first - 1][start - 1 : start] != "|":
        return scalar.at(column, length) if line == 1 else scalar.span
    if first + line > len(source.lines):
        return scalar.span
    indent = max(0, source.lines[first + line - 1].find(lines[line - 1]))
    return Span(source, first + line, indent + column + 1, length)
