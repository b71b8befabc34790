"""An op's derivatives under JAX. Reverse mode runs its gradient op, and the rest its tangents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ... import derivatives, registry
from ...checking import infer
from ...derivatives import of_some, scattered
from ...dtype_names import FLOAT_NAMES
from ...meta import Meta
from ...op import Op
from ...spec import Mask
from ...unrolling import grad_name
from . import linear
from .staging import stage, varying_alike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Point:
    """What a call's derivatives are taken at. An array that none of them reads is only a `Meta`."""

    arrays: list[Any]
    """The inputs and then the outputs, or None."""
    state: Any
    op: Op = field(metadata={"static": True})
    attributes: Any = field(metadata={"static": True})
    metas: tuple[Meta | None, ...] = field(metadata={"static": True})

    @property
    def values(self) -> list[Any]:
        return [meta if x is None else x for x, meta in zip(self.arrays, self.metas, strict=True)]

    @property
    def inputs(self) -> list[Any]:
        own = self.values[: len(self.op.inputs)]
        return [jnp.zeros(x.shape, x.dtype) if isinstance(x, Meta) else x for x in own]

    def tangents(self, inputs: Sequence[Any], directions: Sequence[Any], what: str) -> list[Any]:
        """Those of the outputs, at these inputs. None is no direction, and no tangent."""
        op, attributes = self.op, self.attributes
        if not op.is_smooth:
            raise derivatives.refusal(op, what)
        *arrays, state = varying_alike([*inputs, *directions, self.state])
        inputs, directions = arrays[: len(inputs)], arrays[len(inputs) :]
        if op.twin:
            twin = partial(derivatives.run_twin, op, attributes=attributes, state=state)
            found = linear.push_forward(twin, inputs, directions)[1]
        else:
            framework = registry.find(op.name, "inputs", inputs[op.anchor])
            made, operands = derivatives.tangent_call(op, framework, inputs, directions)
            results = differentiate(made, varying_alike(operands), attributes, state)
            named = dict(zip(made.output_names, results, strict=True))
            found = [named.get(name) for name in op.output_names]
        moving = self.moving_outputs
        return [tangent if i in moving else None for i, tangent in enumerate(found)]

    @property
    def moving_outputs(self) -> list[int]:
        metas = zip(self.metas[len(self.op.inputs) :], self.op.public, strict=True)
        return [
            i for i, (y, shown) in enumerate(metas) if shown and y and y.dtype.name in FLOAT_NAMES
        ]

    def bend(self, directions: Sequence[Any], cotangents: Sequence[Any], at: list[int]) -> Any:
        """The gradients of the tangents along the directions, for the inputs at those positions."""
        if not at or all(direction is None for direction in directions):
            return [None] * len(at)

        def used(inputs: list[Any]) -> list[Any]:
            pairs = zip(self.tangents(inputs, directions, "second"), cotangents, strict=True)
            return [tangent for tangent, cotangent in pairs if cotangent is not None]

        inputs = varying_alike([*self.inputs, *cotangents])[: len(self.op.inputs)]
        _, pullback = jax.vjp(of_some(used, inputs, at), *(inputs[i] for i in at))
        return pullback([cotangent for cotangent in cotangents if cotangent is not None])


def _moving(tangents: Sequence[Any]) -> list[int]:
    return [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero | None)]


def _or_zeros(arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return [
        SymbolicZero(jax.typeof(y).to_tangent_aval()) if y is not None and t is None else t
        for y, t in zip(arrays, tangents, strict=True)
    ]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _call(op: Op, attributes: Any, wanted: Mask, tensors: Sequence[Any], state: Any) -> list[Any]:
    return stage(op, tensors, attributes, state, wanted, again=_call)


def _call_jvp(op: Op, attributes: Any, wanted: Mask, primals: Any, tangents: Any) -> Any:
    assert op.wiring is not None and op.gradient is not None
    (tensors, state), names, count = primals, [*op.inputs], len(op.inputs)
    outputs = _call(op, attributes, op.kept, tensors, state)
    saving = op.wiring.saving(values := (*tensors, *outputs))
    kept = {*saving.saved, *(() if saving.has_inputs or not op.is_smooth else saving.lent)}
    metas = tuple(None if x is None else Meta(x.shape, x.dtype) for x in values)
    point = _Point(
        [x if i in kept else None for i, x in enumerate(values)], state, op, attributes, metas
    )
    sources = [i for i in _moving(tangents[0]) if names[i] in op.gradient.sources]
    targets = point.moving_outputs if sources else []

    def forward(point: _Point, vectors: list[Any]) -> list[Any]:
        found = point.tangents(point.inputs, scattered(vectors, sources, count), "forward-mode")
        return [found[i] for i in targets]

    def transposed(point: _Point, vectors: list[Any]) -> list[Any]:
        # JAX would drop the rule of a bare call, when it hoists code out of a loop.
        gradients = jax.checkpoint(partial(_gradients, tuple(sources)), prevent_cse=False)
        return gradients(point, scattered(vectors, targets, len(outputs)))

    vectors, like = [tangents[0][i] for i in sources], [outputs[i] for i in targets]
    found = linear.apply(forward, transposed, point, vectors, like) if targets else []
    outputs = [y if is_wanted else None for y, is_wanted in zip(outputs, wanted, strict=True)]
    return outputs, _or_zeros(outputs, scattered(found, targets, len(outputs)))


_call.defjvp(_call_jvp, symbolic_zeros=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradients(needed: tuple[int, ...], point: _Point, cotangents: list[Any]) -> list[Any]:
    """Those of the inputs at these positions."""
    op, values = point.op, tuple(point.values)
    assert op.gradient is not None and op.wiring is not None
    # An output goes back in the order it was written in, so that XLA cancels the transposes.
    layouts = {**op.layouts, **{grad_name(name): order for name, order in op.layouts.items()}}
    saving = op.wiring.saving(values)
    operands = saving.gather((*cotangents, *saving.select(values), *saving.metas))
    wanted, route = op.wiring.routes(tuple(i in needed for i in range(len(op.inputs))))
    again = _again(op) if saving.has_inputs and not op.lists else None
    results = stage(op.gradient.op, operands, point.attributes, point.state, wanted, layouts, again)
    gradients = route(results, cotangents)
    return [gradients[i] for i in needed]


@cache
def _again(op: Op) -> Callable[..., list[Any]]:
    """`Staged.again` for the gradient op of `op`."""

    def again(grad_op: Op, attributes: Any, wanted: Mask, operands: Any, state: Any) -> list[Any]:
        given = dict(zip(grad_op.inputs, operands, strict=True))
        values = [*map(given.get, (*op.inputs, *op.output_names))]
        metas = [None if x is None else Meta(x.shape, x.dtype) for x in values[: len(op.inputs)]]
        metas += map(infer(op, metas, attributes, op.kept).outputs.get, op.output_names)
        arrays = [None if isinstance(x, Meta) else x for x in values]
        # Each result is the gradient of the first input that is present and has it.
        places = {name: i for i, name in enumerate(op.inputs)}
        owners = [
            next((places[name] for name in names if metas[places[name]]), None)
            for names in compress(grad_op.gradient_of.values(), wanted)
        ]
        needed = tuple(dict.fromkeys(i for i in owners if i is not None))
        cotangents = [given.get(grad_name(name)) for name in op.output_names]
        found = _gradients(needed, _Point(arrays, state, op, attributes, (*metas,)), cotangents)
        by_owner = (None if i is None else found[needed.index(i)] for i in owners)
        return [next(by_owner) if is_wanted else None for is_wanted in wanted]

    return again


def _gradients_jvp(needed: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    (point, cotangents), count = primals, len(primals[0].op.inputs)
    if not point.op.is_smooth:
        raise derivatives.refusal(point.op, "second")
    gradients, names = _gradients(needed, point, cotangents), [*point.op.inputs]
    present = [i for i, gradient in enumerate(gradients) if gradient is not None]
    targets, by_cotangents = [needed[i] for i in present], _moving(tangents[1])
    by_inputs = [
        i for i in _moving(tangents[0].arrays[:count]) if names[i] in point.op.gradient.sources
    ]

    def forward(constants: Any, vectors: list[Any]) -> list[Any]:
        (point, cotangents), split = constants, len(by_inputs)
        terms = [point.bend(scattered(vectors[:split], by_inputs, count), cotangents, targets)]
        if by_cotangents:
            changes = scattered(vectors[split:], by_cotangents, len(cotangents))
            terms.append(_gradients(tuple(targets), point, changes))
        parts = ([term for term in own if term is not None] for own in zip(*terms, strict=True))
        return [sum(own[1:], own[0]) if own else None for own in parts]

    def transposed(constants: Any, vectors: list[Any]) -> list[Any]:
        (point, cotangents), directions = constants, scattered(vectors, targets, count)
        found = point.tangents(point.inputs, directions, "second") if by_cotangents else []
        return [*point.bend(directions, cotangents, by_inputs), *(found[i] for i in by_cotangents)]

    vectors = [
        *(tangents[0].arrays[i] for i in by_inputs),
        *(tangents[1][i] for i in by_cotangents),
    ]
    present = present if vectors else []
    like = [gradients[i] for i in present]
    found = linear.apply(forward, transposed, primals, vectors, like) if present else []
    return gradients, _or_zeros(gradients, scattered(found, present, len(gradients)))


_gradients.defjvp(_gradients_jvp, symbolic_zeros=True)


# Outside `jit`, `shard_map` refuses symbolic zeros.
@partial(jax.jit, static_argnums=(0, 2, 3))
def _traced(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], attribute_text: str, state: Any
) -> list[Any]:
    return _call(op, attributes, op.public, tensors, state)


def differentiate(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], state: Any
) -> list[Any]:
    """The public outputs, with None for the rest."""
    return _traced(op, tuple(tensors), attributes, repr(attributes), state)
