"""Widths and column offsets, as linear forms that can be compared before they have values."""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

_PROOF_STEPS = 4


@dataclass(frozen=True, order=True)
class Atom:
    """A term that is not linear in anything simpler. Its text is in the op language."""

    text: str
    op: Literal["dimension", "integer", "//", "*", "min", "max"] = field(compare=False)
    args: tuple[Size, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Size:
    """A sum of atoms, each with a whole factor, and a constant."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: Size | Atom | int) -> Size:
        if isinstance(value, Size):
            return value
        return Size(((value, 1),)) if isinstance(value, Atom) else Size((), value)

    def __add__(self, other: Size | int) -> Size:
        other, factors = Size.of(other), Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = tuple(sorted(term for term in factors.items() if term[1]))
        return Size(terms, self.constant + other.constant)

    def __sub__(self, other: Size | int) -> Size:
        return self + Size.of(other) * -1

    def __mul__(self, other: Size | int) -> Size:
        if (other := Size.of(other)).terms:
            if not self.terms:
                return other * self
            return Size.of(Atom(f"({self.factor} * {other.factor})", "*", (self, other)))
        terms = tuple((atom, k * other.constant) for atom, k in self.terms if other.constant)
        return Size(terms, self.constant * other.constant)

    def __floordiv__(self, other: Size | int) -> Size:
        other = Size.of(other)
        divisor = 0 if other.terms else other.constant
        if divisor and all(k % divisor == 0 for _, k in self.terms):
            terms = tuple((atom, k // divisor) for atom, k in self.terms)
            return Size(terms, self.constant // divisor)
        return Size.of(Atom(f"({self.factor} // {other.factor})", "//", (self, other)))

    def __mod__(self, other: Size | int) -> Size:
        return self - self // other * other

    def cdiv(self, divisor: int) -> Size:
        return (self + (divisor - 1)) // divisor

    @property
    def factor(self) -> str:
        return f"({self})"

    @property
    def tree(self) -> ast.expr:
        parts = [
            (k, atom.text if abs(k) == 1 else f"{abs(k)} * {atom.text}") for atom, k in self.terms
        ]
        if self.constant or not parts:
            parts.append((self.constant, str(abs(self.constant))))
        parts.sort(key=lambda part: part[0] < 0)
        text = " ".join(f"{'-' if k < 0 else '+'} {part}" for k, part in parts)
        return ast.parse(text.removeprefix("+ "), mode="eval").body

    def __str__(self) -> str:
        return ast.unparse(self.tree)


ZERO = Size()


class Facts:
    """What is known of an op's sizes. An answer of False only means that no proof was found."""

    def __init__(self, names: Mapping[str, Size]) -> None:
        self.names = dict(names)
        """The dimensions, integer attributes and `let`s that every call has."""
        self._known: list[Size] = []
        self._simplest: dict[Size, Size] = {}

    def read(self, tree: ast.expr) -> Size:
        """A checked integer expression of the op language."""
        match tree:
            case ast.Constant(int() as number):
                return Size.of(number)
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self.read(operand) * -1
            case ast.BinOp(left, op, right) if type(op) in _METHODS:
                return getattr(self.read(left), _METHODS[type(op)])(self.read(right))
        return Size.of(Atom(f"({ast.unparse(tree)})", "integer"))

    def assume(self, size: Size) -> None:
        """That `size` is not negative."""
        self._known.append(size)

    def assume_equal(self, a: Size, b: Size) -> None:
        self._known += [a - b, b - a]

    def at_most(self, a: Size | int, b: Size | int) -> bool:
        return self._least(Size.of(b) - a, 0, _PROOF_STEPS) > -1

    def equal(self, a: Size, b: Size) -> bool:
        return a == b or (self.at_most(a, b) and self.at_most(b, a))

    def simplest(self, size: Size) -> Size:
        """A name or one of its own terms that is known to have this value, or else itself."""
        if size not in self._simplest:
            own = (Size.of(atom) for atom, _ in size.terms)
            others = (*self.names.values(), *own) if size.terms else ()
            shorter = (other for other in others if len(str(other)) < len(str(size)))
            self._simplest[size] = next((s for s in shorter if self.equal(s, size)), size)
        return self._simplest[size]

    def differ(self, a: Size, b: Size) -> bool:
        """In every call that has no empty axis."""
        return any(self._least(gap, 1, _PROOF_STEPS) > 0 for gap in (a - b, b - a))

    def minimum(self, a: Size, b: Size) -> Size:
        if (is_first := self.at_most(a, b)) or self.at_most(b, a):
            return a if is_first else b
        return Size.of(Atom(f"min({a}, {b})", "min", (a, b)))

    def maximum(self, a: Size, b: Size) -> Size:
        if (is_first := self.at_most(b, a)) or self.at_most(a, b):
            return a if is_first else b
        return Size.of(Atom(f"max({a}, {b})", "max", (a, b)))

    def bound(self, index: Size, width: Size) -> Size:
        """A slice's bound as Python reads it: from the end if negative, and never past an end."""
        if self.at_most(index, -1):
            return self.maximum(index + width, ZERO)
        if not self.at_most(0, index):
            either = Atom(f"({index + width} if {index} < 0 else {index})", "integer")
            index = self.maximum(Size.of(either), ZERO)
        return self.minimum(index, width)

    def _least(self, size: Size, smallest: int, steps: int) -> Fraction | float:
        """A lower bound, when no dimension is below `smallest`."""
        bounds = {
            atom: k * self._least_of(atom, smallest, steps) if k > 0 else -math.inf
            for atom, k in size.terms
        }
        best: Fraction | float = size.constant + sum(bounds.values())
        if best > 0 or not (steps and bounds) or (best == 0 and not smallest):
            return best
        # Cancel the worst term by subtracting something that is not negative.
        atom = min(bounds, key=lambda atom: (bounds[atom], -len(atom.text)))
        k = dict(size.terms)[atom]
        for fact in (*_facts_of(atom), *self._known):
            if (share := dict(fact.terms).get(atom, 0)) * k > 0:
                rest = self._least(size * abs(share) - fact * abs(k), smallest, steps - 1)
                best = max(best, rest if rest == -math.inf else Fraction(rest) / abs(share))
        return best

    def _least_of(self, atom: Atom, smallest: int, steps: int) -> Fraction | float:
        if atom.op in ("dimension", "integer"):
            return smallest if atom.op == "dimension" else -math.inf
        found = (self._least(arg, smallest, min(1, steps // 2)) for arg in atom.args)
        a, b = (least if least == -math.inf else math.ceil(least) for least in found)
        if atom.op in ("min", "max"):
            return min(a, b) if atom.op == "min" else max(a, b)
        if min(a, b) < 0:
            return -math.inf
        return a * b if atom.op == "*" else 0 if atom.args[1].terms or not b else a // b


_METHODS = {
    ast.Add: "__add__",
    ast.Sub: "__sub__",
    ast.Mult: "__mul__",
    ast.FloorDiv: "__floordiv__",
    ast.Mod: "__mod__",
}


def _facts_of(atom: Atom) -> Iterator[Size]:
    """Sizes that are not negative, by the atom's own meaning."""
    own = Size.of(atom)
    if atom.op == "min":
        yield from (arg - own for arg in atom.args)
    elif atom.op == "max":
        yield from (own - arg for arg in atom.args)
    elif atom.op == "//" and not atom.args[1].terms and (divisor := atom.args[1].constant) > 0:
        remainder = atom.args[0] - own * divisor
        yield from (remainder, Size.of(divisor - 1) - remainder)
