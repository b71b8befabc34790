"""YAML as located nodes, read within fixed limits.

Scalars stay text, to be read later by their declared type: PyYAML's own loader makes `1e-5` a
string and `on` a boolean, drops repeated keys, and expands aliases without bound.
"""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from .diagnostics import Report, Severity, Source, Span, brief

MAX_FILE_BYTES = 10_000_000
MAX_NESTING = 32
MAX_ALIAS_EXPANSION = 32_000_000
"""What a file's aliases may stand for in all: their text, plus `_NODE_WEIGHT` for each node."""
_NODE_WEIGHT = 16
_TOO_DEEP = f"nesting is deeper than the limit of {MAX_NESTING} levels"
_KEY_UNDER_TEXT = (
    "this line continues the text above it: align it with its fellow keys, give that text a key, "
    "or quote it all"
)
_MAX_FOLDED_LINES = 100

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(slots=True)
class Scalar:
    span: Span
    text: str
    plain: bool = True

    @property
    def is_null(self) -> bool:
        return self.plain and self.text in ("", "~", "null", "Null", "NULL")

    def at(self, offset: int, length: int) -> Span:
        """Where part of the text is. Text with escapes can only be located as a whole."""
        source, line, column, _ = self.span
        if line <= len(source.lines) and self.text:
            start = source.lines[line - 1].find(self.text, column - 1)
            if start >= 0:
                return Span(source, line, start + offset + 1, length)
        return (self.plain and self._in_folded_text(offset, length)) or self.span

    def _in_folded_text(self, offset: int, length: int) -> Span | None:
        source, first, column, _ = self.span
        position = 0
        for line in range(first, min(first + _MAX_FOLDED_LINES, len(source.lines) + 1)):
            text = source.lines[line - 1]
            start = column - 1 if line == first else len(text) - len(text.lstrip())
            piece = text[start:].rstrip()
            if offset <= position + len(piece):
                same = piece.startswith(self.text[position : position + len(piece)])
                return Span(source, line, start + offset - position + 1, length) if same else None
            position += len(piece) + 1
        return None


@dataclass(slots=True)
class Sequence:
    span: Span
    items: list[Node] = field(default_factory=list)


@dataclass(slots=True)
class Mapping:
    span: Span
    pairs: dict[str, tuple[Scalar, Node]] = field(default_factory=dict)
    """Each key's text, to the key and its value. Merge keys are already applied."""


Node = Scalar | Sequence | Mapping


def items_of(node: Node | None) -> list[Node]:
    """A list's items. Any other node is a list of one."""
    return node.items if isinstance(node, Sequence) else [node] if node else []


@dataclass(slots=True)
class Document:
    """A file's root, and its repeated keys as (first, again), which each dialect judges itself."""

    root: Node
    repeats: list[tuple[Scalar, Scalar]]

    def report_repeats(self, report: Report, severity: Severity = "error") -> None:
        for first, again in self.repeats:
            message = f"`{brief(again.text)}` is given twice; the first is at {first.span}"
            report.add(
                severity, again.span, "duplicate-key", message, "remove or rename one of them"
            )


class _UnreadableError(Exception):
    """The rest of the file cannot be read. Its arguments are those of `Report.error`."""


def read_file(path: Path, report: Report, name: str = "") -> Document | None:
    """Parse a file, or report why not. Diagnostics show `name`, or else the path."""
    name = name or str(path)
    start = Span(Source(name))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        report.error(start, "unreadable-file", f"cannot read the file: {error.strerror}")
        return None
    return read_bytes(data, name, report)


def read_bytes(data: bytes, name: str, report: Report) -> Document | None:
    """Parse a file's content, or report why not. `name` is shown in diagnostics."""
    try:
        if len(data) > MAX_FILE_BYTES:
            message = f"the file is larger than the limit of {MAX_FILE_BYTES // 10**6} MB"
            raise _UnreadableError(Span(Source(name)), "limit", message)
        lines = _LINE_BREAK.split(_decode(data, name))
        return _parse(Source(name, tuple(lines)))
    except _UnreadableError as error:
        report.error(*error.args)
        return None


def _decode(data: bytes, name: str) -> str:
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        # A DOS end-of-file mark or NUL padding at the end is not content.
        return data.decode(encoding).lstrip("\ufeff").rstrip("\x00\x1a")
    except UnicodeDecodeError as error:
        before = _LINE_BREAK.split(data[: error.start].decode(encoding, "replace"))
        source = Source(name, tuple(_LINE_BREAK.split(data.decode(encoding, "replace"))))
        raise _UnreadableError(
            Span(source, len(before), len(before[-1]) + 1),
            "encoding",
            f"byte 0x{data[error.start]:02x} is not valid {encoding.upper()}",
            "save the file as UTF-8",
        ) from None


def _parse(source: Source) -> Document:
    text = "\n".join(source.lines)
    if control := _CONTROL.search(text):
        before = text[: control.start()]
        span = Span(source, before.count("\n") + 1, len(before) - before.rfind("\n"))
        message = f"the control character U+{ord(control[0]):04X} is not allowed in YAML"
        raise _UnreadableError(span, "yaml-syntax", message)
    try:
        return _Composer(source, text).document()
    except yaml.MarkedYAMLError as error:
        raise _UnreadableError(*_explain(error, source)) from None


def _explain(error: yaml.MarkedYAMLError, source: Source) -> tuple[Span, str, str, str]:
    mark, opened = error.problem_mark, error.context_mark
    span = Span(source, mark.line + 1, mark.column + 1) if mark else Span(source)
    line = source.lines[span.line - 1] if span.line <= len(source.lines) else ""
    indent = line[: len(line) - len(line.lstrip())]
    if "\t" in indent:
        span = span._replace(column=indent.index("\t") + 1)
        return span, "yaml-syntax", "a tab is used for indentation", "YAML indents with spaces"
    if "\xa0" in indent:
        return span, "yaml-syntax", "a no-break space is used for indentation", "use plain spaces"
    first = max(1, span.line - 1)  # The parser may stumble only on the next line.
    for number, text in enumerate(source.lines[first - 1 : span.line], first):
        if (column := text.find(":\xa0")) >= 0:
            span = Span(source, number, column + 2)
            return span, "yaml-syntax", "a no-break space follows the `:`", "use a plain space"
    if line.startswith("```"):
        return span, "yaml-syntax", "a Markdown fence is not YAML", "remove the ``` lines"
    if "nesting depth" in str(error.problem):  # The scanner's own limit, met as it looks ahead.
        return span, "limit", _TOO_DEEP, ""
    context = error.context or ""
    if opened and ("flow" in context or "quoted" in context):
        message = f"{error.problem} at line {span.line}, {context} that starts here"
        return Span(source, opened.line + 1, opened.column + 1), "yaml-syntax", message, ""
    hint = ""
    if "mapping values" in str(error.problem):
        follows_text = line[: span.column - 1].strip().isidentifier()
        hint = _KEY_UNDER_TEXT if follows_text else "quote text that holds `: `"
    elif (character := line[span.column - 1 : span.column]) in ("`", "@", "%"):
        hint = f"quote text that starts with the character {character}"
    return span, "yaml-syntax", f"{error.problem} {context}".strip(), hint


class _Composer:
    """Builds nodes from parser events, counting depth and alias expansion as it goes."""

    def __init__(self, source: Source, text: str) -> None:
        self._source = source
        self._next: Any = _LOADER(text).get_event
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # node, weight, height
        self._repeats: list[tuple[Scalar, Scalar]] = []
        self._weight = 0
        self._aliased = 0
        self._deepest = 0

    def document(self) -> Document:
        roots = []
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                root = self._node(event, 0)
                if not (isinstance(root, Scalar) and root.is_null):
                    roots.append(root)
        if not roots:
            hint = "expected `format: 1`, `library: <name>` and a list under `ops:`"
            raise _UnreadableError(Span(self._source), "empty-file", "the file is empty", hint)
        if len(roots) > 1:
            message = "a second YAML document starts here; expected one"
            raise _UnreadableError(roots[1].span, "yaml-syntax", message)
        return Document(roots[0], self._repeats)

    def _node(self, event: Any, depth: int) -> Node:
        start, end = event.start_mark, event.end_mark
        length = end.column - start.column if end.line == start.line else 1
        span = Span(self._source, start.line + 1, start.column + 1, length)
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event.anchor, span, depth)
        weight_before, deepest_before = self._weight, self._deepest
        self._weight += _NODE_WEIGHT
        self._deepest = depth
        node: Node
        if kind is yaml.ScalarEvent:
            self._weight += len(event.value)
            node = Scalar(span, event.value, not event.style)
        elif depth >= MAX_NESTING:
            raise _UnreadableError(span, "limit", _TOO_DEEP)
        elif kind is yaml.SequenceStartEvent:
            node = Sequence(span)
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                node.items.append(self._node(item, depth + 1))
        else:
            node = self._mapping(span, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = node, self._weight - weight_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _alias(self, anchor: str, span: Span, depth: int) -> Node:
        if anchor not in self._anchors:
            message = f"the alias `*{brief(anchor)}` has no complete anchor before it"
            hint = "inside { } or [ ], quote a type such as 'T[*B, H]'"
            raise _UnreadableError(span, "yaml-syntax", message, hint)
        node, weight, height = self._anchors[anchor]
        self._weight += weight
        self._aliased += weight
        self._deepest = max(self._deepest, depth + height)
        if self._aliased > MAX_ALIAS_EXPANSION:
            message = f"aliases expand past the limit of {MAX_ALIAS_EXPANSION // 10**6} MB"
            raise _UnreadableError(span, "limit", message)
        if self._deepest > MAX_NESTING:
            raise _UnreadableError(span, "limit", _TOO_DEEP)
        return node

    def _mapping(self, span: Span, depth: int) -> Mapping:
        pairs: dict[str, tuple[Scalar, Node]] = {}
        own: dict[str, Scalar] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._node(event, depth)
            value = self._node(self._next(), depth)
            if not isinstance(key, Scalar):
                raise _UnreadableError(key.span, "yaml-syntax", "expected a name as the key")
            if key.text == "<<" and key.plain:
                for base in items_of(value):
                    if not isinstance(base, Mapping):
                        raise _UnreadableError(base.span, "yaml-syntax", "`<<` expected a mapping")
                    for name, pair in base.pairs.items():
                        pairs.setdefault(name, pair)
                continue
            if key.text in own:
                self._repeats.append((own[key.text], key))
            own.setdefault(key.text, key)
            pairs[key.text] = key, value
        return Mapping(span, pairs)
