"""A dropout's rate. It decides the mask, so every backend computes it alike, in float64."""

from __future__ import annotations

from ..ir.graph import COMPARISONS, Node, reachable
from ..source.names import camel_case, cpp_name

_MAX_NODES = 16
_ALLOWED = {
    "number",
    "attribute",
    "flag",
    "is",
    "+",
    "-",
    "*",
    "where",
    "and",
    "or",
    "not",
    *COMPARISONS,
}


def is_rate(node: Node) -> bool:
    nodes = reachable([node])
    return len(nodes) <= _MAX_NODES and all(
        each.op in _ALLOWED and abs(each.value if each.op == "number" else 0) < 1e308
        for each in nodes
    )


def spell(node: Node, cpp: bool = False) -> str:
    """In the op language's expressions, or in C++ over the parameter struct `p`."""
    args = [
        f"({spell(each, cpp)})" if each.args or each.op == "is" else spell(each, cpp)
        for each in node.args
    ]
    match node.op:
        case "number":
            return repr(node.value) if cpp else repr(node.value).removesuffix(".0")
        case "attribute" | "flag":
            return f"p.{cpp_name(node.value)}" if cpp else node.value
        case "is":
            name, choice = node.value
            member = f"p.{cpp_name(name)}"
            return (
                f"{member} == decltype({member})::k{camel_case(choice)}"
                if cpp
                else f'{name} == "{choice}"'
            )
        case "where":
            test, yes, no = args
            return f"{test} ? {yes} : {no}" if cpp else f"{yes} if {test} else {no}"
        case "not":
            return f"not {args[0]}"
    return f" {node.op} ".join(args)
