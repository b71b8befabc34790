"""Decide that a condition follows from others. A no means only that no proof was found."""

from __future__ import annotations

from collections.abc import Iterable

from .terms import Term, Terms

_MAX_STEPS = 20_000
_MAX_DEPTH = 64


def follows(terms: Terms, goal: Term, facts: Iterable[Term]) -> bool:
    return _Search(terms).implies(terms.join("And", facts), goal, 0)


class _Search:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.steps = 0

    def implies(self, fact: Term, goal: Term, depth: int) -> bool:
        terms = self.terms
        self.steps += 1
        facts = terms.split("And", fact)
        if goal in (*facts, terms.constant(True)) or fact == terms.constant(False):
            return True
        if self.steps > _MAX_STEPS or depth > _MAX_DEPTH:
            return False
        depth += 1
        if len(goals := terms.split("And", goal)) > 1:
            return all(self.implies(fact, goal, depth) for goal in goals)
        if len(cases := terms.split("Or", fact)) > 1:
            return all(self.implies(case, goal, depth) for case in cases)
        if len(ways := terms.split("Or", goal)) > 1:
            # One way need hold only where all the others fail.
            for way in ways:
                failed = (terms.apply("Not", other) for other in ways if other != way)
                if self.implies(terms.join("And", [fact, *failed]), way, depth):
                    return True
        if len(facts) > 1:
            return any(self.implies(fact, goal, depth) for fact in facts)
        return self._is_weaker(fact, goal)

    def _is_weaker(self, fact: Term, goal: Term) -> bool:
        """For two comparisons: a looser bound, a smaller divisor, or one that excludes another."""
        terms = self.terms
        if (given := self._divisor(fact)) and (needed := self._divisor(goal)):
            return given[0] == needed[0] and given[1] % needed[1] == 0
        (relation, *known), (wanted, *sides) = terms.parts(fact), terms.parts(goal)
        if wanted == "Not":
            return any(self._is_weaker(fact, denial) for denial in self._denials(sides[0]))
        if relation not in ("Lt", "LtE", "Eq") or wanted not in ("Lt", "LtE"):
            return False
        for low, high in [known, known[::-1]] if relation == "Eq" else [known]:
            gaps = [self._gap(sides[0], low), self._gap(high, sides[1])]
            if min(gaps) >= 0 and (wanted == "LtE" or relation == "Lt" or max(gaps) > 0):
                return True
        return False

    def _denials(self, comparison: Term) -> list[Term]:
        """The comparisons that rule this one out."""
        relation, *sides = self.terms.parts(comparison)
        if relation == "Eq":
            return [self.terms.atom("Lt", *sides), self.terms.atom("Lt", *sides[::-1])]
        opposite = {"Lt": "LtE", "LtE": "Lt"}.get(relation)
        return [self.terms.atom(opposite, *sides[::-1])] if opposite else []

    def _gap(self, low: Term, high: Term) -> int:
        """1 if `low < high`, 0 if they are equal, and -1 if neither is known."""
        a, b = self.terms.number(low), self.terms.number(high)
        return 0 if low == high else 1 if a is not None and b is not None and a < b else -1

    def _divisor(self, term: Term) -> tuple[Term, float] | None:
        """`(H, 8)` for `H % 8 == 0`."""
        kind, *sides = self.terms.parts(term)
        if kind == "Eq" and (zero := self.terms.constant(0)) in sides:
            kind, *operands = self.terms.parts(sides[sides[0] == zero])
            if kind == "Mod" and (divisor := self.terms.number(operands[1])):
                return operands[0], divisor
        return None
