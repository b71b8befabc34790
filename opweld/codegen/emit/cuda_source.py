"""Write a formula as a kernel on `opweld/row.cuh`.

The kernel loads every input, makes one pass over its registers for each depth of reduction (all
the sums of one depth share it), and then one more pass that stores the outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from ..ir.graph import REDUCTIONS, Formula, Node, Varies
from ..ir.ops import Op
from ..source.names import camel_case, cpp_name
from .statements import OPERATORS, Block, Names, Text

_RESERVED = (
    "Acc",
    "F",
    "V",
    "c",
    "infinity",
    "make_dropout",
    "column_sums",
    "p",
    "Row",
    "row",
    "sums",
    "where",
)


def function_name(op: Op) -> str:
    return f"{op.name}_kernel"


def column_sums(op: Op, formula: Formula) -> list[str]:
    """The members that are sums over rows."""
    return [
        f"p.{cpp_name(output.name)}"
        for output in op.outputs
        if formula.roles[output.name] == "weight"
    ]


def kernel(op: Op, formula: Formula) -> list[str]:
    """The lines of the function's body."""
    return list(_Kernel(op, formula).lines())


class _Kernel:
    def __init__(self, op: Op, formula: Formula) -> None:
        self._op = op
        self._formula = formula
        self._nodes = formula.nodes
        self._names = Names(_RESERVED, cpp_name)
        self._outer = Block(self._emit, formula.names, self._names)
        self._dropouts: dict[int, str] = {}
        by_element = (node for node in self._nodes if node.varies == Varies.BY_ELEMENT)
        # What a pass reads from outside it is computed once, before it.
        self._shared = {arg for node in by_element for arg in node.args} | {
            *formula.results.values()
        }

    def lines(self) -> Iterator[str]:
        formula, sums = self._formula, column_sums(self._op, self._formula)
        yield "Row<Tile> row(p.frame);"
        for node in self._nodes:
            if node.op in ("attribute", "size"):
                member = (
                    f"p.{cpp_name(node.value)}"
                    if node.op == "attribute"
                    else f"p.sizes.{cpp_name(node.value)}.value"
                )
                yield "const Acc {} = {};".format(*self._outer.bind(node, member, node.value))
            elif node.op == "dropout" and node.value not in self._dropouts:
                name = self._dropouts[node.value] = self._names.new("dropout")
                rate = _of_attributes(formula.rates[node.value])
                yield f"const auto {name} = make_dropout<Tile>(p, {rate}, {node.value});"
        yield from self._inputs("weight")
        if sums:
            yield f"const auto sums = column_sums<Tile>(p.frame, {', '.join(sums)});"
        yield "for (; row.exists(); row.advance()) {"
        yield from _indented(self._row(sums))
        yield "}"
        if sums:
            yield "sums.flush();"

    def _row(self, sums: list[str]) -> Iterator[str]:
        for role in ("full", "per_row", "broadcast"):
            yield from self._inputs(role)
        outer = [node for node in self._nodes if node.varies != Varies.BY_ELEMENT]
        for _, group in groupby(
            sorted(outer, key=lambda node: node.depth), lambda node: node.depth
        ):
            nodes = list(group)
            for kind in REDUCTIONS:
                yield from self._reduction(kind, [node for node in nodes if node.op == kind])
            wanted = [node for node in nodes if node in self._shared or self._used_later(node)]
            yield from _assignments(self._outer.write(wanted, named=wanted))

        results = self._formula.results
        per_row = [name for name in results if self._formula.roles[name] == "per_row"]
        if others := [name for name in results if name not in per_row]:
            inner = self._inner()
            yield "row.each([&](auto c) {"
            yield from _indented(_assignments(inner.write([results[name] for name in others])))
            for name in others:
                member, value = f"p.{cpp_name(name)}", _spread(results[name], inner)
                if member in sums:
                    yield f"  sums.template add<{sums.index(member)}>(c, {value});"
                else:
                    yield f"  row.store({member}, c, {value});"
            yield "});"
        for name in per_row:
            yield f"row.store(p.{cpp_name(name)}, {self._outer.known[results[name]].code});"

    def _used_later(self, node: Node) -> bool:
        return any(node in user.args and user.depth > node.depth for user in self._nodes)

    def _inputs(self, role: str) -> Iterator[str]:
        absent = dict(self._formula.absent)
        for tensor in self._op.inputs:
            node = next(
                (node for node in self._nodes if (node.op, node.value) == ("tensor", tensor.name)),
                None,
            )
            if node is None or self._formula.roles[tensor.name] != role:
                continue
            method = {"weight": "weight", "per_row": "scalar"}.get(role, "load")
            default = f", {_number(absent.get(tensor.name, 0.0))}" if tensor.optional else ""
            name, code = self._outer.bind(
                node, f"row.{method}(p.{cpp_name(tensor.name)}{default})", tensor.name
            )
            if role != "per_row":
                self._outer.known[node] = Text(f"{name}(c)")
            yield f"const auto {name} = {code};"

    def _reduction(self, kind: str, nodes: list[Node]) -> Iterator[str]:
        if not nodes:
            return
        terms = []
        for node in nodes:
            inner = self._inner()
            body = [
                *_assignments(inner.write(node.args)),
                f"return {inner.known[node.args[0]].code};",
            ]
            terms.append(
                [f"[&](auto c) {{ {body[0]} }}"]
                if len(body) == 1
                else ["[&](auto c) {", *_indented(body), "}"]
            )
        if len(nodes) == 1:
            name, _ = self._outer.bind(nodes[0], "")
            yield from f"const Acc {name} = row.{kind}({chr(10).join(terms[0])});".split("\n")
            return
        name = self._names.new("row_sums" if kind == "sum" else "row_maxima")
        yield f"const auto {name} = row.{kind}("
        listed = ",\n".join("\n".join(term) for term in terms) + ");"
        yield from (f"    {line}" for line in listed.split("\n"))
        self._outer.known |= {node: Text(f"{name}[{i}]") for i, node in enumerate(nodes)}

    def _inner(self) -> Block:
        return Block(self._emit, self._formula.names, self._names.nested(), self._outer.known)

    def _emit(self, node: Node, args: Sequence[str]) -> str | None:
        match node.op:
            case "/" if node.varies == Varies.BY_ELEMENT:
                return f"F::divide({', '.join(args)})"
            case operator if operator in OPERATORS:
                return None
            case "number":
                return _number(node.value)
            case "flag":
                return _of_attributes(node)
            case "is":
                return f"({_of_attributes(node)})"
            case "present":
                return f"V::{cpp_name(node.value)}::kPresent"
            case "width":
                return "row.width()"
            case "dropout":
                value = (
                    args[0] if node.args[0].varies == Varies.BY_ELEMENT else f"F::spread({args[0]})"
                )
                return f"{self._dropouts[node.value]}(c, {value})"
            case "where":
                return f"where({', '.join(args)})"
            case "and" | "or" | "not":
                return f"F::logical_{node.op}({', '.join(args)})"
        return f"F::{node.op}({', '.join(args)})"


def _of_attributes(node: Node) -> str:
    """An expression of the parameter struct `p`, in float64, such as a dropout's rate."""
    args = [
        f"({_of_attributes(arg)})" if arg.args or arg.op == "is" else _of_attributes(arg)
        for arg in node.args
    ]
    match node.op:
        case "number":
            return repr(node.value)
        case "attribute" | "flag":
            return f"p.{cpp_name(node.value)}"
        case "is":
            member = f"p.{cpp_name(node.value[0])}"
            return f"{member} == decltype({member})::k{camel_case(node.value[1])}"
        case "where":
            return "{} ? {} : {}".format(*args)
        case "not":
            return f"not {args[0]}"
    return f" {node.op} ".join(args)


def _spread(node: Node, block: Block) -> str:
    code = block.known[node].code
    return code if node.varies == Varies.BY_ELEMENT else f"F::spread({code})"


def _number(value: float) -> str:
    if math.isinf(value):
        return "Acc(-infinity())" if value < 0 else "Acc(infinity())"
    return f"Acc({int(value) if value and value.is_integer() and abs(value) < 1e9 else value!r})"


def _assignments(pairs: list[tuple[str, str]]) -> list[str]:
    return [f"const auto {name} = {code};" for name, code in pairs]


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
