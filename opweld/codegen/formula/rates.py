"""A dropout's rate. It decides the mask, so every backend computes it alike, in float64."""

from __future__ import annotations

import ast
from collections.abc import Collection

from ..ir.graph import COMPARISONS, Node, reachable
from ..ir.ops import Expr

RELATIONS: dict[type[ast.cmpop], str] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}

_MAX_NODES = 24
_OPERATORS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult}
_RELATIONS = {symbol: kind for kind, symbol in RELATIONS.items()}
_LOGIC = ("logical_and", "logical_or", "logical_not")
_LEAVES = ("number", "attribute", "is", "size")
_ALLOWED = {*_LEAVES, *_OPERATORS, *_LOGIC, *COMPARISONS, "where", "to_float"}


def is_simple(value: Node) -> bool:
    """Whether it is a short expression of attributes and sizes."""
    nodes = reachable([value])
    return len(nodes) <= _MAX_NODES and all(
        node.op in _ALLOWED and abs(node.value if node.op == "number" else 0) < 1e308
        for node in nodes
    )


def is_rate(rate: Node, attributes: Collection[str]) -> bool:
    """`attributes` are those that are never null."""
    leaves = (node for node in reachable([rate]) if node.op in ("attribute", "size"))
    return is_simple(rate) and all(str(leaf.value) in attributes for leaf in leaves)


def in_range(rate: Node) -> Expr:
    tree = ast.Compare(ast.Constant(0), [ast.LtE(), ast.LtE()], [as_tree(rate), ast.Constant(1)])
    return _expression(tree)


def any_positive(rates: list[Node]) -> Expr:
    tests: list[ast.expr] = [
        ast.Compare(as_tree(rate), [ast.Gt()], [ast.Constant(0)]) for rate in dict.fromkeys(rates)
    ]
    return _expression(ast.BoolOp(ast.Or(), tests) if len(tests) > 1 else tests[0])


def _expression(tree: ast.expr) -> Expr:
    names = frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return Expr(ast.unparse(tree), tree, names)


def as_tree(node: Node) -> ast.expr:
    """A simple value as an expression of the op language."""
    args = [*map(as_tree, node.args)]
    match node.op:
        case "number":
            is_whole = float(node.value).is_integer() and abs(node.value) < 1e16
            size = ast.Constant(abs(int(node.value) if is_whole else node.value))
            return ast.UnaryOp(ast.USub(), size) if node.value < 0 else size
        case "attribute":
            return ast.Name(node.value)
        case "size":
            return node.value.tree
        case "to_float":
            return args[0]
        case "is":
            name, choice = node.value
            return ast.Compare(ast.Name(name), [ast.Eq()], [ast.Constant(choice)])
        case "where":
            return ast.IfExp(*args)
        case "logical_not":
            return ast.UnaryOp(ast.Not(), args[0])
        case "logical_and" | "logical_or":
            return ast.BoolOp(ast.And() if node.op == "logical_and" else ast.Or(), args)
    if node.op in _RELATIONS:
        return ast.Compare(args[0], [_RELATIONS[node.op]()], [args[1]])
    return ast.BinOp(args[0], _OPERATORS[node.op](), args[1])
