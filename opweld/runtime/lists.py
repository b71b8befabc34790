"""An op that is declared with lists. Each length of those has an op of its own, which runs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any

from . import dynamo, registry
from .bounded import BoundedCache
from .composite import Composite
from .meta import Meta
from .op import Op
from .protocol import Tensor, Tensors
from .rules import common_length
from .spec import Attributes, Gradient, Mask, Saving, Wiring
from .unrolling import Unrolled, declared_name, grad_name

_MAX_LENGTHS = 256


@dataclass(eq=False, kw_only=True, repr=False)
class ListOp(Op):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_list = tuple(name in self.lists for name in self.inputs)
        self._list_inputs = [*compress(self.inputs, self._is_list)]
        self._by_length: BoundedCache[tuple[int, frozenset[str]], Op] = BoundedCache(_MAX_LENGTHS)

    def call(self, tensors: Tensors, attributes: Attributes, generator: Any = None) -> Any:
        if dynamo.is_loaded() and dynamo.is_compiling():
            return dynamo.graph.record(self, tensors, attributes, generator)
        op, tensors = self.flatten(tensors, attributes)
        return op.result(op.dispatch(tensors, attributes, generator) if op.output_names else ())

    def raw(
        self,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any = None,
        needs: Sequence[str] | None = None,
    ) -> Any:
        if dynamo.is_loaded() and dynamo.is_compiling():
            return dynamo.graph.raw(self, tensors, attributes, generator, needs)
        op, tensors = self.flatten(tensors, attributes)
        return op.raw(tensors, attributes, generator, needs) if op.output_names else op.named(())

    def flatten(self, tensors: Tensors, attributes: Attributes) -> tuple[Op, Tensors]:
        lists = zip(self._list_inputs, compress(tensors, self._is_list), strict=True)
        length = common_length(self.name, dict(lists))
        op = self.unroll(length) if length else self._inferred(tensors, attributes)
        flat: list[Tensor] = []
        for tensor, is_list in zip(tensors, self._is_list, strict=True):
            if not is_list:
                flat.append(tensor)
            else:
                assert op.unrolled is not None
                flat += [None] * op.unrolled.length if tensor is None else tensor
        return op, flat

    def _inferred(self, tensors: Tensors, attributes: Attributes) -> Op:
        """Where no list has a tensor, only InferMeta knows what the outputs are."""
        given = self.arguments(tensors, attributes)
        arrays = {
            name: x if isinstance(x, Meta) else registry.find(self.name, name, x).meta(x)
            for name, x in zip(self.inputs, tensors, strict=True)
            if name not in self.lists and x is not None
        }
        known = given | self.infer_meta(**given | arrays)._asdict()
        lists = {name: known[name] for name in self.lists}
        absent = frozenset(name for name, value in lists.items() if value is None)
        op = self.unroll(common_length(self.name, lists), absent)
        if op.output_names and not arrays:
            raise ValueError(
                f"{self.name}: its lists are empty, so no tensor tells the framework and the "
                f"device of `{op.output_names[0]}`"
            )
        return op

    def unroll(self, length: int, absent: frozenset[str] = frozenset()) -> Op:
        key = length, frozenset() if length else absent
        return self._by_length.get(key) or self._by_length.keep(key, self._unroll(*key))

    def _unroll(self, length: int, absent: frozenset[str]) -> Op:
        lists = Unrolled(self, length, absent)

        def each(table: Any, value: Callable[[Any, int], Any] = lambda same, _: same) -> Any:
            """A table by declared names, by the names of their entries."""
            return {
                entry: value(table[name], i)
                for name in table
                for i, entry in enumerate(lists.entries(name))
            }

        given = {field.name: getattr(self, field.name) for field in fields(self)}
        given |= {
            "inputs": each(self.inputs),
            **{key: lists.names(given[key]) for key in ("optional", "conditional", "intermediate")},
            "layouts": each(self.layouts),
            "inplace": each(self.inplace, lists.at),
            "shape_only": each(self.shape_only, lambda unless, i: unless and lists.at(unless, i)),
            "gradient_of": each(self.gradient_of, lambda of, i: (*(lists.at(n, i) for n in of),)),
            "unrolled": lists,
        }
        if isinstance(self.writer, ListOp):
            given["writer"] = self.writer.unroll(length, absent)
        if self.gradient:
            assert isinstance(self.gradient.op, ListOp)
            given["gradient"] = _unrolled_gradient(self.gradient, lists)
        op = (Composite if self.body else Op)(**given)
        op.wiring = _ListWiring(op, op.gradient) if op.gradient else None
        return op

    def pure_of(self, op: Op) -> Op:
        """The `pure` of one of its unrolled ops."""
        assert op.unrolled is not None and isinstance(self.pure, ListOp)
        return self.pure.unroll(*op.unrolled[1:])


def _unrolled_gradient(gradient: Gradient[Any], lists: Unrolled) -> Gradient[Op]:
    op = gradient.op.unroll(*lists[1:])
    sources, terms = dict[str, tuple[str, ...]](), {}
    for name, choices in gradient.sources.items():
        at = [tuple(op.unrolled.at(choice, i) for choice in choices) for i in range(lists.length)]
        if name in lists.op.lists:
            sources.update(zip(lists.entries(name), at, strict=True))
        elif choices[0] in gradient.op.lists:
            sources[name], terms[name] = op.unrolled.names(choices), tuple(at)
        else:
            sources[name] = choices
    return Gradient(op, lists.names(gradient.saves), sources, terms)


class _ListWiring(Wiring):
    """A list's cotangents are all there or all absent, and shared inputs sum their terms."""

    def saving(self, values: Sequence[Any]) -> Saving:
        saving, names = super().saving(values), self._op.output_names
        outputs = [x if x is None else Meta(x.shape, x.dtype) for x in values[-len(names) :]]
        lists, grad_op = [*map(declared_name, names)], self._gradient.op.declared
        required = grad_op.inputs.keys() - {*grad_op.optional}
        needed = {name for name in lists if grad_name(name) in required}

        def gather(operands: tuple[Any, ...]) -> tuple[Any, ...]:
            given = {a: b for a, b in zip(lists, operands, strict=False) if b is not None}
            filled = (
                _zeros(meta, given.get(name, next(iter(given.values()))))
                if cotangent is None and meta and (name in given or name in needed)
                else cotangent
                for name, meta, cotangent in zip(lists, outputs, operands, strict=False)
            )
            return saving.gather((*filled, *operands[len(names) :]))

        return saving._replace(gather=gather, outputs=outputs)

    def _routes(self, needs: Mask) -> tuple[Mask, Callable[[Sequence[Any], Sequence[Any]], Any]]:
        wanted, route = super()._routes(needs)
        inputs, grad_op = [*self._op.inputs], self._gradient.op
        places = {name: i for i, name in enumerate(grad_op.output_names)}
        summed = [(inputs.index(name), terms) for name, terms in self._gradient.terms.items()]

        def gradients(results: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            found = [*route(results, cotangents)]
            for i, terms in summed:
                choices = ([results[places[name]] for name in term] for term in terms)
                parts = [next((x for x in choice if x is not None), None) for choice in choices]
                found[i] = _total([x for x in parts if x is not None]) if needs[i] else None
            return tuple(found)

        return wanted, gradients


def _zeros(meta: Meta, like: Tensor) -> Tensor:
    arrays = registry.find("zeros", "like", like).primitives
    return arrays.cast(arrays.zeros(meta.shape, like), meta.dtype)


def _total(terms: Tensors) -> Tensor:
    """It is summed in float32 or float64, and rounded once."""
    if not terms:
        return None
    arrays, like = registry.find("sum", "terms", terms[0]).primitives, terms[0]
    rows = arrays.concatenate([arrays.reshape(x, (1, math.prod(x.shape))) for x in terms], 0)
    return arrays.reshape(arrays.scaled(arrays.wide_sum(rows), None, like.dtype), like.shape)
