"""Write a formula's NumPy reference. It follows the formula as it was written, not its kernel."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence

from ..formula import rates
from ..formula.functions import FUNCTIONS
from ..ir.graph import REDUCTIONS, Kind, Node, reachable
from .formula_body import Body
from .plan_source import Symbols
from .python_code import Code, Group, call, literal
from .statements import OPERATORS, Block, Names

_NEED_COLUMNS = (*REDUCTIONS, "slice", "pad", "concat", "interleave", "gather", "dropout")


def reference(body: Body) -> tuple[Code, list[Code]]:
    """The `def` line and the statements."""
    return _Reference(body).write()


class _Reference:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._symbols = Symbols(body)
        op, formula = body.op, body.formula
        taken = [*(arg.name for arg in op.args), *formula.graph.facts.names, *dict(op.dtypes)]
        taken += [name for tensor in op.inputs for dim in tensor.dims for name in dim.size.names]
        self._block = Block(self._emit, formula.names, Names([*taken, *dict(op.lets), "rng"]))

    def write(self) -> tuple[Code, list[Code]]:
        op, formula = self._body.op, self._body.formula
        nodes = formula.nodes
        draws = sorted({node.value for node in nodes if node.op == "dropout"})
        statements: list[Code] = [f'_rows = _formula.Rows(_checked, "{formula.like}")']
        for i in draws:
            rate = ast.unparse(rates.as_tree(formula.rates[i]))
            statements.append(call(f"_dropout_{i + 1} = _rows.dropout", "rng", rate, f"stream={i}"))
        # These read the arguments as they were given, before any is replaced or rounded.
        first = {node for node in nodes if node.op == "present"} | self._body.differences
        for node in sorted(nodes, key=lambda node: node not in first):
            statements += self._leaf(node)
        assignments = self._block.write([*formula.results.values()])
        statements += [f"{target} = {code}" for target, code in assignments]
        results = [
            f"{literal(output)}: {self._block.known[node].code}"
            for output, node in formula.results.items()
        ]
        per_row = tuple(name for name in formula.results if self._body.is_per_row(name))
        tail = f"}}, per_row={literal(per_row)})" if per_row else "})"
        statements.append(Group("return _rows.outputs({", results, tail))
        statements[:0] = self._symbols.bindings("", "", "_checked.symbols")

        used = {*self._symbols.read}
        for node in (*nodes, *reachable(formula.rates[i] for i in draws)):
            if node.op in ("tensor", "attribute", "present", "size", "is"):
                used.add(node.value[0] if node.op == "is" else str(node.value))
        parameters = [arg.name for arg in op.args if arg.name in used]
        parameters += ["rng", "_checked"] if draws else ["_checked"]
        definition = call(
            f"def {self._body.reference}",
            *(f"{parameter}: Any" for parameter in parameters),
            tail=" -> dict[str, Any]:",
        )
        return definition, statements

    def _leaf(self, node: Node) -> Iterator[Code]:
        """A tensor's own name keeps its value, since a size may read its shape."""
        name, block = node.value, self._block
        optional = any(arg.name == name and arg.optional for arg in self._body.op.args)
        if node in self._body.differences:
            value = f"_rows.number({ast.unparse(rates.as_tree(node))})"
            yield "{} = {}".format(*block.bind(node, value, "difference"))
        elif node.op == "present":
            yield "{} = {}".format(*block.bind(node, f"{name} is not None", f"has_{name}"))
        elif node.op == "attribute" and node.kind != Kind.BOOL:
            value = f"0 if {name} is None else {name}" if optional else name
            yield f"{name} = _rows.{'number' if node.kind == Kind.FLOAT else 'integer'}({value})"
        elif node.op == "tensor":
            value = name if node.width else f"{name}[..., None]"
            value = f"_rows.integer({value})" if node.kind == Kind.INT else value
            if optional:
                absent = dict(self._body.formula.absent).get(name, 0)
                spelt = {Kind.BOOL: "_np.bool_", Kind.INT: "_rows.integer"}.get(node.kind)
                value = (
                    f"{spelt or '_rows.number'}({literal(absent)}) if {name} is None else {value}"
                )
            if value != name:
                yield "{} = {}".format(*block.bind(node, value, f"{name}_value"))

    def _emit(self, node: Node, args: Sequence[str]) -> str | None:
        size = self._symbols.size
        rows = [*map(self._whole, node.args, args)] if node.op in _NEED_COLUMNS else []
        match node.op:
            case operator if operator in OPERATORS:
                return None
            case "number":
                return "_math.nan" if math.isnan(node.value) else str(literal(node.value))
            case "tensor" | "attribute":
                return node.value
            case "is":
                return f"_np.bool_({node.value[0]} == {literal(node.value[1])})"
            case "size":
                return f"_rows.integer({size(node.value)})"
            case "to_float" if node.args[0].op == "size":
                return f"_rows.number({size(node.args[0].value)})"
            case "to_float":
                return f"_rows.number({args[0]})"
            case "spread":
                return f"_rows.spread({args[0]}, {size(node.width or node.value)})"
            case "columns":
                return f"_formula.columns({size(node.value)})"
            case "cast":
                kind = "number" if node.kind == Kind.FLOAT else "integer"
                dtype = self._symbols.dtype(node.value.dtype)
                return f"_rows.{kind}(_formula.cast({args[0]}, {dtype}))"
            case "is_float":
                return f"_formula.is_float({self._symbols.dtype(node.value.dtype)})"
            case "dropout":
                return f"_dropout_{node.value + 1}({rows[0]})"
            case "slice" | "pad":
                (start, step), width = node.value, node.width or node.value[0]
                name = "part" if node.op == "slice" else "pad"
                return f"_formula.{name}({rows[0]}, {size(start)}, {step}, {size(width)})"
            case "gather":
                return f"_rows.gather({rows[0]}, {args[1]})"
            case "where":
                return f"_rows.where({', '.join(args)})"
        if node.op in FUNCTIONS:
            return f"{FUNCTIONS[node.op].numpy}({', '.join(args)})"
        return f"_formula.{'row_' * (node.op in REDUCTIONS)}{node.op}({', '.join(rows)})"

    def _whole(self, node: Node, code: str) -> str:
        """With every row and column, which an absent input or one that broadcasts would lack."""
        if node.op == "spread" or node.width is None:
            return code
        return f"_rows.spread({code}, {self._symbols.size(node.width)})"
