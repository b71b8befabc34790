"""The conditions under which an expression has a value, and under which that is a size."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from ..ir.ops import Expr
from .terms import Meanings, Term, Terms

_COUNTS = ("symbol", ".shape", ".ndim", "len")


class Values:
    def __init__(self, terms: Terms, signs: Mapping[Term, int], ranks: Mapping[Term, int]) -> None:
        """`signs` has what is known of some integers, and `ranks` some shapes' fewest axes."""
        self._terms, self._given, self._ranks = terms, signs, ranks
        self._signs: list[int] = []

    def exists(self, meanings: Meanings, expr: Expr) -> Term:
        """Nothing in it divides by zero, indexes past an end or fails to broadcast."""
        return self._exists(meanings, expr.tree, expr.words)

    def is_size(self, term: Term) -> Term:
        """It is not negative, nor is any axis of it."""
        terms = self._terms
        if self._sign(term) >= 0:
            return terms.constant(True)
        return terms.apply("LtE", terms.constant(0), term)

    def _exists(self, meanings: Meanings, node: ast.expr, words: frozenset[str]) -> Term:
        terms = self._terms

        def term(node: ast.expr) -> Term:
            return meanings.term(node, words)

        def exists(node: ast.expr) -> Term:
            return self._exists(meanings, node, words)

        def unless(skipped: Term, condition: Term) -> Term:
            return terms.join("Or", [skipped, condition])

        own = terms.constant(True)
        match node:
            case ast.BoolOp(op, values):
                for value in reversed(values):
                    stops = ast.UnaryOp(ast.Not(), value) if isinstance(op, ast.And) else value
                    own = terms.join("And", [exists(value), unless(term(stops), own)])
                return own
            case ast.Compare(left, ops, others) if len(ops) > 1:
                links = zip([left, *others], ops, others, strict=False)
                pairs: list[ast.expr] = [ast.Compare(a, [op], [b]) for a, op, b in links]
                return exists(ast.BoolOp(ast.And(), pairs))
            case ast.IfExp(test, body, orelse):
                taken = unless(terms.apply("Not", term(test)), exists(body))
                return terms.join("And", [exists(test), taken, unless(term(test), exists(orelse))])
            case ast.BinOp(_, ast.Div() | ast.FloorDiv() | ast.Mod(), divisor) | ast.Call(
                ast.Name("cdiv"), [_, divisor]
            ) if self._sign(term(divisor)) < 1:
                own = terms.apply("NotEq", term(divisor), terms.constant(0))
            case ast.Subscript(shape, index) if not isinstance(index, ast.Slice):
                if not self._has_axis(term(shape), term(index)):
                    own = terms.atom("Exists", term(node))
            case ast.Call(ast.Name("broadcast")):
                own = terms.atom("Exists", term(node))
        children = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        return terms.join("And", [own, *map(exists, children)])

    def _has_axis(self, shape: Term, index: Term) -> bool:
        fixed = sum(not variadic for _, variadic in self._terms.axes(shape))
        rank, axis = self._ranks.get(shape, fixed), self._terms.number(index)
        return axis is not None and -rank <= axis < rank

    def _sign(self, term: Term) -> int:
        """1 if it is at least 1, 0 if it is at least 0, and -1 if neither is known."""
        # Operands are numbered before their term, so a long chain of `let`s needs no recursion.
        for earlier in map(Term, range(len(self._signs), term + 1)):
            self._signs.append(max(self._derived_sign(earlier), self._given.get(earlier, -1)))
        return self._signs[term]

    def _derived_sign(self, term: Term) -> int:
        kind, *operands = self._terms.parts(term)
        signs = self._signs
        if (number := self._terms.number(term)) is not None:
            return 1 if number >= 1 else 0 if number >= 0 else -1
        match kind:
            case "shape":
                return min([0, *(signs[size] for size, _ in operands[0])])
            case "Index" | "Slice" | "prod":
                return min(0, signs[operands[0]])
            case "FloorDiv" | "Mod" | "cdiv" | "broadcast":
                return min(0, *(signs[operand] for operand in operands))
            case "Mult" | "min":
                return min(signs[operand] for operand in operands)
            case "If":
                return min(signs[branch] for branch in operands[1:])
            case "max":
                return max(signs[operand] for operand in operands)
            case "Add":
                low, high = sorted(signs[operand] for operand in operands)
                return high if low >= 0 else -1
        return 0 if kind in _COUNTS else -1
