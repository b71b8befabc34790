"""An op at run time. A call finds what was bound for its signature, and runs that."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from . import dynamo, planner, registry, writing
from .bounded import BoundedCache
from .checking import check_inputs, infer
from .cpu import reference_runner
from .cuda.runner import Launches, launches_of
from .families import MAX_PLANNED, MAX_REBOUND, Families, metas_of
from .meta import Meta
from .protocol import Framework, Guard, Layout, Runner, State, Tensor, Tensors
from .registry import BY_TYPE
from .spec import NOTHING_SAVED, Attributes, Gradient, Mask, OpSpec, Saving, selector

_MAX_GUARDS = 4


class Bound:
    """All that the calls of one signature share."""

    __slots__ = ("hits", "run", "saving")

    def __init__(self, run: Any) -> None:
        self.run = run
        """An op's `Runner`, or a composite's graph."""
        self.saving: Saving | None = None
        self.hits = 0


class Pullback(Protocol):
    """What a differentiated call leaves for its gradient.

    It holds no tensors: the caller keeps the saved ones in whatever way its framework requires.
    """

    def exposed(self) -> Sequence[bool]:
        """Which of the saved tensors share memory with the call's inputs or its public outputs."""

    def backward(
        self,
        framework: Framework,
        saved: Any,
        cotangents: Tensors,
        needs: Mask,
        exclusive: bool = False,
    ) -> Tensors:
        """Each input's gradient or None, from each output's.

        A composite needs `saved` as a list, which it empties. With `exclusive`, no gradient shares
        memory with another or with a cotangent.
        """


@dataclass(eq=False, kw_only=True, repr=False)
class Op(OpSpec):
    gradient: Gradient[Op] | None = None
    writer: Op | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        structural = self.positions(lambda name, _: name in self.structural)
        self._structure = selector(tuple(structural))
        self._flags = selector(tuple(i for i in structural if i not in self.integers))
        self._integers = selector(tuple(self.integers))
        is_single = sum(self.public) == 1 and not self.unrolled
        self._only_output = self.public.index(True) if is_single else None
        self.guarded: tuple[tuple[Hashable, Guard, Bound], ...] = ()
        """The signatures that are met most, which are tried first."""
        self.planned: BoundedCache[Hashable, Bound] = BoundedCache(MAX_PLANNED)
        self.rebound: BoundedCache[Hashable, Bound] = BoundedCache(MAX_REBOUND)
        self.families: Families[Any] = Families()

    @cached_property
    def pure(self) -> Op:
        """The op that gives its results as new arrays, and writes to no input."""
        if not self.writes:
            return self
        return self.declared.pure_of(self) if self.unrolled else replace(self, writer=self)

    def flatten(self, tensors: Tensors, attributes: Attributes) -> tuple[Op, Tensors]:
        """The op that takes these inputs one by one, and the inputs in that form."""
        return self, tensors

    def call(self, tensors: Tensors, attributes: Attributes, generator: Any = None) -> Any:
        """The public function."""
        if dynamo.is_loaded() and dynamo.is_compiling():
            return dynamo.graph.record(self, tensors, attributes, generator)
        # This is `dispatch`, in line.
        framework = BY_TYPE.get(type(tensors[self.anchor])) or self.framework(tensors)
        if handler := framework.handler(tensors):
            outputs = handler(self, tensors, attributes, generator)
        else:
            outputs = self.run(framework, tensors, attributes, generator, self.public)
        return self.result(outputs) if self._only_output is None else outputs[self._only_output]

    def dispatch(self, tensors: Tensors, attributes: Attributes, generator: Any) -> Tensors:
        """Run a call in its framework's context. Only the public outputs need be there."""
        framework = BY_TYPE.get(type(tensors[self.anchor])) or self.framework(tensors)
        if handler := framework.handler(tensors):
            return handler(self, tensors, attributes, generator)
        return self.run(framework, tensors, attributes, generator, self.public)

    def raw(
        self,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any = None,
        needs: Sequence[str] | None = None,
    ) -> Any:
        """The function in `raw`."""
        if dynamo.is_loaded() and dynamo.is_compiling():
            return dynamo.graph.raw(self, tensors, attributes, generator, needs)
        framework = self.framework(tensors)
        with framework.scope(self, self.inputs, tensors) as tensors:
            tensors = self.operands(framework, tensors)
            wanted = self.wanted(needs)
            return self.named(self.run(framework, tensors, attributes, generator, wanted))

    def run(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        wanted: Mask,
    ) -> list[Tensor]:
        """Every output, with None for those that are not wanted."""
        attributes, draws = self.check_attributes(*attributes)
        flags = framework, wanted, draws, self._structure(attributes)
        bound, addresses = self.lookup(flags, tensors, attributes)
        state = None
        if draws or generator is not None:
            state = self.random_state(framework, draws, generator, tensors)
        return bound.run(tensors, addresses, attributes, state)

    def forward(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        needs: Mask,
    ) -> tuple[list[Tensor], Tensors, Pullback]:
        """Run a call that will be differentiated. Also gives the tensors to save."""
        attributes, draws = self.check_attributes(*attributes)
        flags = framework, self.kept, draws, self._structure(attributes)
        bound, addresses = self.lookup(flags, tensors, attributes)
        state = None
        if draws or generator is not None:
            state = self.random_state(framework, draws, generator, tensors)
        outputs = bound.run(tensors, addresses, attributes, state)
        values, saving = (*tensors, *outputs), bound.saving
        if saving is None or self.undecided:
            saving = bound.saving = self.wiring.saving(values) if self.wiring else NOTHING_SAVED
        return outputs, saving.select(values), SavedCall(self, saving, flags, attributes, state)

    def random_state(
        self, framework: Framework, draws: bool, generator: Any, tensors: Tensors
    ) -> State:
        """Ask for it last, so that a call that is refused consumes nothing."""
        if draws:
            return framework.random_state(self, generator, tensors)
        framework.check_generator(self, generator)
        return None

    def lookup(
        self, flags: tuple[Any, ...], tensors: Tensors, attributes: Attributes
    ) -> tuple[Bound, Sequence[int]]:
        """A call's `Bound`, and its arrays' addresses. `flags` start with the framework."""
        for known, guard, bound in self.guarded:
            if known == flags and (addresses := guard(tensors)):
                return bound, addresses
        framework, key = flags[0], [flags, flags[0].deterministic()]
        addresses = framework.describe(tensors, key)
        signature = tuple(key)
        found = self.rebound.get(signature) or self.planned.get(signature)
        if found is None:
            return self._resolve(signature, tensors, attributes), addresses
        found.hits += 1
        # A guard that is pushed out comes back ever more rarely, since each takes time to make.
        if found.hits > 2 and found.hits.bit_count() == 1 and (new := framework.guard(tensors)):
            self.guarded = ((flags, new, found), *self.guarded)[:_MAX_GUARDS]
        return found, addresses

    def _resolve(
        self, signature: tuple[Any, ...], tensors: Tensors, attributes: Attributes
    ) -> Bound:
        """Bind a new signature: by its family's code, or else by checking and planning it."""
        (framework, wanted, draws, _), deterministic, *layouts = signature
        integers = self._integers(attributes)
        flags = framework, wanted, draws, deterministic, self._flags(attributes)
        if runner := framework.runner(self, tensors, wanted):
            return self.planned.keep(signature, Bound(runner))
        family, sizes = self.families.find(flags, layouts, integers)
        if launches := family.bind(sizes):
            return self.rebound.keep(signature, self._bound(framework, launches[0](*launches[1:])))

        metas = check_inputs(self, framework, tensors, readable=True)
        if self.writer:
            return self.planned.keep(signature, Bound(_on_copies(self.writer, framework, wanted)))
        index = next(
            (framework.device(tensor) for tensor in tensors if framework.owns(tensor)), None
        )
        if index is None:
            checked = infer(self, metas, attributes, wanted)
            planner.check_on_cpu(self, attributes)
            reference = reference_runner(self, framework, checked)
            return self.planned.keep(signature, self._bound(framework, reference))

        def build(layouts: Sequence[Layout | None], integers: Sequence[int]) -> Launches:
            given = self.with_integers(attributes, integers)
            metas = metas_of(layouts)
            checked, gpu = infer(self, metas, given, wanted), framework.gpu(index)
            inputs = {
                name: framework.operand(layout)
                for name, layout, tensor in zip(self.inputs, layouts, tensors, strict=True)
                if layout and framework.owns(tensor)
            }
            planned = planner.plan_for(
                self, inputs, given, draws, checked, gpu.device, deterministic
            )
            return launches_of(planned, framework, index)

        # An empty array has no address, and its family would then let in others that have none.
        is_empty = any(layout and layout[3] is None for layout in layouts)
        if is_empty or self.positionwise:
            launches = build(layouts, integers)
        else:
            launches = family.build(build, layouts, integers)
        return self.planned.keep(signature, self._bound(framework, launches[0](*launches[1:])))

    def _bound(self, framework: Framework, run: Runner) -> Bound:
        return Bound(writing.in_place(self, framework, run) if self.writes else run)

    def result(self, outputs: Tensors) -> Any:
        """What the caller sees: the public outputs, and one alone not in a tuple."""
        if self.unrolled:
            return self.declared.result(self.named(outputs))
        public, keeps = self.public, self.returns_all
        shown = [x for i, x in enumerate(outputs) if public[i] and (keeps or x is not None)]
        return shown[0] if len(shown) == 1 else tuple(shown)

    def framework(self, tensors: Tensors) -> Framework:
        named = [*zip(self.inputs, tensors, strict=True)]
        given = (pair for pair in named if not isinstance(pair[1], Meta | None))
        return registry.find(self.name, *next(given, named[self.anchor]))

    def operands(self, framework: Framework, tensors: Tensors) -> list[Tensor]:
        """The tensors outside autograd, with a `Meta` for each whose data is not read."""
        writing.refuse_tracked(self, framework, tensors)
        return [
            (framework.detach if self.reads(name, tensors) else framework.meta)(tensor)
            if framework.owns(tensor)
            else tensor
            for name, tensor in zip(self.inputs, tensors, strict=True)
        ]


def _on_copies(writer: Op, framework: Framework, wanted: Mask) -> Runner:
    def run(tensors: Tensors, _: object, attributes: Attributes, state: State) -> list[Tensor]:
        copies = [*tensors]
        for i, _ in writer.aliased:
            if tensors[i] is not None:
                copies[i] = framework.copy(framework.detach(tensors[i]), "C")
        return writer.run(framework, copies, attributes, state, wanted)

    return run


@dataclass(slots=True)
class SavedCall:
    """The `Pullback` of an op that has a gradient op."""

    op: Op
    saving: Saving
    flags: tuple[Any, ...]
    attributes: Attributes
    state: State

    def exposed(self) -> Sequence[bool]:
        return self.saving.select((True,) * len(self.op.inputs) + self.op.public)

    def backward(
        self,
        framework: Framework,
        saved: Tensors,
        cotangents: Tensors,
        needs: Mask,
        exclusive: bool = False,
    ) -> Tensors:
        op, saving, attributes = self.op, self.saving, self.attributes
        if op.gradient is None or op.wiring is None:
            raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
        wanted, route = op.wiring.routes(needs)
        results: Tensors = (None,) * len(wanted)
        if True in wanted:
            operands = saving.gather((*cotangents, *saved, *saving.metas))
            flags = framework, wanted, *self.flags[2:]
            bound, addresses = op.gradient.op.lookup(flags, operands, attributes)
            results = bound.run(operands, addresses, attributes, self.state)
        gradients = route(results, cotangents)
        if not exclusive:
            return gradients
        return [
            framework.copy(gradient)
            if gradient is not None
            and any(gradient is other for other in (*cotangents, *gradients[:i]))
            else gradient
            for i, gradient in enumerate(gradients)
        ]
