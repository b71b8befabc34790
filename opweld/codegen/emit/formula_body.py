"""What the CUDA and the Python that are written for one formula must agree on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from ..formula import rates
from ..formula.lower import lower
from ..ir.graph import PER_ROW, Formula, Kernel, Kind, Node, Store
from ..ir.ops import DType, Op
from ..ir.sizes import Size
from ..source.names import cpp_name
from .statements import Names

_WORDS = {"//": "over", "+": "plus", "-": "minus", "*": "times"}
_LONGEST_NAME = 32


@dataclass(frozen=True)
class Body:
    op: Op
    formula: Formula
    kernel: Kernel
    plan: str
    reference: str
    """The names of its two Python functions."""

    @staticmethod
    def of(op: Op, plan: str, reference: str) -> Body:
        assert op.formula is not None
        return Body(op, op.formula, lower(op.formula), plan, reference)

    @property
    def function(self) -> str:
        return f"{self.op.name}_kernel"

    @cached_property
    def column_sums(self) -> list[Store]:
        """The gradients of weights."""
        return [store for store in self.kernel.stores if self.role(store) == "weight"]

    @cached_property
    def broadcast_sums(self) -> list[Store]:
        """The gradients of the inputs that only some rows share."""
        return [store for store in self.kernel.stores if self.role(store).startswith("broadcast")]

    @cached_property
    def differences(self) -> set[Node]:
        """The sums of attributes, which are taken in float64: `1 - beta` may cancel."""
        attributes = [attribute.name for attribute in self.op.attributes if not attribute.optional]
        return {
            node
            for node in (*self.formula.nodes, *self.kernel.nodes)
            if node.op in ("+", "-") and node.kind == Kind.FLOAT and not node.varies
            if rates.is_rate(node, attributes)
        }

    def role(self, store: Store) -> str:
        return self.formula.roles[store.output]

    def is_per_row(self, tensor: str) -> bool:
        return self.formula.roles[tensor] in PER_ROW

    @cached_property
    def sizes(self) -> dict[Size, str]:
        """The sizes that the plan works out for the kernel, each to its name in `arguments`."""
        found: list[Size | None] = []
        for node in self.kernel.nodes:
            values = node.value if isinstance(node.value, tuple) else (node.value,)
            values = (*values, *values[-1]) if node.op in ("load", "dropout") else values
            found += [value for value in values if isinstance(value, Size)]
            if node.op in ("load", "element"):
                found.append(self.formula.widths[values[0]])
        for store in self.kernel.stores:
            found += [store.offset, store.width, self.formula.widths.get(store.output)]
        names = Names(["rounds", "sums"], cpp_name)
        wanted = (size for size in dict.fromkeys(found) if size and not self.known(size))
        return {size: names.new(_name(size)) for size in wanted}

    def known(self, size: Size) -> str | None:
        """The C++ for a size that the op's own parameters hold."""
        if not size.terms:
            return str(size.constant)
        text = str(size)
        if not self.kernel.in_parts and self.formula.graph.facts.equal(size, self.kernel.widths[0]):
            return "p.frame.width"
        if any(attribute.name == text for attribute in self.op.attributes):
            return f"p.{cpp_name(text)}"
        return f"p.sizes.{cpp_name(text)}.value" if text.isidentifier() else None

    def cpp(self, size: Size) -> str:
        return self.known(size) or f"arguments.{self.sizes[size]}"

    @property
    def takes_arguments(self) -> bool:
        return bool(self.sizes or self.broadcast_sums)

    @cached_property
    def casts(self) -> list[DType]:
        """The dtypes that it rounds to."""
        nodes = (node for node in self.kernel.nodes if node.op in ("cast", "is_float"))
        return list(dict.fromkeys(node.value.dtype for node in nodes))

    @cached_property
    def nullable(self) -> list[str]:
        """The attributes whose presence it tests."""
        tested = {node.value for node in self.kernel.nodes if node.op == "present"}
        return [attribute.name for attribute in self.op.attributes if attribute.name in tested]


def _name(size: Size) -> str:
    words = (_WORDS.get(word, word) for word in re.findall(r"\w+|//|[-+*]", str(size)))
    name = "_".join(words)
    return name if name[0].isalpha() and len(name) <= _LONGEST_NAME else "size"
