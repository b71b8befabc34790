"""Record a composite's body as it runs, and replay it backwards: `vjp` of a composite."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .dtype_names import FLOAT_NAMES
from .meta import as_dtype
from .primitives.base import section
from .primitives.eager import EagerPrimitives
from .primitives.stand_ins import Interpreter, StandIn
from .tape import Tape

if TYPE_CHECKING:
    from .op import Op


class Node:
    """An array's place in the graph. It holds no data, so only what a step saves stays alive."""

    def __init__(self, sources: frozenset[str]) -> None:
        self.sources = sources
        """The composite's inputs that a gradient reaches from here."""


class Recorded(StandIn):
    def __init__(self, recording: Recording, array: Any, sources: frozenset[str]) -> None:
        super().__init__(recording, array.shape, array.dtype)
        self.array = array
        is_float = recording.dtype_name(array) in FLOAT_NAMES
        self.node = Node(sources if is_float else frozenset())


_Backward = Callable[[list[Any], list[bool]], Sequence[Any]]
"""From a gradient or None for each output, and whether each input needs one, to theirs."""


class _Step(NamedTuple):
    inputs: list[Node | None]
    outputs: list[Node | None]
    backward: _Backward


class Recording(Interpreter):
    def __init__(self, arrays: EagerPrimitives) -> None:
        self._arrays = arrays
        self._steps: list[_Step] = []

    def input(self, name: str, array: Any) -> Recorded:
        return Recorded(self, self._arrays.detach(array), frozenset([name]))

    def gradients(
        self, given: Sequence[tuple[Node, Any]], needs: Collection[str]
    ) -> dict[Node, Any]:
        """From the gradients of some results, those of the inputs in `needs` that they reach."""
        grads: dict[Node | None, Any] = {}

        def add(node: Node | None, grad: Any) -> None:
            grads[node] = self._arrays.add(grads[node], grad) if node in grads else grad

        def replay(inputs: list[Node | None], outputs: list[Node | None], back: _Backward) -> None:
            arriving = [grads.pop(each, None) for each in outputs]
            needed = [each is not None and not each.sources.isdisjoint(needs) for each in inputs]
            if any(needed) and any(each is not None for each in arriving):
                for node, wanted, grad in zip(inputs, needed, back(arriving, needed), strict=True):
                    if wanted and grad is not None:
                        add(node, grad)

        for node, grad in given:
            add(node, self._arrays.detach(grad))
        for step in reversed(self._steps):
            replay(*step)
        return {node: grad for node, grad in grads.items() if node}

    def _record(
        self, inputs: Sequence[Any], outputs: Sequence[Any], backward: _Backward
    ) -> list[Any]:
        sources = frozenset().union(*(each.node.sources for each in inputs if each is not None))
        results = [None if each is None else Recorded(self, each, sources) for each in outputs]
        self._steps.append(_Step(_nodes(inputs), _nodes(results), backward))
        return results

    def apply(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        tape = Tape(op, self._arrays.adapter, attributes)
        outputs, saved = tape.forward(_arrays(tensors), generator)

        def backward(grads: list[Any], needed: list[bool]) -> list[Any]:
            found: Mapping[str, Any] = tape.backward(
                saved, grads, list(itertools.compress(op.inputs, needed))
            )
            return [found.get(name) for name in op.inputs]

        return self._record(tensors, outputs, backward)

    def dtype_name(self, tensor: Any) -> str:
        return self._arrays.dtype_name(tensor)

    def linear(self, x: Any, weight: Any, bias: Any, activation: str) -> Any:
        return self.fan_out(x, weight, bias, activation, 1)[0][0]

    def fan_out(
        self, x: Any, weight: Any, bias: Any, activation: str, parts: int
    ) -> tuple[Sequence[Any], Any]:
        arrays = self._arrays
        a, b, c = _arrays([x, weight, bias])
        pieces, skip = arrays.fan_out(a, b, c, activation, parts)
        *results, skip = self._record(
            [x, weight, bias],
            [*pieces, skip],
            lambda grads, needed: arrays.product_gradients(a, b, grads[:-1], grads[-1], needed),
        )
        skip.node.sources = x.node.sources
        return results, skip

    def cast(self, x: Any, dtype: Any) -> Any:
        cast, before = self._arrays.cast, as_dtype(x.dtype)
        return self._record([x], [cast(x.array, dtype)], lambda grads, _: [cast(grads[0], before)])[
            0
        ]

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any:
        reshape, before = self._arrays.reshape, x.shape
        return self._record(
            [x], [reshape(x.array, shape)], lambda grads, _: [reshape(grads[0], before)]
        )[0]

    def permute(self, x: Any, axes: tuple[int, ...]) -> Any:
        permute, inverse = self._arrays.permute, tuple(map(axes.index, range(len(axes))))
        return self._record(
            [x], [permute(x.array, axes)], lambda grads, _: [permute(grads[0], inverse)]
        )[0]

    def split(self, x: Any, parts: int, axis: int) -> Sequence[Any]:
        arrays = self._arrays

        def backward(grads: list[Any], _: list[bool]) -> list[Any]:
            like = next(each for each in grads if each is not None)
            filled = [arrays.zeros(like.shape, like) if each is None else each for each in grads]
            return [arrays.concatenate(filled, axis)]

        return self._record([x], arrays.split(x.array, parts, axis), backward)

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        edges = [0, *itertools.accumulate(each.shape[axis] for each in arrays)]
        return self._record(
            arrays,
            [self._arrays.concatenate(_arrays(arrays), axis)],
            lambda grads, _: [section(grads[0], axis, *ends) for ends in itertools.pairwise(edges)],
        )[0]

    def check_group(self, op: str, name: str, group: object) -> None:
        raise TypeError(f"{op}: `{name}` must be None under opweld.vjp, got {type(group).__name__}")

    def random_state(
        self, op: Op, generator: Any, tensors: Sequence[Any], groups: Sequence[Any]
    ) -> Any:
        return self._arrays.random_state(op, generator, _arrays(tensors), groups)

    def check_generator(self, op: Op, generator: object) -> None:
        self._arrays.check_generator(op, generator)

    def fold(self, state: Any, index: int, group: Any) -> Any:
        return self._arrays.fold(state, index, group)


def _arrays(tensors: Sequence[Recorded | None]) -> list[Any]:
    return [None if each is None else each.array for each in tensors]


def _nodes(tensors: Sequence[Recorded | None]) -> list[Node | None]:
    return [None if each is None else each.node for each in tensors]
