"""Prove that an op's new shape rules and requirements accept every call that the old ones did.

The new symbols are bound to the old ones by matching each input's two shapes. An argument that is
new takes its default, as it does in every old call.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..ir.ops import Attribute, Dim, Expr, Op, Tensor
from .calls import Change, breaking, compatible, unproven
from .terms import Meanings, Term, Terms

_Axis = tuple[Term, bool, bool]
"""A size, whether it is variadic, and whether it broadcasts."""

_MAX_PROOF_STEPS = 20_000


def compare_rules(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    """`renamed` maps each old argument that still exists to its new name."""
    proof = _Proof(old, new, renamed)
    yield from proof.inputs()
    yield from proof.requirements()
    yield from proof.outputs()


def never_returned(output: Tensor, old: Op, new: Op, renamed: Mapping[str, str]) -> bool:
    """Whether a new output is absent from every call that the old op accepted."""
    proof = _Proof(old, new, renamed)
    return output.when is not None and proof.now.of(output.when) == proof.terms.constant(False)


class _Proof:
    def __init__(self, old: Op, new: Op, renamed: Mapping[str, str]) -> None:
        self.old, self.new, self.renamed = old, new, renamed
        self.terms = terms = Terms()
        self.was, self.now = Meanings(terms), Meanings(terms)
        self.steps = 0
        for arg in new.args:
            default = arg.default if isinstance(arg, Attribute) else None
            self.now.names[arg.name] = terms.constant(default)
            self.now.presence[arg.name] = terms.constant(default is not None)
        for arg in old.args:
            given = terms.atom("present", arg.name) if arg.optional else terms.constant(True)
            for meanings, name in ((self.was, arg.name), (self.now, renamed.get(arg.name, ""))):
                meanings.names[name] = terms.atom("argument", arg.name)
                meanings.presence[name] = given
        tensors = {tensor.name: tensor for tensor in new.inputs}
        self.pairs = [
            (tensor, tensors[renamed[tensor.name]])
            for tensor in sorted(old.inputs, key=lambda tensor: tensor.optional)
            if renamed.get(tensor.name) in tensors
        ]
        self._bind()

    def _bind(self) -> None:
        terms = self.terms
        for tensor in self.old.inputs:
            self.was.names.setdefault(tensor.dtype.name, terms.atom("dtype", tensor.dtype.name))
            for dim in tensor.dims:
                if dim.binds:
                    self.was.names[dim.size.text] = terms.atom("symbol", dim.size.text)
        for name, value in self.old.lets:
            self.was.names[name] = self.was.of(value)
        for before, after in self.pairs:
            if not (before.dtype.literal or before.dtype.accumulator or after.dtype.accumulator):
                self.now.names.setdefault(after.dtype.name, self.was.names[before.dtype.name])
            for dim, axes in _align(after.dims, self._axes(self.was, before)):
                if dim.binds and not any(broadcast for _, _, broadcast in axes):
                    shape = terms.shape(axis[:2] for axis in axes) if dim.variadic else axes[0][0]
                    self.now.names.setdefault(dim.size.text, shape)
        for name, value in self.new.lets:
            self.now.names[name] = self.now.of(value)

    def _axes(self, meanings: Meanings, tensor: Tensor) -> list[_Axis]:
        return [
            (size, variadic, dim.broadcast)
            for dim in tensor.dims
            for size, variadic in self.terms.axes(meanings.of(dim.size), dim.variadic)
        ]

    def inputs(self) -> Iterator[Change]:
        for before, after in self.pairs:
            was, now = self._axes(self.was, before), self._axes(self.now, after)
            extra = len(now) - len(was)  # Leading axes that broadcast may be missing.
            fits = (
                extra >= 0
                and all(broadcast for _, _, broadcast in now[:extra])
                and all(
                    a[:2] == b[:2] and a[2] <= b[2] for a, b in zip(was, now[extra:], strict=True)
                )
            )
            text = _shape_change(before, after)
            if not fits and not self._takes_any_shape(after):
                yield unproven(text, "it is no narrower")
            elif before.shape_text != after.shape_text:
                yield compatible(f"{text}, which is no narrower")

    def _takes_any_shape(self, tensor: Tensor) -> bool:
        """`T[*X]`, where no other input has `X`."""
        if [(dim.binds, dim.variadic) for dim in tensor.dims] != [(True, True)]:
            return False
        others = (
            dim for operand in self.new.inputs if operand is not tensor for dim in operand.dims
        )
        return not any(tensor.dims[0].size.text in dim.size.names for dim in others)

    def outputs(self) -> Iterator[Change]:
        outputs = {output.name: output for output in self.new.outputs}
        for before in self.old.outputs:
            if (after := outputs.get(before.name)) is None:
                continue
            if "[...]" in (before.shape_text, after.shape_text):
                same = before.shape_text == after.shape_text
            else:
                same = self._axes(self.was, before) == self._axes(self.now, after)
            if not same:
                yield unproven(_shape_change(before, after), "it is the same")
            if self._existence(self.was, before) != self._existence(self.now, after):
                was, now = _when(before), _when(after)
                yield breaking(f"the output `{before.name}` was returned {was}, and is now {now}")

    def _existence(self, meanings: Meanings, output: Tensor) -> Term:
        if output.when:
            return meanings.of(output.when)
        return self.terms.atom("maybe") if output.optional else self.terms.constant(True)

    def requirements(self) -> Iterator[Change]:
        terms = self.terms
        known = [(self._guards(self.was, r), self.was.of(r)) for r in self.old.rules]
        old_texts = [rule.text for rule in self.old.rules]
        new_texts = [rule.text for rule in self.new.rules]
        wanted = [self.now.of(rule) for rule in self.new.rules]
        for rule, goal in zip(self.new.rules, wanted, strict=True):
            guards = self._guards(self.now, rule)
            facts = [fact for needs, fact in known if needs <= guards]
            text = f"the requirement `{rule}` " + (
                "reads names that have changed" if rule.text in old_texts else "is new"
            )
            if terms.constant(False) not in guards and not self._follows(goal, facts):
                yield unproven(text, "every old call meets it")
            elif rule.text not in old_texts and all(goal != fact for _, fact in known):
                yield compatible(f"{text}, and every old call meets it")
        for rule, (_, fact) in zip(self.old.rules, known, strict=True):
            if rule.text not in new_texts and fact not in wanted:
                yield compatible(f"the requirement `{rule}` is removed")

    def _guards(self, meanings: Meanings, rule: Expr) -> set[Term]:
        """The conditions under which a rule on optional arguments is tested."""
        groups = (self.terms.join("Or", map(meanings.presence.__getitem__, g)) for g in rule.needs)
        return set(groups) - {self.terms.constant(True)}

    def _follows(self, goal: Term, facts: list[Term]) -> bool:
        self.steps = 0
        return self._implies(self.terms.join("And", facts), goal, 0)

    def _implies(self, fact: Term, goal: Term, depth: int) -> bool:
        terms = self.terms
        self.steps += 1
        if goal in (fact, terms.constant(True)):
            return True
        if self.steps > _MAX_PROOF_STEPS or depth > 64:
            return False
        depth += 1
        if len(goals := terms.split("And", goal)) > 1:
            return all(self._implies(fact, goal, depth) for goal in goals)
        if len(cases := terms.split("Or", fact)) > 1:
            return all(self._implies(case, goal, depth) for case in cases)
        ways, facts = terms.split("Or", goal), terms.split("And", fact)
        if len(ways) > 1 and any(self._implies(fact, way, depth) for way in ways):
            return True
        if len(facts) > 1:
            return any(self._implies(fact, goal, depth) for fact in facts)
        return self._is_weaker(fact, goal)

    def _is_weaker(self, fact: Term, goal: Term) -> bool:
        """For two comparisons: a looser bound, or a smaller divisor."""
        if (given := self._divisor(fact)) and (needed := self._divisor(goal)):
            return given[0] == needed[0] and given[1] % needed[1] == 0
        (relation, *known), (wanted, *sides) = self.terms.parts(fact), self.terms.parts(goal)
        if relation not in ("Lt", "LtE", "Eq") or wanted not in ("Lt", "LtE"):
            return False
        for low, high in [known, known[::-1]] if relation == "Eq" else [known]:
            gaps = [self._gap(sides[0], low), self._gap(high, sides[1])]
            if min(gaps) >= 0 and (wanted == "LtE" or relation == "Lt" or max(gaps) > 0):
                return True
        return False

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


def _align(dims: tuple[Dim, ...], axes: list[_Axis]) -> Iterator[tuple[Dim, list[_Axis]]]:
    """Each new dimension, with the old axes that it would meet. Nothing if that is not fixed."""
    stars = [i for i, dim in enumerate(dims) if dim.variadic]
    spare = len(axes) - len(dims)
    if len(stars) > 1 or spare < -len(stars) or (spare and not stars):
        return
    position = 0
    for dim in dims:
        taken = axes[position : position + 1 + spare * dim.variadic]
        position += len(taken)
        if dim.variadic or not taken[0][1]:
            yield dim, taken


def _shape_change(before: Tensor, after: Tensor) -> str:
    if before.shape_text == after.shape_text:
        return f"the shape of `{before.name}`, {before.shape_text}, reads names that have changed"
    return f"the shape of `{before.name}` was {before.shape_text} and is {after.shape_text}"


def _when(output: Tensor) -> str:
    return f"when `{output.when}`" if output.when else "sometimes" if output.optional else "always"
