"""Prove that an op's new shape rules and requirements accept every call that the old ones did.

The new symbols are bound to the old ones by matching each input's two shapes. An argument that is
new takes its default, as it does in every old call.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..ir.ops import Attribute, Dim, Expr, Op, Tensor
from .calls import Change, breaking, compatible, unproven
from .logic import follows
from .signatures import spellings
from .terms import Meanings, Term, Terms
from .values import Values

_Axis = tuple[Term, bool, bool]
"""A size, whether it is variadic, and whether it broadcasts."""
_Guards = set[Term]
_Claim = tuple[_Guards, Term]
"""A condition that holds wherever all of its guards do."""


def compare_rules(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    """`renamed` maps each old argument that still exists to its new name."""
    proof = _Proof(old, new, renamed)
    yield from proof.inputs()
    yield from proof.requirements()
    yield from proof.outputs()
    yield from proof.values()
    yield from proof.draws()


def never_returned(output: Tensor, old: Op, new: Op, renamed: Mapping[str, str]) -> bool:
    """Whether a new output is absent from every call that the old op accepted."""
    proof = _Proof(old, new, renamed)
    return output.when is not None and proof.now.of(output.when) == proof.terms.constant(False)


class _Proof:
    def __init__(self, old: Op, new: Op, renamed: Mapping[str, str]) -> None:
        self.old, self.new, self.renamed = old, new, renamed
        self.terms = terms = Terms()
        self.was, self.now = Meanings(terms), Meanings(terms)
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
        self._bind_enums()
        self._bind()
        self.known = [(self._guards(self.was, rule), self.was.of(rule)) for rule in old.rules]

    def _bind_enums(self) -> None:
        """An old call gives an old value, which the new op may know by another name."""
        attributes = {attribute.name: attribute for attribute in self.new.attributes}
        for before in self.old.attributes:
            after = attributes.get(self.renamed.get(before.name, ""))
            if after and before.choices and not before.is_list:
                for meanings, attribute in ((self.was, before), (self.now, after)):
                    called = spellings(attribute)
                    values = ((value, called.get(value, value)) for value in before.choices)
                    meanings.names[attribute.name] = self.terms.enum(before.name, values)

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
        known = self.known
        old_texts = [rule.text for rule in self.old.rules]
        new_texts = [rule.text for rule in self.new.rules]
        wanted = [self.now.of(rule) for rule in self.new.rules]
        for rule, goal in zip(self.new.rules, wanted, strict=True):
            text = f"the requirement `{rule}` " + (
                "reads names that have changed" if rule.text in old_texts else "is new"
            )
            if not self._follows(goal, self._guards(self.now, rule), known):
                yield unproven(text, "every old call meets it")
            elif rule.text not in old_texts and all(goal != fact for _, fact in known):
                yield compatible(f"{text}, and every old call meets it")
        for rule, (_, fact) in zip(self.old.rules, known, strict=True):
            if rule.text not in new_texts and fact not in wanted:
                yield compatible(f"the requirement `{rule}` is removed")

    def _guards(self, meanings: Meanings, rule: Expr) -> _Guards:
        """The conditions under which a rule on optional arguments is tested."""
        groups = (self.terms.join("Or", map(meanings.presence.__getitem__, g)) for g in rule.needs)
        return set(groups) - {self.terms.constant(True)}

    def _follows(self, goal: Term, guards: _Guards, known: list[_Claim]) -> bool:
        """Whether the goal holds in every old call that meets the guards."""
        facts = (fact for needs, fact in known if needs <= guards)
        return follows(self.terms, goal, [*guards, *facts])

    def draws(self) -> Iterator[Change]:
        old, new, terms = self.old.random, self.new.random, self.terms
        if new is None:
            return
        was, now = self.was.of(old) if old else terms.constant(False), self.now.of(new)
        text = f"it now draws when `{new}`"
        if not self._follows(terms.join("Or", [was, terms.apply("Not", now)]), set(), self.known):
            yield breaking(
                f"{text}, so an old call that drew nothing may need a key under JAX, and a "
                "`random_state` in `torch.ops`"
            )
        elif was != now or str(old) != str(new):
            yield compatible(f"{text}, and no old call starts to draw")

    def values(self) -> Iterator[Change]:
        values = Values(self.terms, self._signs(), self._ranks())
        known = [*self.known, *(claim for _, claim in self._evaluated(self.old, self.was, values))]
        for text, (guards, goal) in self._evaluated(self.new, self.now, values):
            if not self._follows(goal, guards, known):
                yield unproven(f"{text} may have no value", "every old call gives it one")

    def _evaluated(
        self, op: Op, meanings: Meanings, values: Values
    ) -> Iterator[tuple[str, _Claim]]:
        """All that a call works out, and the condition on which that succeeds."""
        terms = self.terms
        for name, value in op.lets:
            yield f"`{name}`, which is `{value}`,", (set(), values.exists(meanings, value))
        for rule in (*op.rules, *([op.random] if op.random else [])):
            yield f"`{rule}`", (self._guards(meanings, rule), values.exists(meanings, rule))
        for tensor in (*op.inputs, *(() if op.infer_meta else op.outputs)):
            needed = [values.exists(meanings, dim.size) for dim in tensor.dims]
            exists = meanings.presence.get(tensor.name, terms.constant(True))
            if tensor.when:
                yield f"`{tensor.when}`", (set(), values.exists(meanings, tensor.when))
                exists = meanings.of(tensor.when)
            if tensor in op.outputs:
                needed += (values.is_size(size) for size, _, _ in self._axes(meanings, tensor))
            guards = {*terms.split("And", exists)} - {terms.constant(True)}
            text = f"the shape of `{tensor.name}`, {tensor.shape_text},"
            yield text, (guards, terms.join("And", needed))

    def _signs(self) -> dict[Term, int]:
        """The old sizes and integers that are required to be at least 0, or at least 1."""
        terms = self.terms
        names = [dim.size.text for tensor in self.old.inputs for dim in tensor.dims if dim.binds]
        names += (arg.name for arg in self.old.attributes if arg.kind == "int")
        return {
            term: sign
            for term in map(self.was.names.__getitem__, names)
            for sign, relation in enumerate(("LtE", "Lt"))
            if self._follows(terms.apply(relation, terms.constant(0), term), set(), self.known)
        }

    def _ranks(self) -> dict[Term, int]:
        return {
            self.terms.atom(".shape", self.was.names[tensor.name]): sum(
                not (dim.variadic or dim.broadcast) for dim in tensor.dims
            )
            for tensor in self.old.inputs
        }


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
