"""Calls that are differentiated forwards, or more than once. The first order is still the op's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ... import derivatives
from ...op import Op
from ...protocol import State, Tensors
from ...spec import Attributes, Mask
from . import internals, library, modes, recomputing
from .arrays import ARRAYS
from .random import join_state, split_state, to_tensor
from .schema import Operands


def is_called_for(tensors: Tensors) -> bool:
    """A compiled graph is left out: another process that loads it would lack the tangents' op."""
    is_higher = internals.is_forward_mode() or internals.reverse_levels(tensors) > 1
    return is_higher and not (internals.is_recording() or internals.is_faking())


@dataclass(frozen=True)
class Call:
    """All of a call but its tensors. It is no tuple, which `torch.func` would search for those."""

    op: Op
    attributes: Attributes
    state: State
    needs: Mask = ()
    """The inputs whose gradient is asked for."""
    resumes: bool = False
    """The inputs that were not saved are zeros, so only the saved outputs tell the point."""
    known: Mapping[int, Tensor] = field(default_factory=dict)
    """Those outputs, by position."""

    def outputs(self, tensors: Tensors) -> list[Any]:
        """The public outputs and the saved ones, which every derivative can follow."""
        if self.op.twin and internals.is_forward_mode() and not self.resumes:
            return self._twin(self.state, tensors, ())
        state, words = split_state(self.state)
        apply: Any = _Outputs.apply
        return [*apply(replace(self, state=state), words, *tensors)]

    def gradients(self, tensors: Tensors, outputs: Tensors, cotangents: Tensors) -> list[Any]:
        """Those of the inputs in `needs`. Of the outputs it reads the saved ones, as constants."""
        op, count = self.op, len(tensors)
        assert op.gradient is not None
        needs = zip(op.inputs, self.needs, strict=True)
        call = replace(self, needs=tuple(n and name in op.gradient.sources for name, n in needs))
        if True not in call.needs or all(cotangent is None for cotangent in cotangents):
            return [None] * count
        given = *tensors, *(y if y is None else y.detach() for y in outputs), *cotangents
        if op.is_formula and not self.resumes:
            state, words = split_state(self.state)
            apply: Any = _Gradients.apply
            return [*apply(replace(call, state=state), words, *given)]
        return [*recomputing.call(call._twins_gradients, given, self.state, call.first_order)]

    def tangent_call(self, tensors: Tensors, tangents: Tensors) -> tuple[Call, Tensors]:
        op, operands = derivatives.tangent_call(self.op, ARRAYS, tensors, tangents)
        return Call(op, self.attributes, self.state), operands

    def like(self, other: Call, values: Tensors) -> list[Any]:
        """One value for each of its outputs, from those for the other's public ones."""
        found = dict(compress(zip(other.op.output_names, values, strict=True), other.op.public))
        return [*map(found.get, self.op.output_names)]

    def parts(self, given: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        """The inputs, the outputs and the cotangents."""
        first, second = len(self.op.inputs), -len(self.op.output_names)
        return given[:first], given[first:second], given[second:]

    def first_order(self, state: State, *given: Tensor) -> Tensors:
        op, (tensors, outputs, cotangents) = self.op, self.parts(given)
        assert op.wiring is not None and op.gradient is not None
        saving = op.wiring.saving(values := (*tensors, *outputs))
        wanted, route = op.wiring.routes(self.needs)
        results: Tensors = [None] * len(wanted)
        if True in wanted:
            operands = saving.gather((*cotangents, *saving.select(values), *saving.metas))
            results = _run(op.gradient.op, operands, self.attributes, state, wanted)
        return route(results, cotangents)

    def _twin(self, state: State, tensors: Tensors, outputs: Tensors) -> list[Any]:
        op = self.op
        if not op.twin:
            raise derivatives.refusal(op, "second")
        assert op.gradient is not None
        named = zip(op.output_names, outputs, strict=False)
        saved = {name: y for name, y in named if name in op.gradient.saves and y is not None}
        tensors = [
            x if x is None or name in op.gradient.sources else x.detach()
            for name, x in zip(op.inputs, tensors, strict=True)
        ]
        with internals.without_autocast():
            return derivatives.run_twin(
                op, tensors, self.attributes, state, saved if self.resumes else None
            )

    def _twins_gradients(self, state: State, *given: Tensor) -> Tensors:
        tensors, outputs, cotangents = self.parts(given)
        needed = [*compress(range(len(tensors)), self.needs)]
        found = recomputing.pull_back(
            lambda *tensors: self._twin(state, tensors, outputs), needed, tensors, cotangents
        )
        return derivatives.scattered(found, needed, len(tensors))


def _run(op: Op, tensors: Tensors, attributes: Attributes, state: State, wanted: Mask) -> Tensors:
    with internals.without_autocast():
        if not modes.needs_dispatcher(tensors):
            return op.run(ARRAYS, with_memory(tensors), attributes, state, wanted)
        words = None if state is None else to_tensor(state, "cpu")
        call = Operands(op, tensors, attributes, words, wanted if op.gradient_of else None)
        return library.register(op).saving(call)


def with_memory(tensors: Tensors) -> list[Any]:
    return [
        torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        if isinstance(x, Tensor) and internals.is_lazy_zero(x)
        else x
        for x in tensors
    ]


def _is_differentiable(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.itemsize > 1


def _saved(ctx: Any) -> tuple[Call, Tensors]:
    words, *tensors = ctx.saved_tensors
    return replace(ctx.call, state=join_state(ctx.call.state, words)), tensors


def _save(ctx: Any, call: Call, *tensors: Tensor | None) -> None:
    ctx.call = call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


class _Outputs(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, words: Tensor | None, *tensors: Tensor) -> tuple[Any, ...]:
        state = join_state(call.state, words)
        outputs = _run(call.op, tensors, call.attributes, state, call.op.kept)
        return tuple(
            call.known[i].detach() if i in call.known else y for i, y in enumerate(outputs)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        op = inputs[0].op
        ctx.moves = [
            shown and _is_differentiable(y) for shown, y in zip(op.public, output, strict=True)
        ]
        constant = (y for y, moves in zip(output, ctx.moves, strict=True) if not moves)
        ctx.mark_non_differentiable(*(y for y in constant if y is not None))
        named = zip(op.output_names, output, strict=True)
        is_whole = bool(op.lists)  # A list's cotangents are filled in from its outputs' shapes.
        _save(
            ctx,
            *inputs,
            *(y if is_whole or name in op.gradient.saves else None for name, y in named),
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        (call, given), count = _saved(ctx), len(ctx.call.op.inputs)
        call = replace(call, needs=tuple(ctx.needs_input_grad[2:]))
        return None, None, *call.gradients(given[:count], given[count:], cotangents)

    @staticmethod
    def jvp(ctx: Any, _call: None, _words: None, *tangents: Tensor) -> Any:
        call, given = _saved(ctx)
        if not call.op.is_formula:
            raise derivatives.refusal(call.op, "forward-mode")
        tangent, operands = call.tangent_call(given[: len(tangents)], tangents)
        found = call.like(tangent, tangent.outputs(operands))
        return tuple(y if moves else None for y, moves in zip(found, ctx.moves, strict=True))


class _Gradients(torch.autograd.Function):
    """A formula's. `runtime/derivatives.py` says why its tangents give all that this needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: Call, words: Tensor | None, *given: Tensor) -> tuple[Any, ...]:
        found = call.first_order(join_state(call.state, words), *given)
        return tuple(recomputing.unshared(found, given))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save(ctx, *inputs)
        ctx.present = [gradient is not None for gradient in output]

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> tuple[Any, ...]:
        call, given = _saved(ctx)
        if all(direction is None for direction in directions):
            return (None,) * (2 + len(given))
        needs, unused, wanted = call.parts(ctx.needs_input_grad[2:])
        tangents, by_inputs = _second_order(call, given, directions, needs)
        by_cotangents = [
            t if is_wanted else None for t, is_wanted in zip(tangents, wanted, strict=True)
        ]
        return None, None, *by_inputs, *[None] * len(unused), *by_cotangents

    @staticmethod
    def jvp(ctx: Any, _call: None, _words: None, *tangents: Tensor) -> Any:
        call, given = _saved(ctx)
        directions, _, cotangents = call.parts(tangents)
        terms: list[Tensors] = [call.gradients(*call.parts(given)[:2], cotangents)]
        if any(direction is not None for direction in directions):
            terms.append(_second_order(call, given, directions, call.needs)[1])
        found = []
        with internals.with_forward_ad():  # An outer level has yet to see the sums.
            for is_present, x, *own in zip(ctx.present, given, *terms, strict=False):
                parts = [part for part in own if part is not None]
                found.append(sum(parts, torch.zeros_like(x)) if is_present else None)
        return tuple(found)


def _second_order(
    call: Call, given: Tensors, directions: Tensors, needs: Any
) -> tuple[Tensors, Tensors]:
    """The tangents along the directions, and their gradient at the call's cotangents."""
    tensors, _, cotangents = call.parts(given)
    tangent, operands = call.tangent_call(tensors, directions)
    outputs = tangent.outputs(operands)
    tangent = replace(tangent, needs=(*needs, *[False] * (len(operands) - len(needs))))
    gradients = tangent.gradients(operands, outputs, tangent.like(call, cotangents))
    return call.like(tangent, outputs), gradients[: len(tensors)]
