"""Turn a scalar's text into a syntax tree. Nothing here or downstream evaluates it."""

from __future__ import annotations

import ast
import re
import warnings
from functools import lru_cache

from .diagnostics import Report, Span, brief
from .nodes import Scalar

MAX_EXPRESSION_LENGTH = 1000
MAX_EXPRESSION_DEPTH = 32

_STRING_OR_SPELLING = re.compile(r"""("[^"]*"|'[^']*')|~\*|\[ *\]""")


class _MalformedError(Exception):
    """Arguments: the diagnostic's code, its reason, and the offset of the fault."""


class Parsed:
    """A tree, and the means to find any part of it in the file."""

    def __init__(self, scalar: Scalar, tree: ast.expr, text: str) -> None:
        self.scalar = scalar
        self.tree = tree
        self._text = text

    def span(self, node: ast.expr) -> Span:
        start, end = self._range(node)
        margin = len(self.scalar.text) - len(self.scalar.text.lstrip())
        return self.scalar.at(margin + start, end - start)

    def text(self, node: ast.expr) -> str:
        start, end = self._range(node)
        return self._text[start:end]

    def _range(self, node: ast.expr) -> tuple[int, int]:
        start, end = node.col_offset, node.end_col_offset or node.col_offset
        if self._text.isascii():
            return start, end
        data = self._text.encode()  # `ast` counts bytes.
        return len(data[:start].decode()), len(data[:end].decode())


def parse(scalar: Scalar, expected: str, report: Report) -> Parsed | None:
    """Parse an expression or a tensor type. `expected` describes it for an error."""
    try:
        return Parsed(scalar, *_parse(scalar.text))
    except _MalformedError as error:
        code, reason, offset = error.args
        message = f"cannot read `{brief(scalar.text.strip())}`: {reason}; expected {expected}"
        report.error(scalar.at(offset, 1), code, message)
        return None


@lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[ast.expr, str]:
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise _MalformedError(
            "limit", f"it is over the limit of {MAX_EXPRESSION_LENGTH} characters", 0
        )
    text = re.sub(r"\s", " ", text).strip()
    source = _STRING_OR_SPELLING.sub(_as_python, text)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval").body
    except SyntaxError as error:
        reason = error.msg.split(" (")[0].split(". ")[0]
        raise _MalformedError("syntax", reason, max(0, (error.offset or len(text)) - 1)) from None
    except ValueError as error:
        raise _MalformedError("syntax", str(error), 0) from None
    except (MemoryError, RecursionError):
        raise _too_deep() from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_EXPRESSION_DEPTH):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree, source
    raise _too_deep()


def _as_python(match: re.Match[str]) -> str:
    """Respell the two forms that Python's grammar lacks: `~*B`, and the empty shape `T[]`."""
    if match[1]:
        return match[1]
    if match[0] == "~*":
        return "*~"
    subscripts = re.search(r"(?<!\bin)(?<!\belse)(?<=[\w)]) *\Z", match.string[: match.start()])
    return "[()]" if subscripts else match[0]


def _too_deep() -> _MalformedError:
    return _MalformedError("limit", f"it nests past the limit of {MAX_EXPRESSION_DEPTH} levels", 0)
