"""A dropout's rate. It decides the mask, so every backend computes it alike, in float64."""

from __future__ import annotations

import ast

from ..ir.graph import COMPARISONS, Node, reachable
from ..ir.ops import Expr
from .parse import ARITHMETIC, RELATIONS

_MAX_NODES = 16
_LEAVES = ("number", "attribute", "flag", "is")
_ALLOWED = {*_LEAVES, "+", "-", "*", "where", "and", "or", "not", *COMPARISONS}
_OPERATORS = {symbol: kind for kind, (symbol, _) in ARITHMETIC.items()}
_RELATIONS = {symbol: kind for kind, symbol in RELATIONS.items()}


def is_rate(rate: Node) -> bool:
    nodes = reachable([rate])
    return len(nodes) <= _MAX_NODES and all(
        node.op in _ALLOWED and abs(node.value if node.op == "number" else 0) < 1e308
        for node in nodes
    )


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
    """The rate as an expression of the op's attributes."""
    args = [*map(as_tree, node.args)]
    match node.op:
        case "number":
            is_whole = node.value.is_integer() and abs(node.value) < 1e16
            size = ast.Constant(abs(int(node.value) if is_whole else node.value))
            return ast.UnaryOp(ast.USub(), size) if node.value < 0 else size
        case "attribute" | "flag":
            return ast.Name(node.value)
        case "is":
            name, choice = node.value
            return ast.Compare(ast.Name(name), [ast.Eq()], [ast.Constant(choice)])
        case "where":
            return ast.IfExp(*args)
        case "not":
            return ast.UnaryOp(ast.Not(), args[0])
        case "and" | "or":
            return ast.BoolOp(ast.And() if node.op == "and" else ast.Or(), args)
    if node.op in _RELATIONS:
        return ast.Compare(args[0], [_RELATIONS[node.op]()], [args[1]])
    return ast.BinOp(args[0], _OPERATORS[node.op](), args[1])
