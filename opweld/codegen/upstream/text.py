"""Cut a signature into located pieces."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NoReturn

from ..source.diagnostics import FaultCode, Report, Span, brief
from ..source.names import usable_name
from ..source.nodes import Scalar
from .model import Output, Parameter

MAX_SIGNATURE_LENGTH = 10_000

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][(){},]', re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class MalformedError(Exception):
    """The text cannot be read further. Its arguments are those of `Report.error`."""


@dataclass(frozen=True)
class Piece:
    """Part of a scalar, without the white space round it."""

    whole: Scalar
    start: int
    text: str

    @classmethod
    def of(cls, scalar: Scalar) -> Piece:
        if len(scalar.text) > MAX_SIGNATURE_LENGTH:
            message = f"the text is longer than the limit of {MAX_SIGNATURE_LENGTH} characters"
            raise MalformedError(scalar.span, "limit", message)
        return cls(scalar, 0, scalar.text).cut(0)

    @property
    def span(self) -> Span:
        return self.whole.at(self.start, len(self.text))

    @property
    def scalar(self) -> Scalar:
        return Scalar(self.span, self.text)

    def cut(self, start: int, end: int | None = None) -> Piece:
        text = self.text[start:end]
        margin = len(text) - len(text.lstrip())
        return Piece(self.whole, self.start + start + margin, text.strip())

    def group(self, match: re.Match[str], name: str) -> Piece:
        return self.cut(*match.span(name)) if match[name] is not None else self.cut(0, 0)

    def partition(self, separator: str) -> tuple[Piece, Piece | None]:
        if (at := self.text.find(separator)) < 0:
            return self, None
        return self.cut(0, at), self.cut(at + len(separator))

    def split(self) -> list[Piece]:
        """The items between the commas that no bracket or quote holds. Empty text has none."""
        commas = [at for at, token, depth in self._tokens() if token == "," and not depth]
        ends = zip([-1, *commas], [*commas, len(self.text)], strict=True)
        return [self.cut(start + 1, end) for start, end in ends] if self.text else []

    def parenthesised(self, expected: str) -> tuple[Piece, Piece, Piece]:
        """What comes before the first parentheses, what they hold, and what follows."""
        outer = [(at, token) for at, token, depth in self._tokens() if not depth and token in "()"]
        if not outer:
            self.reject(expected)
        (opening, _), (closing, _) = outer[:2]
        return self.cut(0, opening), self.cut(opening + 1, closing), self.cut(closing + 1)

    def reject(self, expected: str) -> NoReturn:
        found = f"`{brief(self.text)}`" if self.text else "nothing"
        self.fail("syntax", f"expected {expected}, found {found}")

    def fail(self, code: FaultCode, message: str, hint: str = "") -> NoReturn:
        raise MalformedError(self.span, code, message, hint)

    def known_type(self, types: Collection[str], report: Report) -> str:
        if self.text not in types:
            hint = report.suggest(self.text, types)
            self.fail("unknown-type", f"`{brief(self.text)}` is not a type of this dialect", hint)
        return self.text

    def _tokens(self) -> list[tuple[int, str, int]]:
        """Each bracket and comma: where it is, and how many brackets are open round it."""
        tokens = []
        opened: list[int] = []
        for match in _TOKEN.finditer(self.text):
            at, token = match.start(), match[0]
            if token[0] == '"':
                if not _STRING.fullmatch(token):
                    self.cut(at, at + 1).fail("syntax", 'this `"` is never closed')
                continue
            if token in _CLOSERS.values():
                if not opened:
                    self.cut(at, at + 1).fail("syntax", f"this `{token}` closes nothing")
                if _CLOSERS[self.text[opened[-1]]] != token:
                    break
                opened.pop()
            tokens.append((at, token, len(opened)))
            if token in _CLOSERS:
                opened.append(at)
        if opened:
            bracket = self.cut(opened[-1], opened[-1] + 1)
            message = f"this `{bracket.text}` is never closed; expected `{_CLOSERS[bracket.text]}`"
            bracket.fail("syntax", message)
        return tokens


def is_identifier(text: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(text))


def check_identifier(name: Scalar, what: str, report: Report) -> None:
    if not is_identifier(name.text):
        message = f"`{brief(name.text)}` cannot name {what}: expected letters, digits and `_`"
        report.error(name.span, "invalid-name", message, f"use `{usable_name(name.text)}`")


def check_distinct(items: Iterable[Parameter | Output], what: str, report: Report) -> None:
    first: dict[str, Span] = {}
    for item in items:
        if item.name in first:
            message = (
                f"two {what} are named `{brief(item.name)}`; the first is at {first[item.name]}"
            )
            report.error(item.span, "duplicate-name", message, "rename one of them")
        first.setdefault(item.name, item.span)
