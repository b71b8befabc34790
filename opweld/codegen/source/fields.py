"""Typed access to a YAML mapping's keys, reporting whatever has the wrong form."""

from __future__ import annotations

from collections.abc import Collection

from .diagnostics import Report, Severity, brief
from .nodes import Mapping, Node, Scalar, Sequence, items_of

MAX_ITEMS = 256
"""In one list or mapping of an entry."""


def within_limits(entry: Mapping, report: Report) -> bool:
    """Whether an entry is small enough to check. Its rules are compared in pairs."""
    errors = report.errors
    for name, (key, node) in entry.pairs.items():
        items = (
            ()
            if isinstance(node, Scalar)
            else node.pairs
            if isinstance(node, Mapping)
            else node.items
        )
        if len(items) > MAX_ITEMS:
            message = f"`{brief(name)}` has more than the limit of {MAX_ITEMS} items"
            report.error(key.span, "limit", message)
    return report.errors == errors


class Fields:
    """The keys of one mapping. A key that is missing, null or malformed reads as empty."""

    def __init__(
        self,
        node: Mapping,
        owner: str,
        allowed: Collection[str],
        report: Report,
        unknown: Severity = "error",
    ) -> None:
        self.node = node
        self.owner = owner
        self.report = report
        for name, (key, _) in node.pairs.items():
            # `x-` keys are the user's own: a place for anchors.
            if name not in allowed and not name.startswith("x-"):
                message = f"`{brief(name)}` is not a key of {owner}"
                report.add(unknown, key.span, "unknown-key", message, report.suggest(name, allowed))

    def get(self, key: str) -> Node | None:
        node = self.node.pairs[key][1] if key in self.node.pairs else None
        return None if isinstance(node, Scalar) and node.is_null else node

    def require(self, *keys: str) -> None:
        for key in keys:
            if self.get(key) is None:
                first = next(iter(self.node.pairs.values()), (self.node,))[0]
                self.report.error(first.span, "missing-key", f"{self.owner} needs `{key}`")

    def scalar(self, key: str) -> Scalar | None:
        node = self.get(key)
        return None if node is None else self.as_scalar(node, key)

    def text(self, key: str) -> str:
        scalar = self.scalar(key)
        return scalar.text.strip() if scalar else ""

    def scalars(self, key: str) -> list[Scalar]:
        """A list of scalars. One scalar alone is a list of one."""
        return self.as_scalars(self.get(key), key)

    def mapping(self, key: str) -> list[tuple[Scalar, Node]]:
        node = self.get(key)
        if isinstance(node, Mapping):
            return list(node.pairs.values())
        if node is not None:
            self.wrong_form(node, key, "a mapping, one `name: value` to a line")
        return []

    def scalar_mapping(self, key: str) -> list[tuple[Scalar, Scalar]]:
        pairs = ((name, self.as_scalar(node, name.text)) for name, node in self.mapping(key))
        return [(name, value) for name, value in pairs if value]

    def as_scalar(self, node: Node, key: str) -> Scalar | None:
        if isinstance(node, Scalar):
            return node
        self.wrong_form(node, key, "one value")
        return None

    def as_scalars(self, node: Node | None, key: str) -> list[Scalar]:
        if isinstance(node, Mapping):
            self.wrong_form(node, key, "a list")
            return []
        return [scalar for item in items_of(node) if (scalar := self.as_scalar(item, key))]

    def names(self, key: str, known: Collection[str], what: str) -> dict[str, Scalar]:
        """A list of distinct names, each of which must be in `known`."""
        found: dict[str, Scalar] = {}
        for item in self.scalars(key):
            if item.text in found:
                message = (
                    f"`{key}` names `{item.text}` twice; the first is at {found[item.text].span}"
                )
                self.report.error(item.span, "duplicate-name", message)
            elif self.knows(item, key, known, what):
                found[item.text] = item
        return found

    def knows(self, name: Scalar, key: str, known: Collection[str], what: str) -> bool:
        """Whether `name`, found under `key`, is in `known`; `what` describes those."""
        if name.text not in known:
            message = f"`{key}` names `{brief(name.text)}`, which is not {what}"
            listed = f"write a list: [{brief(name.text)}]" if "," in name.text else ""
            hint = listed or self.report.suggest(name.text, known)
            self.report.error(name.span, "unknown-name", message, hint)
        return name.text in known

    def wrong_form(self, node: Node, key: str, expected: str) -> None:
        found = {Scalar: "one value", Sequence: "a list", Mapping: "a mapping"}[type(node)]
        message = f"`{brief(key)}` in {self.owner}: expected {expected}, found {found}"
        self.report.error(node.span, "wrong-form", message)
