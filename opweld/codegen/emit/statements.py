"""Turn part of a graph into statements that read as if a person wrote them.

A value gets a line of its own if its author named it, if it is used twice, or if it would make
the line too long. The rest are written in place, with only the brackets that keep their order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..ir.graph import COMPARISONS, Node, reachable

ATOM = 4
_UNARY = 3
_PRECEDENCE = {"*": 2, "/": 2, "+": 1, "-": 1, **dict.fromkeys(COMPARISONS, 0)}
OPERATORS = (*_PRECEDENCE, "neg")
_LONGEST_EXPRESSION = 64


class Text(NamedTuple):
    code: str
    precedence: int = ATOM


Emit = Callable[[Node, Sequence[str]], str | None]
"""Gives the code of a leaf, or of a call from its arguments' code; None for an operator."""


class Names:
    """Hands out identifiers that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Iterable[str], adapt: Callable[[str], str] = str) -> None:
        self._taken = set(reserved)
        self._adapt = adapt

    def nested(self) -> Names:
        """For an inner scope, whose names end with it."""
        return Names(self._taken, self._adapt)

    def new(self, wanted: str) -> str:
        name, count = self._adapt(wanted), 1
        while name in self._taken:
            count += 1
            name = self._adapt(f"{wanted}_{count}")
        self._taken.add(name)
        return name


class Block:
    """The values that have been written so far, and the means to write more."""

    def __init__(
        self,
        emit: Emit,
        labels: Mapping[Node, str],
        names: Names,
        known: Mapping[Node, Text] | None = None,
    ) -> None:
        self.known = dict(known or {})
        self._emit = emit
        self._labels = labels
        self._names = names

    def write(self, roots: Sequence[Node], named: Collection[Node] = ()) -> list[tuple[str, str]]:
        """The (name, value) assignments after which every root is `known`. `named` get a name."""
        nodes = reachable(roots, self.known)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        assignments = []
        for node in nodes:
            text = self._text(node)
            if len(text.code) > _LONGEST_EXPRESSION:
                for arg in sorted(
                    set(node.args), key=lambda arg: (-len(self.known[arg].code), arg.index)
                ):
                    if (
                        arg.args
                        and not self.known[arg].code.isidentifier()
                        and len(text.code) > _LONGEST_EXPRESSION
                    ):
                        assignments.append(self.bind(arg, self.known[arg].code))
                        text = self._text(node)
            self.known[node] = text
            if node.args and (node in self._labels or node in named or uses[node] > 1):
                assignments.append(self.bind(node, text.code))
        return assignments

    def bind(self, node: Node, code: str, name: str = "") -> tuple[str, str]:
        name = self._names.new(name or self._labels.get(node) or _WORDS.get(node.op, node.op))
        self.known[node] = Text(name)
        return name, code

    def _text(self, node: Node) -> Text:
        args = [self.known[arg] for arg in node.args]
        if code := self._emit(node, [arg.code for arg in args]):
            return Text(code, _UNARY if code.startswith("-") else ATOM)
        if node.op != "neg":
            level = _PRECEDENCE[node.op]
            # Floating-point arithmetic does not associate, so a right operand keeps its brackets.
            return Text(
                f"{_operand(args[0], max(level, 1))} {node.op} {_operand(args[1], level + 1)}",
                level,
            )
        return Text(f"-{_operand(args[0], ATOM)}", _UNARY)


_WORDS = {
    "+": "total",
    "-": "difference",
    "*": "product",
    "/": "quotient",
    "neg": "negated",
    "where": "chosen",
    "dropout": "dropped",
    "sum": "row_sum",
    "divide": "quotient",
    "max": "row_max",
    "min": "row_min",
    "exp_shift": "row_max",
    "to_float": "real",
    **dict.fromkeys((*COMPARISONS, "logical_and", "logical_or", "logical_not"), "test"),
}


def _operand(text: Text, at_least: int) -> str:
    return text.code if text.precedence >= at_least else f"({text.code})"
