"""Write plain data as YAML that a person would have typed."""

from __future__ import annotations

from typing import Any

import yaml


class Inline(list[Any]):
    """A list that prints on one line."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    # Only double quotes keep a carriage return or a Unicode line separator as it is.
    style = '"' if not text.replace("\n", "").isprintable() else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(
    Inline, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def dump_entries(entries: list[dict[str, Any]]) -> str:
    """A list of entries. Keys whose value is empty are left out."""
    stated = [
        {key: value for key, value in entry.items() if value or value is False} for entry in entries
    ]
    return yaml.dump(stated, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)
