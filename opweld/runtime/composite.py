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
from .op import Op, Pullback, getter
from .protocol import Framework, Layout, Tensor, Tensors
from .spec import Attributes, Mask
from .tracing.graph import Graph, as_bits
from .tracing.replay import Replay
from .tracing.reverse import SavingReplay
from .tracing.tracer import trace


@dataclass(eq=False, kw_only=True, repr=False)
class Composite(Op):
    def __post_init__(self) -> None:
        super().__post_init__()
        # A body may branch on any attribute. Floats are keyed by their bits, which tell 0 from -0.
        self._floats = self.positions(lambda name, _: name not in self.structural)
        self._pack_floats = struct.Struct(f"{len(self._floats)}d").pack
        keyed = {*self._floats, *self.integers, *self.groups}
        self._flags = getter([i for i in range(len(self.attributes)) if i not in keyed])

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
        return Replay(graph, framework).run(arguments)

    def forward(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        needs: Mask,
    ) -> tuple[list[Tensor], list[Tensor], Pullback]:
        graph, arguments = self.bind(framework, tensors, attributes, generator, needs)
        return SavingReplay(graph, framework, needs).forward(arguments)

    def bind(
        self,
        framework: Framework,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
        needs: Mask,
    ) -> tuple[Graph, list[Any]]:
        """A call's graph, and its arguments: the tensors, the groups and the random state."""
        attributes, draws = self.check_attributes(*attributes)
        graph = self.graph(framework, tensors, attributes, needs)
        groups, state = [attributes[i] for i in self.groups], None
        if draws:  # This comes last, so that a call that is refused consumes nothing.
            state = framework.random_state(self, generator, tensors)
            for group in groups:
                if group is not None:
                    like = tensors[self.anchor]
                    state = framework.primitives.agreed_state(self.name, state, group, like)
        elif generator is not None:
            framework.check_generator(self, generator)
        return graph, [*tensors, *groups, state]

    def graph(
        self, framework: Framework, tensors: Tensors, attributes: Attributes, needs: Mask
    ) -> Graph:
        """The trace of a call whose attributes are cast."""
        arrays, groups = framework.primitives, []
        is_symbolic = False
        for i in self.groups:
            if (group := attributes[i]) is not None:
                arrays.check_group(self.name, [*self.attributes][i], group)
                is_symbolic |= (group := arrays.group_signature(group)) is None
            groups.append(group)
        layouts: list[Layout | None] = []
        for each in tensors:
            if each is None:
                layouts.append(None)
            elif isinstance(each, framework.array_type) and (layout := framework.signature(each)):
                layouts.append(layout)
            else:
                is_symbolic = True
        integers = [attributes[i] for i in self.integers]
        if is_symbolic or any(type(each) is not int for each in integers):
            metas = check_inputs(self, framework, tensors)
            return trace(self, metas, attributes, arrays, arrays.epilogues(tensors), as_bits(needs))

        epilogues = arrays.epilogues(tensors)
        floats = self._pack_floats(*[attributes[i] for i in self._floats])
        flags = framework, needs, epilogues, floats, self._flags(attributes), *groups
        signature = flags, *integers, *layouts
        if graph := self.planned.get(signature) or self.rebound.get(signature):
            return graph
        family, sizes = self.families.find(flags, layouts, integers)
        if graph := family.bind(sizes):
            return self.rebound.keep(signature, graph)

        def build(layouts: Sequence[Layout | None], integers: Sequence[int]) -> Graph:
            metas = metas_of(layouts)
            given = self.with_integers(attributes, integers)
            return trace(self, metas, given, arrays, epilogues, as_bits(needs))

        check_inputs(self, framework, tensors)
        return self.planned.keep(signature, family.build(build, layouts, integers))
