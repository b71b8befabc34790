"""Read Paddle's and OneFlow's own op files as they are. Nothing here knows the native language."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ..source.diagnostics import Report
from ..source.nodes import Document, Mapping, Sequence
from . import oneflow, paddle, paddle_compat, paddle_links
from .model import Catalog, Dialect


def dialect_of(document: Document) -> Dialect | None:
    """The dialect that most of a document's entries look like, or None if neither."""
    if paddle_compat.is_table(document):
        return "Paddle"
    votes: Counter[Dialect | None] = Counter()
    for keys in _entries(document):
        if "op" in keys or "backward_op" in keys:
            # Native entries that have lost their header are not Paddle's.
            native = "grads" in keys or ("args" in keys and isinstance(keys["args"], Mapping))
            votes[None if native else "Paddle"] += 1
        elif "signature" in keys or "name" in keys:
            votes["OneFlow"] += 1
    return votes.most_common(1)[0][0] if votes else None


def is_readable(document: Document) -> bool:
    """Whether it holds signatures or legacy names, unlike the other files in Paddle's folder."""
    signatures = any("args" in keys or "signature" in keys for keys in _entries(document))
    return paddle_compat.is_table(document) or (signatures and dialect_of(document) is not None)


def read_catalog(dialect: Dialect, documents: Iterable[Document], report: Report) -> Catalog:
    """Read files of one dialect, and check them against each other."""
    reader = paddle if dialect == "Paddle" else oneflow
    catalog = Catalog(dialect)
    tables = []
    for document in documents:
        document.report_repeats(report, "warning")
        if paddle_compat.is_table(document):
            tables.append(document)
            continue
        assert isinstance(document.root, Sequence)
        for node in document.root.items:
            catalog.add(reader.read_entry(node, report), report)
    if dialect == "Paddle":
        paddle_links.check_links(catalog, report)
    for table in tables:
        paddle_compat.read_table(table, catalog, report)
    return catalog


def _entries(document: Document) -> Iterable[dict[str, object]]:
    for item in document.root.items if isinstance(document.root, Sequence) else ():
        if isinstance(item, Mapping):
            yield {key: value for key, (_, value) in item.pairs.items()}
