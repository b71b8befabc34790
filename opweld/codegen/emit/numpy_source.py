"""Write a formula's NumPy reference, and the arguments of its launch plan."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ..formula import rates
from ..ir.graph import REDUCTIONS, Formula, Node, Varies, reachable
from ..ir.ops import Op
from .cuda_source import function_name
from .python_code import Code, Group, call, keyword, literal
from .statements import OPERATORS, Block, Names

_FINISH = {"full": "full", "per_row": "per_row", "weight": "column_sum"}


def plan(op: Op, formula: Formula) -> Code:
    ops = {node.op for node in formula.nodes}
    found: list[Code] = [
        "call",
        "SOURCE",
        f'function="{function_name(op)}"',
        f'like="{formula.like}"',
    ]
    for key, role, tensors in (
        ("weights", "weight", op.inputs),
        ("per_row", "per_row", (*op.inputs, *op.outputs)),
        ("broadcast", "broadcast", op.inputs),
        ("sums", "weight", op.outputs),
    ):
        if names := tuple(tensor.name for tensor in tensors if formula.roles[tensor.name] == role):
            found.append(keyword(key, literal(names)))
    found.append(f"held={0 if ops.isdisjoint(REDUCTIONS) else 2 if op.forward else 1}")
    if op.forward and "max" in ops:
        found.append("repeatable=True")
    return call("return _formula.plan", *found)


def reference(op: Op, formula: Formula, name: str) -> tuple[Code, list[Code]]:
    """The `def` line and the statements."""
    nodes = formula.nodes
    draws = sorted({node.value for node in nodes if node.op == "dropout"})
    used = {formula.like}
    for node in (*nodes, *reachable(formula.rates[i] for i in draws)):
        if node.op in ("tensor", "attribute", "flag", "present", "is"):
            used.add(node.value[0] if node.op == "is" else node.value)
    parameters = [arg.name for arg in op.args if arg.name in used] + (["rng"] if draws else [])
    names = Names([*(arg.name for arg in op.args), "rng"])

    others = [tensor.name for tensor in op.inputs if tensor.name in used - {formula.like}]
    body: list[Code] = [call("_rows = _formula.Rows", formula.like, *others)]
    for i in draws:
        rate = ast.unparse(rates.as_tree(formula.rates[i]))
        body.append(call(f"_dropout_{i + 1} = _rows.dropout", "rng", rate, f"stream={i}"))
    block = Block(_emit, formula.names, names)
    # What tests an input's presence comes before what replaces an absent one.
    for node in sorted(nodes, key=lambda node: node.op != "present"):
        if node.op == "present":
            body.append(
                "{} = {}".format(
                    *block.bind(node, f"{node.value} is not None", f"has_{node.value}")
                )
            )
        elif node.op == "attribute":
            body.append(f"{node.value} = _rows.number({node.value})")
        elif node.op == "size":
            body.append(
                "{} = {}".format(
                    *block.bind(node, f"_rows.number({_size(op, formula, node.value)})", node.value)
                )
            )
        elif node.op == "tensor":
            body += _input(op, formula, node)
    body += [f"{target} = {code}" for target, code in block.write([*formula.results.values()])]
    results = (
        f"{literal(output)}: _rows.{_FINISH[formula.roles[output]]}({block.known[node].code})"
        for output, node in formula.results.items()
    )
    body.append(Group("return {", results, "}"))
    return call(
        f"def {name}",
        *(f"{parameter}: Any" for parameter in parameters),
        tail=" -> dict[str, Any]:",
    ), body


def _input(op: Op, formula: Formula, node: Node) -> list[Code]:
    name = node.value
    value = f"{name}[..., None]" if node.varies == Varies.BY_ROW else name
    if any(tensor.name == name and tensor.optional for tensor in op.inputs):
        absent = literal(dict(formula.absent).get(name, 0.0))
        value = f"_rows.number({absent}) if {name} is None else {value}"
    return [] if value == name else [f"{name} = {value}"]


def _size(op: Op, formula: Formula, symbol: str) -> str:
    dims = next(tensor.dims for tensor in op.inputs if tensor.name == formula.like)
    position = [dim.size.text for dim in dims].index(symbol)
    after_star = any(dim.variadic for dim in dims[:position])
    return f"_rows.shape[{position - len(dims) if after_star else position}]"


def _emit(node: Node, args: Sequence[str]) -> str | None:
    match node.op:
        case operator if operator in OPERATORS:
            return None
        case "number":
            return str(literal(node.value))
        case "tensor" | "attribute" | "flag":
            return node.value
        case "is":
            return f"({node.value[0]} == {literal(node.value[1])})"
        case "width":
            return "_rows.width"
        case "dropout":
            return f"_dropout_{node.value + 1}({args[0]})"
        case "sum" | "max":
            return f"_rows.{node.op}({args[0]})"
        case "and" | "or" | "not":
            return f"_formula.logical_{node.op}({', '.join(args)})"
    return f"_formula.{node.op}({', '.join(args)})"
