"""Print upstream entries for `opweld list` and `opweld show`."""

from __future__ import annotations

from typing import Any

from ..source.diagnostics import printable
from ..source.nodes import Mapping, Node, Sequence
from ..source.printing import Inline, dump_entries
from .model import Catalog, Entry


def listing(catalog: Catalog) -> str:
    """One line for each entry, with its first signature."""
    entries = catalog.entries
    width = max(map(len, entries), default=0)
    lines = []
    for name, entry in entries.items():
        more = f"  (and {len(entry.signatures) - 1} more)" if len(entry.signatures) > 1 else ""
        lines.append(printable(f"{name:{width}}  {entry.signatures[0]}{more}"))
    return "\n".join(lines)


def declaration(entry: Entry, catalog: Catalog) -> str:
    """The entry in its own dialect, and its gradient's if that was given."""
    gradient = catalog.entries.get(entry.backward.text) if entry.backward else None
    return dump_entries([plain_data(part.node) for part in (entry, gradient) if part])


def plain_data(node: Node) -> Any:
    if isinstance(node, Mapping):
        return {key: plain_data(value) for key, (_, value) in node.pairs.items()}
    if isinstance(node, Sequence):
        items = [plain_data(item) for item in node.items]
        return items if any(" " in str(item) for item in items) else Inline(items)
    if node.plain and node.text.lower() in ("true", "false"):
        return node.text.lower() == "true"
    return None if node.is_null else node.text
