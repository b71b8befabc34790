"""An op whose body is a Python function over other ops and `opweld.primitives`.

The body is traced once for each signature, and a call replays that graph.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .checking import check_inputs
from .families import metas_of
from .op import Bound, Op, Pullback
from .protocol import Framework, Layout, Tensor, Tensors
from .spec import Attributes, Mask, selector
from .tracing.graph import as_bits
from .tracing.reverse import SavedReplay
from .tracing.tracer import TracedCall, trace
from .writing import Targets

_SYMBOLIC = object()


@dataclass(eq=False, kw_only=True, repr=False)
class Composite(Op):
    def __post_init__(self) -> None:
        super().__post_init__()
        # A body may branch on any attribute. Floats are keyed by their bits, which tell 0 from -0.
        floats = self.positions(lambda name, _: name not in self.structural)
        self._floats, self._pack = selector(tuple(floats)), struct.Struct(f"{len(floats)}d").pack
        self._groups = selector(tuple(self.groups))
        apart = {*floats, *self.integers, *self.groups}
        self._flags = selector(tuple(i for i in range(len(self.attributes)) if i not in apart))

    def run(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        wanted: Mask,
    ) -> list[Tensor]:
        needs = framework.needs_gradient(tensors)
        graph, arguments = self.bind(framework, tensors, attributes, generator, needs)
        if not (self.writes and framework.is_mutable):
            return graph.program.run(framework, graph.parameters, arguments)
        targets = Targets(self, framework, tensors)
        targets.check(tensors)
        outputs = graph.program.run(framework, graph.parameters, arguments)
        return targets.write_back(tensors, outputs)

    def forward(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        needs: Mask,
    ) -> tuple[list[Tensor], Tensors, Pullback]:
        graph, arguments = self.bind(framework, tensors, attributes, generator, needs)
        return replay_saving(graph, framework, arguments, as_bits(needs))

    def bind(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        needs: Mask,
    ) -> tuple[TracedCall, list[Any]]:
        """A call's graph, and its arguments: the tensors, the groups and the random state."""
        attributes, draws = self.check_attributes(*attributes)
        graph = self.graph(framework, tensors, attributes, needs)
        groups, state = self._groups(attributes), None
        if draws or generator is not None:
            state = self.random_state(framework, draws, generator, tensors)
        for group in groups if draws else ():
            if group is not None:
                like = tensors[self.anchor]
                state = framework.primitives.agreed_state(self.name, state, group, like)
        return graph, [*tensors, *groups, state]

    def graph(
        self, framework: Framework, tensors: Tensors, attributes: Attributes, needs: Mask
    ) -> TracedCall:
        """The trace of a call whose attributes are cast."""
        arrays, groups = framework.primitives, []
        for i in self.groups:
            if (group := attributes[i]) is not None:
                arrays.check_group(self.name, [*self.attributes][i], group)
                group = arrays.group_signature(group) or _SYMBOLIC
            groups.append(group)
        # Only an array that needs no gradient can use an epilogue.
        epilogues = arrays.epilogues(tensors) if False in needs else frozenset()
        integers = self._integers(attributes)
        if _SYMBOLIC in groups or framework.is_symbolic(tensors):
            metas = check_inputs(self, framework, tensors)
            return trace(self, metas, attributes, arrays, epilogues, as_bits(needs))
        floats = self._pack(*self._floats(attributes))
        flags = framework, needs, epilogues, floats, self._flags(attributes), *groups, integers
        return self.lookup(flags, tensors, attributes)[0].run

    def _resolve(
        self, signature: tuple[Any, ...], tensors: Tensors, attributes: Attributes
    ) -> Bound:
        (*flags, integers), _, *described = signature
        framework, needs, epilogues, *_ = flags
        # The trace depends on neither strides nor alignment. The inner ops see to those.
        layouts = [layout and (layout[0], (), layout[2], *layout[4:]) for layout in described]
        family, sizes = self.families.find(tuple(flags), layouts, integers)
        if graph := family.bind(sizes):
            return self.rebound.keep(signature, Bound(graph))

        def build(layouts: Sequence[Layout | None], integers: Sequence[int]) -> TracedCall:
            given = self.with_integers(attributes, integers)
            return trace(
                self, metas_of(layouts), given, framework.primitives, epilogues, as_bits(needs)
            )

        check_inputs(self, framework, tensors)
        return self.planned.keep(signature, Bound(family.build(build, layouts, integers)))


def replay_saving(
    graph: TracedCall, framework: Framework, arguments: Sequence[Any], needs: int
) -> tuple[list[Tensor], Tensors, Pullback]:
    program, parameters, _ = graph
    outputs, saved, notes = program.saving(needs)(framework, parameters, arguments)
    return outputs, saved, SavedReplay(program, parameters, needs, notes)
