"""Write the formulas of an `attention` entry: as a C++ class, and as the reference's functions."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ...runtime.dtype_names import CUDA_TYPES
from ..formula import rates
from ..formula.functions import FUNCTIONS
from ..formula.scores import ATTENDED
from ..ir.graph import COMPARISONS, Kind, Node, names_read, reachable
from ..ir.ops import Op
from ..source.names import camel_case, cpp_name
from . import cuda_values
from .python_code import Code, call, keyword, literal
from .statements import OPERATORS, Block, Names

_PLACES = ("s", "b", "h", "i", "j", "grad", "first_i", "last_i", "first_j", "last_j")
_RESERVED = """
    Acc Coverage F Index Sums T a add_to add_warps_to divide infinity is_given kPresent not_a_number
    p place read rounded_to sums
"""
_LONGEST = 2**29 + 2**10
"""No query or key that a kernel asks about lies further on."""
_QUICK = {"tanh": "quick_tanh<T>(a)"}


class Source:
    def __init__(self, op: Op) -> None:
        assert op.attention is not None
        self.op, self.scoring = op, op.attention
        self.indexed = [tensor for tensor in op.inputs if tensor.name not in ATTENDED]
        self.name = f"{camel_case(op.name)}Scoring"
        self.out = op.outputs[0].name


def _magnitude(node: Node, known: dict[Node, float]) -> float:
    args = [known[arg] for arg in node.args if arg.kind == Kind.INT]
    match node.op:
        case "number":
            return abs(node.value)
        case "place" if node.varies:
            return _LONGEST
        case "+" | "-":
            return sum(args)
        case "*":
            return math.prod(args)
        case (
            "where" | "neg" | "abs" | "minimum" | "maximum" | "clip" | "floor_divide" | "remainder"
        ):
            return max(args)
    return math.inf


class Cuda(Source):
    """The class that `scoring.cuh` asks for."""

    @property
    def functions(self) -> Iterator[str]:
        used = {node.op for node in self.scoring.nodes}
        for name, function in FUNCTIONS.items():
            if name in used and function.cuda:
                scalar = {"float": "Acc", "logic": "bool"}.get(function.types, "auto")
                parameters = ", ".join(f"{scalar} {x}" for x in "abc"[: function.arity])
                body = _QUICK.get(name, function.cuda)
                yield f"static auto {name}({parameters}) -> decltype(a) {{ return {body}; }}"

    def returning(self, *roots: Node, around: str = "{}") -> list[str]:
        lines, values = self._lines(roots)
        return [*lines, f"return {around.format(', '.join(values))};"]

    @property
    def shared_terms(self) -> list[tuple[Node, Node]]:
        """Those of the reads that are the same for a whole tile. A thread sums each by itself."""
        return [(read, term) for read, term in self.scoring.terms if not read.varies]

    def scatter(self) -> list[str]:
        lines: list[str] = []
        block = self._block()
        for read, term in self.scoring.terms:
            is_shared = (read, term) in self.shared_terms
            written, (value, *indices) = self._lines(
                (term, *(() if is_shared else read.args)), block
            )
            # A hidden score's slope may be anything, so a zero is kept apart from it.
            value = f"grad == 0 ? 0 : {value}"
            if is_shared:
                lines += [*written, f"sums[{self.shared_terms.index((read, term))}] += {value};"]
            else:
                lines += [*written, f"add_to({self._target(read, indices)}, {value});"]
        return lines

    def flush(self) -> list[str]:
        lines: list[str] = []
        block = self._block()
        for position, (read, _) in enumerate(self.shared_terms):
            written, indices = self._lines(read.args, block)
            lines += [*written, f"add_warps_to({self._target(read, indices)}, sums[{position}]);"]
        return lines

    @property
    def gradients(self) -> list[str]:
        """The gradient and the layout of each input that has one."""
        owners = dict(self.op.gradient.sources) if self.op.gradient else {}
        return [
            f"p.{cpp_name(owners[tensor.name])}, {self._layout(tensor.name)}"
            for tensor in self.indexed
            if tensor.name in owners
        ]

    def _layout(self, name: str) -> str:
        return f"a.indexed[{[tensor.name for tensor in self.indexed].index(name)}]"

    def _place(self, read: Node, indices: Sequence[str]) -> str:
        return f"place({', '.join([self._layout(read.value), *indices])})"

    def _target(self, read: Node, indices: Sequence[str]) -> str:
        gradient = cpp_name(f"{read.value}_grad")
        return f"p, p.{gradient}, {self._layout(read.value)}, {self._place(read, indices)}"

    def _block(self) -> Block:
        names = Names([*_RESERVED.split(), *_PLACES], cpp_name)
        return Block(self._emit, self.scoring.names, names)

    def _lines(
        self, roots: Sequence[Node], block: Block | None = None
    ) -> tuple[list[str], list[str]]:
        block = block or self._block()
        lines = [f"const auto {name} = {code};" for name, code in block.write(roots)]
        return lines, [block.known[root].code for root in roots]

    @cached_property
    def _magnitudes(self) -> dict[Node, float]:
        known: dict[Node, float] = {}
        for node in self.scoring.nodes:
            if node.kind == Kind.INT:
                known[node] = _magnitude(node, known)
        return known

    def _type(self, node: Node) -> str:
        """An integer that cannot leave 32 bits is worked out in them."""
        if node.kind != Kind.INT:
            return cuda_values.TYPES[node.kind]
        return "int" if self._magnitudes[node] < 2**31 else "Index"

    def _emit(self, node: Node, args: Sequence[str]) -> str | None:
        own = self._type(node)
        if own == "Index" and node.op != "read":
            given = zip(node.args, args, strict=True)
            widened = [
                f"Index({code})" if self._type(arg) == "int" else code for arg, code in given
            ]
            if node.op in OPERATORS and all(self._type(arg) == "int" for arg in node.args):
                return f"({widened[0]} {node.op} Index({args[1]}))"
            args = widened
        match node.op:
            case "/":
                return f"divide<T>({', '.join(args)})"
            case operator if operator in (*OPERATORS, *COMPARISONS):
                return None
            case "number" if own == "int":
                return str(node.value)
            case "number":
                return cuda_values.number(node.value).replace("F::nan()", "Acc(not_a_number())")
            case "place":
                return node.value
            case "dimension":
                return f"p.sizes.{cpp_name(node.value)}.value"
            case "attribute":
                optional = any(a.name == node.value and a.optional for a in self.op.attributes)
                return f"{own}(p.{cpp_name(node.value)}{'.value' if optional else ''})"
            case "is":
                return f"({cuda_values.of_attributes(node)})"
            case "present" if any(tensor.name == node.value for tensor in self.indexed):
                return f"kPresent<decltype(p.{cpp_name(node.value)})>"
            case "present":
                return f"is_given(p.{cpp_name(node.value)})"
            case "read":
                return f"read<{own}>(p.{cpp_name(node.value)}, {self._place(node, args)})"
            case "to_float":
                return f"Acc({args[0]})"
            case "cast":
                return f"{own}(rounded_to<{CUDA_TYPES[node.value.dtype.name]}>({args[0]}))"
            case "where":
                return "({} ? {} : {})".format(*args)
        return f"F::{node.op}({', '.join(args)})"


class Python(Source):
    """The statements of `compute/<op>.py`."""

    def formulas(self) -> Code:
        scoring, out = self.scoring, self.out
        reads = names_read(scoring.mask)
        indexed = {t.name: tuple(dim.broadcast for dim in t.dims) for t in self.indexed}
        given: dict[str, Any] = {
            "dropout_rate": scoring.rate and cuda_values.of_attributes(scoring.rate),
            "scores": scoring.score and True,
            "has_slope": scoring.slope and True,
            "mask_reads": scoring.mask and "".join(axis for axis in "bh" if axis in reads),
            "surveys": scoring.surveys or None,
        }
        return call(
            "_FORMULAS = _attention.Formulas",
            'Path(__file__).with_suffix(".scoring.cuh")',
            literal(self.name),
            literal(out),
            literal((cpp_name(out), cpp_name(f"{out}_grad"))),
            *([keyword("indexed", repr(indexed).replace("'", '"'))] if indexed else []),
            *(keyword(name, literal(value)) for name, value in given.items() if value is not None),
        )

    @property
    def rate(self) -> str:
        return ast.unparse(rates.as_tree(self.scoring.rate)) if self.scoring.rate else "0"

    @property
    def arguments(self) -> list[str]:
        """Those that the formulas name, but for the inputs that they only index."""
        scoring = self.scoring
        tested = {node.value for node in scoring.nodes if node.op == "present"}
        names = names_read(scoring.score, scoring.mask, scoring.rate)
        names -= {tensor.name for tensor in self.indexed} - tested
        return [arg.name for arg in self.op.args if arg.name in names]

    def bindings(self, *roots: Node | None) -> list[str]:
        """Those of the sizes that the values read."""
        nodes = reachable(filter(None, roots))
        sizes = (node.value for node in nodes if node.op == "dimension")
        return [f"{name} = _symbols[{literal(name)}]" for name in sizes]

    def returning(self, root: Node) -> list[str]:
        lines, (value,) = self._lines([root])
        return [*lines, f"return {value}"]

    def scale(self) -> list[str]:
        assert self.scoring.scale is not None
        names = names_read(self.scoring.scale)
        attributes = (attribute.name for attribute in self.op.attributes if attribute.name in names)
        lines, (value,) = self._lines([self.scoring.scale])
        return [
            "_rows = _formula.Scalars(_np.float64)",
            *(f"{name} = _attributes[{literal(name)}]" for name in attributes),
            *self.bindings(self.scoring.scale),
            *lines,
            f"return _attention.Settings(_float({value}))",
        ]

    def gradients(self) -> list[str]:
        scoring = self.scoring
        roots = [node for read, term in scoring.terms for node in (term, *read.args)]
        lines, values = self._lines([*roots, *filter(None, [scoring.slope])])
        codes = dict(zip([*roots, scoring.slope], [*values, "grad"], strict=False))
        lines.append("_terms: Any = []")
        for read, term in scoring.terms:
            indices = "".join(f"{codes[index]}, " for index in read.args)
            lines.append(f"_terms.append(({literal(read.value)}, {codes[term]}, ({indices})))")
        return [*lines, f"return {codes[scoring.slope]}, _terms"]

    def _lines(self, roots: Sequence[Node]) -> tuple[list[str], list[str]]:
        taken = [*_PLACES, *(arg.name for arg in self.op.args), *names_read(*self.scoring.nodes)]
        block = Block(self._emit, self.scoring.names, Names([*taken, "rng"]))
        lines = [f"{name} = {code}" for name, code in block.write(roots)]
        return lines, [block.known[root].code for root in roots]

    def _emit(self, node: Node, args: Sequence[str]) -> str | None:
        typed = {Kind.BOOL: "_np.bool_", Kind.INT: "_rows.integer", Kind.FLOAT: "_rows.number"}
        own = typed[node.kind]
        match node.op:
            case operator if operator in OPERATORS:
                return None
            case "number":
                return "_math.nan" if math.isnan(node.value) else str(literal(node.value))
            case "place":
                return node.value
            case "dimension":
                return f"{own}({node.value})"
            case "attribute":
                optional = any(a.name == node.value and a.optional for a in self.op.attributes)
                return f"{own}({node.value}{' or 0' if optional else ''})"
            case "is":
                return f"{own}({node.value[0]} == {literal(node.value[1])})"
            case "present":
                return f"{own}({node.value} is not None)"
            case "read":
                return f"{own}(_indexed[{literal(node.value)}].read({', '.join(args)}))"
            case "to_float":
                return f"{own}({args[0]})"
            case "cast":
                return f"{own}(_formula.cast({args[0]}, {literal(node.value.dtype.name)}))"
            case "where":
                return f"_rows.where({', '.join(args)})"
        return f"{FUNCTIONS[node.op].numpy}({', '.join(args)})"
