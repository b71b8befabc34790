"""Read an entry's `require`: conditions, each of which may say in words what it asks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..ir.ops import Requirement
from ..source import nodes
from ..source.fields import Fields
from . import expressions, keys
from .expressions import Symbol


def read_requirements(fields: Fields, scope: Mapping[str, Symbol]) -> Iterator[Requirement]:
    for text, means in _items(fields):
        if checked := expressions.read(text, scope, ("bool",), fields.report, present=None):
            words = " ".join(means.split()).removeprefix("requires ").removesuffix(".")
            yield Requirement(checked[0], words)


def _items(fields: Fields) -> Iterator[tuple[nodes.Scalar, str]]:
    for item in nodes.items_of(fields.get("require")):
        if isinstance(item, nodes.Mapping):
            worded = Fields(item, "an item of `require`", keys.REQUIREMENT, fields.report)
            worded.require(*keys.required(keys.REQUIREMENT))
            rule, means = worded.scalar("rule"), worded.text("means")
        else:
            rule, means = fields.as_scalar(item, "require"), ""
        if rule:
            yield rule, means
