"""Differentiate a graph: replay it while saving what the gradients read, and then walk it back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

from ..op import Pullback
from ..protocol import EagerPrimitives, Framework, Tensor, Tensors, section
from ..spec import Mask
from .graph import ABSENT, Graph, Step, as_bits
from .replay import Replay, checked

_Record = tuple[Step, int, Any]
"""A step that a gradient goes back through, how many tensors it saved, and what else it needs."""


class SavingReplay(Replay):
    """It runs outside the framework's autograd, and is the `Pullback` of the call."""

    def __init__(self, graph: Graph, framework: Framework, needs: Mask) -> None:
        super().__init__(graph, framework)
        self._needs = as_bits(needs)
        self._records: list[_Record] = []
        self._saved: list[Tensor] = []
        self._saved_slots: list[int] = []

    def forward(self, arguments: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], Pullback]:
        outputs, saved = self.run(arguments), self._saved
        del self._saved
        return outputs, saved, self

    def apply(self, step: Step, inputs: list[Any]) -> Tensors:
        sources, wanted = self.graph.sources, self._needs
        needs = [sources[slot] & wanted != 0 for slot in step.inputs]
        if True not in needs:
            return super().apply(step, inputs)
        saved: Sequence[Tensor] = ()
        more: Any = None
        if step.kind == "op":
            op, attributes = step.parameters
            results, saved, more = op.forward(
                self.framework, inputs[:-1], attributes, inputs[-1], ()
            )
            slots = (*step.inputs[:-1], *step.outputs)
            self._saved_slots += [slots[i] for i in more.saving.saved]
            checked(op, step, results)
        elif step.kind == "refuse_gradient":
            raise ValueError(step.parameters[0])
        else:
            results = super().apply(step, inputs)
            if step.kind == "fan_out":  # Each factor is read only for the other's gradient.
                x, weight, _ = inputs
                down, across = self.framework.strides(weight)
                saved = x if needs[1] else None, weight if needs[0] else None
                more = x.shape, down < across
                self._saved_slots += step.inputs[:2]
            elif step.kind == "all_reduce_gradient":
                more = inputs[1]
        self._saved += saved
        self._records.append((step, len(saved), more))
        return results

    def exposed(self) -> Sequence[bool]:
        return [slot in self.graph.exposed for slot in self._saved_slots]

    def backward(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> list[Tensor]:
        return self._walk(framework, saved, cotangents, needs).cotangents[1 : 1 + len(needs)]

    def exclusive(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> list[Tensor]:
        walk = self._walk(framework, saved, cotangents, needs)
        return [
            each if each is None or slot in walk.owned else framework.copy(each)
            for slot, each in enumerate(walk.cotangents[1 : 1 + len(needs)], 1)
        ]

    def _walk(
        self, framework: Framework, saved: list[Tensor], cotangents: Tensors, needs: Mask
    ) -> _ReversePass:
        walk = _ReversePass(self.graph, framework, as_bits(needs))
        for slot, each in zip(self.graph.results, cotangents, strict=True):
            walk.add(slot, each, owned=False)
        for step, count, more in reversed(self._records):
            start = len(saved) - count
            walk.pull_back(step, saved[start:], more)
            del saved[start:]
        return walk


class _ReversePass:
    def __init__(self, graph: Graph, framework: Framework, needs: int) -> None:
        self._framework, self._arrays = framework, cast(EagerPrimitives, framework.primitives)
        self._needed = [sources & needs != 0 for sources in graph.sources]
        self.cotangents: list[Tensor] = [None] * len(graph.sources)
        self.owned: set[int] = set()
        """The slots whose cotangent shares memory with nothing else, and so may be written to."""

    def add(self, slot: int, cotangent: Tensor, owned: bool = True) -> None:
        if cotangent is None or not self._needed[slot]:
            return
        if (earlier := self.cotangents[slot]) is not None:
            cotangent, owned = self._arrays.add(earlier, cotangent), True
        self.cotangents[slot] = cotangent
        if owned:
            self.owned.add(slot)

    def pull_back(self, step: Step, saved: list[Tensor], more: Any) -> None:
        arrays, arriving, given = self._arrays, [], None
        for slot in step.outputs:
            arriving.append(each := self.cotangents[slot])
            self.cotangents[slot] = None
            given = given if each is None else each
        if given is None:
            return
        first, owned = step.inputs[0], step.outputs[0] in self.owned
        match step.kind:
            case "op":
                needs = tuple([self._needed[slot] for slot in step.inputs[:-1]])
                gradients = more.backward(self._framework, saved, arriving, needs)
                identities = [*map(id, arriving), *map(id, gradients)]
                for slot, each in zip(step.inputs, gradients, strict=False):
                    self.add(slot, each, identities.count(id(each)) == 1)
            case "reshape":
                self.add(first, arrays.reshape(given, step.parameters[1]), owned)
            case "permute":
                self.add(first, arrays.permute(given, step.parameters[1]), owned)
            case "fan_out":
                self._product(step, saved, arriving, given, *more)
            case "cast":
                self.add(first, arrays.cast(given, step.parameters[1]))
            case "split":
                parts = [arrays.zeros(given.shape, given) if g is None else g for g in arriving]
                self.add(first, arrays.concatenate(parts, step.parameters[0]))
            case "concatenate":
                axis, sizes = step.parameters
                spans = pairwise(accumulate(sizes, initial=0))
                for slot, (start, stop) in zip(step.inputs, spans, strict=True):
                    self.add(slot, section(given, axis, start, stop), owned)
            case "all_reduce_gradient":
                self.add(first, arrays.all_reduce(given, more))
            case _:
                self.add(first, given, owned)

    def _product(
        self,
        step: Step,
        saved: list[Tensor],
        arriving: list[Tensor],
        like: Tensor,
        shape: tuple[int, ...],
        by_columns: bool,
    ) -> None:
        """The parts' cotangents are never joined: each fills a slice of the weight's gradient."""
        arrays, (x, weight), (x_slot, weight_slot, bias_slot) = self._arrays, saved, step.inputs
        depth, width = shape[-1], like.shape[-1]
        total = width * len(arriving)
        parts = [
            (arrays.rows(each), i * width, (i + 1) * width)
            for i, each in enumerate(arriving)
            if each is not None
        ]
        allocate = arrays.empty if len(parts) == len(arriving) else arrays.zeros

        def columns(matrix: Tensor, start: int, stop: int) -> Tensor:
            return matrix if len(arriving) == 1 else matrix[:, start:stop]

        if self._needed[x_slot]:
            # The product's epilogue adds to what a skip connection has left, if that is ours.
            earlier = self.cotangents[x_slot]
            adds = x_slot in self.owned and arrays.is_contiguous(earlier)
            x_grad = earlier if adds else arrays.empty(shape, like)
            rows = arrays.rows(x_grad)
            for i, (grad, start, stop) in enumerate(parts):
                arrays.multiply_into(rows, grad, columns(weight, start, stop).T, adds or i > 0)
            if not adds:
                self.add(x_slot, x_grad)
        if self._needed[weight_slot]:
            # It is laid out like the weight, so that undoing a transposition gives C order.
            out = allocate((total, depth), like).T if by_columns else allocate((depth, total), like)
            transposed = arrays.rows(x).T
            for grad, start, stop in parts:
                arrays.multiply_into(columns(out, start, stop), transposed, grad)
            self.add(weight_slot, out)
        if bias_slot != ABSENT and self._needed[bias_slot]:
            out = allocate((total,), like)
            for grad, start, stop in parts:
                arrays.sum_rows_into(out[start:stop], grad)
            self.add(bias_slot, out)
