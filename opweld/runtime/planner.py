"""Ask an op's plan functions how to run a call, and choose among its named kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .abi import AUTO, BACKEND
from .bodies import resolve
from .checking import Checked
from .meta import Meta
from .plan import Call, Device, NeedsCopy, Operand, Plan, Unsupported, dense
from .spec import Attributes, OpSpec


class UnsupportedError(ValueError):
    """A valid call that the kernels asked for cannot serve."""


class NoKernelError(NotImplementedError):
    def __init__(self, op: str) -> None:
        super().__init__(
            f"{op}: it has a `reference` and no `kernel`, so it runs only on a CPU. Move the "
            "inputs there, or add a `kernel` to its declaration"
        )
        self.op = op


class Planned(NamedTuple):
    op: OpSpec
    call: Call
    plan: Plan
    copies: Mapping[str, tuple[int, ...]]
    """The inputs to copy first, with their new shapes."""


def plan_for(
    op: OpSpec,
    inputs: Mapping[str, Operand],
    attributes: Attributes,
    draws: bool,
    checked: Checked,
    device: Device,
    deterministic: bool = False,
) -> Planned:
    if not op.kernel:
        raise NoKernelError(op.name)
    outputs = {
        name: dense(meta, op.layouts.get(name, ())) for name, meta in checked.outputs.items()
    }
    values = dict(zip(op.attributes, attributes, strict=True))
    structural = {name: values[name] for name in op.structural}
    call = Call(
        op.name,
        inputs,
        outputs,
        structural,
        checked.symbols,
        draws,
        device,
        checked.inputs,
        deterministic,
        op.shapes,
    )
    planned = (
        _ask(op, op.kernel, call) if isinstance(op.kernel, str) else _choose(op, op.kernel, call)
    )
    if isinstance(planned, Unsupported):
        raise ValueError(f"{op.name}: its kernel cannot serve this call: {planned.reason}")
    for launch in planned.plan.launches:
        if not 0 < launch.blocks < 2**31:
            raise ValueError(
                f"{op.name}: cannot launch {launch.blocks} blocks of `{launch.function}`"
            )
    return planned


def check_on_cpu(op: OpSpec, attributes: Attributes) -> None:
    """The reference stands in for `auto` and for the last kernel, which is the most general."""
    if not isinstance(op.kernel, str):
        backend = attributes[[*op.attributes].index(BACKEND)]
        if backend not in (AUTO, [*op.kernel][-1]):
            raise _unsupported(op, {backend: "the inputs are in host memory"})


def _choose(op: OpSpec, kernels: Mapping[str, str], call: Call) -> Planned:
    """The named kernel's plan, or for `auto` the first that serves and does not defer to the rest.

    Its notes say why each other kernel was passed over.
    """
    backend = call.attributes[BACKEND]
    reasons: dict[str, str] = {}
    chosen = None
    for name in kernels if backend == AUTO else [backend]:
        # Each sees its own name, so that `auto` compiles what naming it would.
        answer = _ask(
            op, kernels[name], replace(call, attributes={**call.attributes, BACKEND: name})
        )
        if isinstance(answer, Unsupported):
            reasons[name] = answer.reason
        elif answer.plan.defers:
            reasons[name], chosen = answer.plan.defers, chosen or answer
        else:
            chosen = answer
            break
    if chosen is None:
        raise _unsupported(op, reasons)
    unasked = "an earlier kernel serves" if backend == AUTO else f"`{BACKEND}` is {backend!r}"
    notes = (
        f"`{name}` was passed over: {reasons.get(name, unasked)}"
        for name in kernels
        if name != chosen.call.attributes[BACKEND]
    )
    return chosen._replace(plan=replace(chosen.plan, notes=(*chosen.plan.notes, *notes)))


def _ask(op: OpSpec, path: str, call: Call) -> Planned | Unsupported:
    function = resolve(op.name, op.package, path)
    copies: Mapping[str, tuple[int, ...]] = {}
    plan = function(call)
    if isinstance(plan, NeedsCopy):
        copies = plan.shapes
        copied = {
            name: dense(Meta(shape, call.inputs[name].dtype)) for name, shape in copies.items()
        }
        call = replace(call, inputs={**call.inputs, **copied})
        plan = function(call)
    if not isinstance(plan, Plan | Unsupported):
        raise TypeError(f"{op.name}: `{path}` must return a Plan, got {plan!r}")
    return Planned(op, call, plan, copies) if isinstance(plan, Plan) else plan


def _unsupported(op: OpSpec, reasons: Mapping[str, str]) -> UnsupportedError:
    why = (
        f"{BACKEND} {name!r} cannot serve this call: {reason}" for name, reason in reasons.items()
    )
    return UnsupportedError(f"{op.name}: {'; '.join(why)}")
