"""Add an entry to a YAML file's `ops` by inserting text, so that the rest keeps its every byte."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from ...codegen.source.project import UsageError

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LINE = re.compile("[^\n\r\x85\u2028\u2029]*(?:\r\n|[\n\r\x85\u2028\u2029]|\\Z)")
_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def with_entry(data: bytes, entry: str, path: Path) -> bytes:
    """`data` is a file that `opweld check` accepts, and `entry` a list of items at no indent."""
    encoding = _encoding(data)
    whole = data.decode(encoding)
    text = whole.lstrip("\ufeff").rstrip("\x00\x1a")
    start = len(whole) - len(whole.lstrip("\ufeff"))
    head, tail = whole[:start], whole[start + len(text) :]
    return (head + _insert(text, entry, path) + tail).encode(encoding)


def _encoding(data: bytes) -> str:
    for name in _ENCODINGS:
        if data.startswith(codecs.encode("\ufeff", name)):
            return name
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def _insert(text: str, entry: str, path: Path) -> str:
    lines = [line for line in _LINE.findall(text) if line]
    newline = found[0] if (found := re.search("\r\n|[\n\r]", text)) else "\n"

    def offset(mark: Any) -> int:
        return min(len(text), sum(map(len, lines[: mark.line])) + mark.column)

    root = next(e for e in yaml.compose_all(text, _LOADER) if isinstance(e, yaml.MappingNode))
    key, ops = next(((k, v) for k, v in root.value if k.value == "ops"), (None, None))
    if key is None or ops is None or offset(ops.start_mark) < offset(key.end_mark):
        raise UsageError(f"{path} takes its `ops` from an anchor: write the list under `ops:`")
    start, end = offset(ops.start_mark), offset(ops.end_mark)
    is_list = isinstance(ops, yaml.SequenceNode)

    if root.flow_style or (is_list and ops.flow_style and ops.value):
        item = ", ".join(map(json.dumps, yaml.load(entry, yaml.BaseLoader)))
        if not is_list:
            return f"{text[:start]} [{item}]{text[end:]}"
        if not ops.value:
            return text[: end - 1] + item + text[end - 1 :]
        last = max(offset(ops.value[-1].end_mark), start)
        return f"{text[:last]}, {item}{text[last:]}"

    if is_list and ops.value:
        dashes = (re.match(" *(?=-)", line) for line in lines[ops.start_mark.line :])
        indent = next(dash for dash in dashes if dash)[0]
        # Comments at the list's own depth or less introduce whatever comes next.
        at = len(lines) if end == len(text) else ops.end_mark.line
        while re.fullmatch(rf"\s*|{indent and f' {{0,{len(indent)}}}'}#.*\s*", lines[at - 1]):
            at -= 1
        entry = f"\n{entry}"
    else:  # `ops: []` or `ops:`. The brackets go, and any comment stays.
        indent = " " * (key.start_mark.column + 2)
        comments = "".join(f" {found}" for found in re.findall("#[^\r\n]*", text[start:end]))
        before = text[:start].rstrip(" ") + comments
        lines = [line for line in _LINE.findall(before + text[end:]) if line]
        at = min(ops.start_mark.line + 1, len(lines))
    added = "".join((line and indent + line) + newline for line in entry.splitlines())
    before = "".join(lines[:at])
    return before + newline * (before[-1] not in "\r\n") + added + "".join(lines[at:])
