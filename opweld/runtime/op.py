"""An op at run time. A call finds what was bound for its signature, and runs that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

from . import dynamo, planner, registry
from .bounded import BoundedCache
from .checking import check_inputs, infer
from .cpu import ReferenceRunner
from .cuda.runner import KernelRunner, Launches, launches_of
from .families import MAX_PLANNED, MAX_REBOUND, Families, metas_of
from .meta import Meta
from .protocol import Framework, Layout, Runner, State, Tensor, Tensors
from .spec import Attributes, Gradient, Mask, OpSpec, Saving

_HEAD = 5
"""How many items of a signature come before the layouts."""


class Bound:
    """All that the calls of one signature share."""

    __slots__ = ("run", "saving")

    def __init__(self, run: Runner) -> None:
        self.run = run
        self.saving: Saving | None = None


class Pullback(Protocol):
    """What a differentiated call leaves for its gradient.

    It holds no tensors: the caller keeps the saved ones in whatever way its framework requires.
    """

    def exposed(self) -> Sequence[bool]:
        """Which of the saved tensors share memory with the call's inputs or its public outputs."""

    def backward(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> list[Tensor]:
        """Each input's gradient or None, from each output's. It may empty `saved` as it goes."""

    def exclusive(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> list[Tensor]:
        """The same, where no gradient shares memory with another or with a cotangent."""


@dataclass(eq=False, kw_only=True, repr=False)
class Op(OpSpec):
    gradient: Gradient[Op] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        unread = (*self.optional, *self.shape_only)
        self.anchor = next((i for i, name in enumerate(self.inputs) if name not in unread), 0)
        """The input that tells the framework."""
        structural = self.positions(lambda name, _: name in self.structural)
        self._structure = getter(structural)
        self._flags = getter([i for i in structural if i not in self.integers])
        self._only_output = self.public.index(True) if sum(self.public) == 1 else None
        self.planned: BoundedCache[Hashable, Any] = BoundedCache(MAX_PLANNED)
        self.rebound: BoundedCache[Hashable, Any] = BoundedCache(MAX_REBOUND)
        self.families: Families[Any] = Families()

    def call(self, tensors: Tensors, attributes: Attributes, generator: Any = None) -> Any:
        """The public function."""
        if dynamo.is_loaded() and dynamo.is_compiling():
            return dynamo.graph.record(self, tensors, attributes, generator)
        outputs = self.dispatch(tensors, attributes, generator)
        return self.result(outputs) if self._only_output is None else outputs[self._only_output]

    def dispatch(self, tensors: Tensors, attributes: Attributes, generator: Any) -> Tensors:
        """Run a call in its framework's context. Only the public outputs need be there."""
        framework = registry.BY_TYPE.get(type(tensors[self.anchor])) or self.framework(tensors)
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
            return self.outputs(
                *self.run(framework, tensors, attributes, generator, self.wanted(needs))
            )

    def run(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        wanted: Mask,
    ) -> list[Tensor]:
        """Every output, with None for those that are not wanted."""
        bound, addresses, attributes, state = self._bind(
            framework, tensors, attributes, generator, wanted
        )
        return bound.run(tensors, addresses, attributes, state)

    def forward(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        needs: Mask,
    ) -> tuple[list[Tensor], list[Tensor], Pullback]:
        """Run a call that will be differentiated. Also gives the tensors to save."""
        bound, addresses, attributes, state = self._bind(
            framework, tensors, attributes, generator, self.kept
        )
        outputs = bound.run(tensors, addresses, attributes, state)
        values, saving = (*tensors, *outputs), bound.saving
        if saving is None or self.undecided:
            saving = bound.saving = (
                self.wiring.saving(values) if self.wiring else Saving((), (), ())
            )
        saved = [values[i] for i in saving.saved]
        return outputs, saved, SavedCall(self, saving, attributes, state)

    def _bind(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        wanted: Mask,
    ) -> tuple[Bound, list[int], Attributes, State]:
        attributes, draws = self.check_attributes(*attributes)
        key = [framework, wanted, draws, framework.deterministic(), self._structure(attributes)]
        addresses = framework.describe(tensors, key)
        signature = tuple(key)
        bound = (
            self.planned.get(signature)
            or self.rebound.get(signature)
            or self._resolve(signature, tensors, attributes)
        )
        state = None
        if draws:  # This comes last, so that a call that is refused consumes nothing.
            state = framework.random_state(self, generator, tensors)
        elif generator is not None:
            framework.check_generator(self, generator)
        return bound, addresses, attributes, state

    def _resolve(
        self, signature: tuple[Any, ...], tensors: Tensors, attributes: Attributes
    ) -> Bound:
        """Bind a new signature: by its family's code, or else by checking and planning it."""
        framework, wanted, draws, deterministic, _ = signature[:_HEAD]
        if runner := framework.runner(self, tensors, wanted):
            return self.planned.keep(signature, Bound(runner))
        layouts, integers = signature[_HEAD:], [attributes[i] for i in self.integers]
        flags = framework, wanted, draws, deterministic, self._flags(attributes)
        family, sizes = self.families.find(flags, layouts, integers)
        if launches := family.bind(sizes):
            return self.rebound.keep(signature, Bound(KernelRunner(framework, launches).run))

        metas = check_inputs(self, framework, tensors, readable=True)
        index = next((framework.device(each) for each in tensors if framework.owns(each)), None)
        if index is None:
            outputs = infer(self, metas, attributes, wanted).outputs
            planner.check_on_cpu(self, attributes)
            return self.planned.keep(
                signature, Bound(ReferenceRunner(self, framework, outputs).run)
            )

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
            return launches_of(planned, gpu, index)

        # An empty array has no address, and its family would then let in others that have none.
        is_empty = any(each and each[3] is None for each in layouts)
        launches = build(layouts, integers) if is_empty else family.build(build, layouts, integers)
        return self.planned.keep(signature, Bound(KernelRunner(framework, launches).run))

    def result(self, outputs: Tensors) -> Any:
        """What the caller sees: the public outputs that exist, and one alone not in a tuple."""
        public = self.public
        shown = [each for i, each in enumerate(outputs) if each is not None and public[i]]
        return shown[0] if len(shown) == 1 else tuple(shown)

    def framework(self, tensors: Tensors) -> Framework:
        named = [*zip(self.inputs, tensors, strict=True)]
        given = (pair for pair in named if not isinstance(pair[1], Meta | None))
        return registry.find(self.name, *next(given, named[self.anchor]))

    def operands(self, framework: Framework, tensors: Tensors) -> list[Tensor]:
        """The tensors outside autograd, with a `Meta` for each whose data is not read."""
        return [
            (framework.detach if self.reads(name, tensors) else framework.meta)(each)
            if framework.owns(each)
            else each
            for name, each in zip(self.inputs, tensors, strict=True)
        ]


def getter(positions: Sequence[int]) -> Callable[[Any], Hashable]:
    """A quick function that gives these items of a tuple, in a form that can be a key."""
    return itemgetter(*positions) if positions else len


@dataclass(slots=True)
class SavedCall:
    """The `Pullback` of an op that has a gradient op."""

    op: Op
    saving: Saving
    attributes: Attributes
    state: State

    def exposed(self) -> Sequence[bool]:
        shown = (True,) * len(self.op.inputs) + self.op.public
        return [shown[i] for i in self.saving.saved]

    def backward(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> list[Tensor]:
        op, wiring = self.op, self.op.wiring
        if op.gradient is None or wiring is None:
            raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
        operands, wanted = wiring.operands(self.saving, saved, cotangents), wiring.wanted(needs)
        results: Tensors = (None,) * len(wanted)
        if True in wanted:
            results = op.gradient.op.run(framework, operands, self.attributes, self.state, wanted)
        return wiring.gradients(results, cotangents, needs)

    def exclusive(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> list[Tensor]:
        gradients = self.backward(framework, saved, cotangents, needs)
        taken = {id(each) for each in cotangents}
        for i, each in enumerate(gradients):
            if each is not None and id(each) in taken:
                gradients[i] = framework.copy(each)
            taken.add(id(each))
        return gradients
