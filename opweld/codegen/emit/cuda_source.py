"""Write a formula as a kernel on `opweld/row.cuh`.

The kernel loads every input, makes one pass over its registers for each depth of reduction (all
the reductions of one depth share it), and then one more pass that stores the outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ..ir.graph import REDUCTIONS, Kind, Node, Store, Window, reachable
from ..ir.sizes import Size
from ..source.names import cpp_name
from . import cuda_values
from .cuda_values import TYPES
from .cuda_values import definitions as definitions
from .formula_body import Body
from .statements import Block, Names, Text

_RESERVED = """
    Acc ArgMax ExpSum F Index Max Min Row Sum Totals V Window arguments broadcast broadcast_sums c
    column_sums infinity kIsFloat make_dropout p part round row sums where
"""
_TOTALS = {"sum": "row_sums", "max": "row_maxima", "min": "row_minima"}


def kernel(body: Body) -> list[str]:
    """The lines of the function's body."""
    return list(_Kernel(body).lines())


def targets(body: Body, stores: Iterable[Store]) -> str:
    """The outputs as arguments, or their parts, each on a line of its own."""
    separator = ",\n      " if body.kernel.in_parts else ", "
    return "".join(f"{separator}{_target(body, store)}" for store in stores)


def _target(body: Body, store: Store) -> str:
    member = f"p.{cpp_name(store.output)}"
    if not (store.width and body.kernel.in_parts):
        return member
    sizes = body.formula.widths[store.output], store.offset, store.width
    return f"part({member}, {', '.join(map(body.cpp, sizes))})"


class _Kernel:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._nodes = body.kernel.nodes
        self._names = Names(_RESERVED.split(), cpp_name)
        self._outer = Block(self._emit, body.kernel.names, self._names)
        self._dropouts: dict[int, str] = {}
        # What a pass, or a later depth, reads from outside it is computed once, before it.
        self._shared = {store.value for store in body.kernel.stores} | {
            arg for node in self._nodes for arg in node.args if node.width or node.depth > arg.depth
        }

    def lines(self) -> Iterator[str]:
        body = self._body
        yield "Row<Tile> row(p.frame);"
        for node in self._nodes:
            if node.op == "attribute" and node.kind != Kind.BOOL:
                optional = any(a.name == node.value and a.optional for a in body.op.attributes)
                member = f"p.{cpp_name(node.value)}{'.value' * optional}"
                name, _ = self._outer.bind(node, "", node.value)
                yield f"const {TYPES[node.kind]} {name} = {member};"
            elif node.op.startswith("dropout") and (stream := node.value[0]) not in self._dropouts:
                name = self._dropouts[stream] = self._names.new("dropout")
                rate = cuda_values.of_attributes(body.formula.rates[stream])
                yield f"const auto {name} = make_dropout<Tile>(p, {rate}, {stream});"
        yield from self._inputs(before_rows=True)
        if body.column_sums:
            yield f"const auto sums = column_sums<Tile>(p.frame{targets(body, body.column_sums)});"
        if body.broadcast_sums:
            outputs = targets(body, body.broadcast_sums)
            yield f"auto broadcast = broadcast_sums<V>(p.frame, arguments{outputs});"
            yield "broadcast.each_row(row, [&](auto round) {"
        else:
            yield "for (; row.exists(); row.advance()) {"
        yield from _indented(self._row())
        yield "});" if body.broadcast_sums else "}"
        if body.column_sums:
            yield "sums.flush();"

    def _row(self) -> Iterator[str]:
        yield from self._inputs(before_rows=False)
        reductions = sorted((n for n in self._nodes if n.op in REDUCTIONS), key=lambda n: n.depth)
        for _, group in groupby(reductions, lambda node: node.depth):
            nodes = list(group)
            yield from self._per_row_values(node.args[0] for node in nodes)
            yield from self._reductions(nodes)
        stores = self._body.kernel.stores
        yield from self._per_row_values(store.value for store in stores)
        if along_row := [store for store in stores if store.width]:
            inner = self._inner()
            yield "row.each([&](auto c) {"
            yield from _indented(_assignments(inner.write([store.value for store in along_row])))
            yield from _indented(self._stores(along_row, inner))
            yield "});"
        per_row = [store for store in stores if not store.width]
        yield from _assignments(self._outer.write([store.value for store in per_row]))
        yield from self._stores(per_row, self._outer)

    def _per_row_values(self, roots: Iterable[Node]) -> list[str]:
        """Each as late as it can be, so that no pass waits for a load that it does not need."""
        needed = reachable(roots, self._outer.known)
        wanted = [n for n in needed if n in self._shared and not n.width and n.op != "size"]
        return _assignments(self._outer.write(wanted, [node for node in wanted if node.varies]))

    def _stores(self, stores: Sequence[Store], block: Block) -> Iterator[str]:
        body, once = self._body, []
        for store in stores:
            value = (
                f"c, {_spread(store.value, block)}"
                if store.width
                else block.known[store.value].code
            )
            if store in body.broadcast_sums:
                yield f"round.template add<{body.broadcast_sums.index(store)}>({value});"
            elif store in body.column_sums:
                once.append(f"sums.template add<{body.column_sums.index(store)}>({value});")
            else:
                once.append(f"row.store({_target(body, store)}, {value});")
        if once and body.broadcast_sums:
            once = ["if (round.first()) {", *_indented(once), "}"]
        yield from once

    def _inputs(self, before_rows: bool) -> Iterator[str]:
        body = self._body
        order = {tensor.name: i for i, tensor in enumerate(body.op.inputs)}
        reads = [(n.value[0], n.value[1], n) for n in self._nodes if n.op == "load"]
        reads += [(n.value, Window(), n) for n in self._nodes if n.op == "tensor"]
        rows: dict[str, str] = {}
        for tensor, window, node in sorted(reads, key=lambda r: (not r[2].width, order[r[0]])):
            role, member = body.formula.roles[tensor], f"p.{cpp_name(tensor)}"
            if before_rows != (role == "weight" and not body.kernel.in_parts):
                continue
            if not node.width:
                method = "flag" if node.kind == Kind.BOOL else "scalar"
            elif body.kernel.in_parts:
                if tensor not in rows:
                    rows[tensor] = self._names.new(f"{tensor}_row")
                    yield f"const auto {rows[tensor]} = row.of({member});"
                seen = cuda_values.window(body, body.formula.widths[tensor], window)
                method, member = "load", f"{rows[tensor]}, {seen}"
            else:
                is_mask = role == "broadcast" and node.kind == Kind.BOOL
                method = "load" if role == "full" or is_mask else role
            code = f"row.{method}({member}{cuda_values.absent(body, node)})"
            name, _ = self._outer.bind(node, code, tensor)
            if node.width:
                self._outer.known[node] = Text(f"{name}(c)")
            yield f"const auto {name} = {code};"

    def _reductions(self, nodes: list[Node]) -> Iterator[str]:
        """One pass. Reductions of one kind share their exchange between threads."""
        groups: dict[tuple[object, ...], list[Node]] = defaultdict(list)
        for node in nodes:
            alike = (
                (node.op, node.kind)
                if node.op in _TOTALS
                else (node.op[:3], *node.args, node.value)
            )
            groups[alike].append(node)
        totals = [(self._names.new(_label(group)), group) for group in groups.values()]
        yield from (f"{_accumulator(group)} {name};" for name, group in totals)
        inner = self._inner()
        terms = list(dict.fromkeys(node.args[0] for node in nodes))
        yield "row.each([&](auto c) {"
        yield from _indented(_assignments(inner.write(terms)))
        for name, group in totals:
            for i, node in enumerate(group if group[0].op in _TOTALS else group[:1]):
                first = {"argmax": "c, "}.get(node.op, f"{i}, " if node.op in _TOTALS else "")
                term = _spread(node.args[0], inner)
                yield f"  {name}.add({first}{self._inside(node.value)}, {term});"
        yield "});"
        for name, group in totals:
            yield f"row.combine({name});"
            for i, node in enumerate(group):
                member = {"argmax": ".column", "exp_shift": ".shift", "exp_sum": ".sum"}
                self._outer.known[node] = Text(name + member.get(node.op, f"[{i}]"))

    def _inside(self, width: Size) -> str:
        """Which elements of a chunk count in a row of this width."""
        kernel, facts = self._body.kernel, self._body.formula.graph.facts
        if not kernel.in_parts or all(facts.at_most(other, width) for other in kernel.widths):
            return "c.inside()"
        return f"F::before(c, {self._body.cpp(width)})"

    def _inner(self) -> Block:
        return Block(self._emit, self._body.kernel.names, self._names.nested(), self._outer.known)

    def _emit(self, node: Node, args: Sequence[str]) -> str | None:
        if not node.op.startswith("dropout"):
            return cuda_values.expression(self._body, node, args)
        dropout, width = self._dropouts[node.value[0]], node.value[1]
        if node.op == "dropout_at":
            return (
                f"{dropout}.at(row.index() * Index({self._body.cpp(width)}) + {args[1]}, {args[0]})"
            )
        value = args[0] if node.args[0].width else f"F::spread({args[0]})"
        if not self._body.kernel.in_parts:
            return f"{dropout}(c, {value})"
        window = cuda_values.window(self._body, width, node.value[2])
        return f"F::drop({dropout}, row.index(), {window}, c, {value})"


def _label(group: list[Node]) -> str:
    return _TOTALS.get(group[0].op) or ("largest" if group[0].op == "argmax" else "exponentials")


def _accumulator(group: list[Node]) -> str:
    first = group[0]
    if first.op in _TOTALS:
        return f"Totals<{first.op.title()}, {TYPES[first.kind]}, {len(group)}>"
    if first.op == "argmax":
        return f"ArgMax<{TYPES[first.args[0].kind]}>"
    return "ExpSum<typename Tile::Element>"


def _spread(node: Node, block: Block) -> str:
    code = block.known[node].code
    return code if node.width else f"F::spread({code})"


def _assignments(pairs: list[tuple[str, str]]) -> list[str]:
    return [f"const auto {name} = {code};" for name, code in pairs]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
