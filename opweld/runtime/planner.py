"""Ask an op's plan functions how to run a call, and choose among its named kernels."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from .abi import AUTO, BACKEND, LIST_ENTRY_BYTES, MAX_PARAMETER_BYTES, capacity_for
from .bodies import resolve
from .checking import Checked
from .meta import Meta
from .plan import (
    Call,
    Device,
    NeedsCopy,
    Operand,
    Plan,
    Unsupported,
    dense,
    is_contiguous,
    is_dense,
)
from .rules import cdiv
from .spec import Attributes, OpSpec
from .unrolling import declared_name

SCRATCH_ALIGNMENT = 256
_OTHER_PARAMETER_BYTES = 4092
"""What is kept for a kernel's parameters beside its lists."""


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
    positions: tuple[Planned, ...] = ()
    """The plan of each, if the op's kernel takes one position of its lists."""

    @property
    def aliases(self) -> dict[str, str]:
        """Each input whose memory, or whose copy's, is that of an output."""
        return {
            name: output
            for name, output in self.call.inplace.items()
            if self.plan.writes.get(name, self.plan.writes.get(declared_name(name))) != "apart"
        }

    @property
    def unwritten(self) -> set[str]:
        """The outputs for which nothing is launched. They are zeros, or stay as they are."""
        if not (self.positions and (lists := self.op.unrolled)):
            return set() if self.plan.launches else {*self.call.outputs}
        return {lists.at(name, i) for i, one in enumerate(self.positions) for name in one.unwritten}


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
        {name: output for name, output in op.inplace.items() if name in inputs},
    )
    return _by_position(op, call, checked) if op.positionwise else _plan(op, call)


def _plan(op: OpSpec, call: Call) -> Planned:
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


def _by_position(op: OpSpec, call: Call, checked: Checked) -> Planned:
    """Its own plan sums those of the positions up. `cuda.tables` makes the launches."""
    lists, declared = op.unrolled, op.declared
    assert lists is not None
    known: dict[Hashable, Planned] = {}
    positions = []
    for i in range(lists.length):
        inputs = lists.at_position(call.inputs, declared.inputs, i)
        outputs = lists.at_position(call.outputs, declared.output_names, i)
        _, symbols, metas, _ = checked.at(op, i)
        if (key := (*inputs.items(), *outputs.items(), *metas.items())) not in known:
            inplace = {name: output for name, output in declared.inplace.items() if name in inputs}
            one = replace(call, inputs=inputs, outputs=outputs, symbols=symbols, metas=metas)
            known[key] = _plan(declared, replace(one, inplace=inplace, is_one_of_many=True))
        positions.append(known[key])
    each = [*enumerate(positions)]
    plans = [one.plan for one in positions if one.plan.launches] or [positions[0].plan]
    plan = replace(
        plans[0],
        scratch_bytes=sum(cdiv(p.scratch_bytes, SCRATCH_ALIGNMENT) for p in plans)
        * SCRATCH_ALIGNMENT,
        writes={lists.at(k, i): v for i, one in each for k, v in one.plan.writes.items()},
        notes=tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
    )
    copies = {lists.at(k, i): shape for i, one in each for k, shape in one.copies.items()}
    return Planned(op, call, plan, copies, tuple(positions))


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
    copies: dict[str, tuple[int, ...]] = {}

    def ask_with(shapes: Mapping[str, tuple[int, ...]]) -> Plan | NeedsCopy | Unsupported:
        nonlocal call
        copies.update(shapes)
        copied = {name: dense(Meta(shapes[name], call.inputs[name].dtype)) for name in shapes}
        call = replace(call, inputs={**call.inputs, **copied})
        if op.unrolled:
            call = replace(call, lists=_lists(call))
        return _beyond_limits(call) or function(call)

    entries = {name: operand for name, operand in call.inputs.items() if "[" in name}
    plan = ask_with({name: x.shape for name, x in entries.items() if not is_contiguous(x)})
    if isinstance(plan, NeedsCopy):
        plan = ask_with(plan.shapes)
    if isinstance(plan, Plan):
        targets = (name for name in call.inplace if declared_name(name) not in plan.writes)
        if staged := {n: call.inputs[n].shape for n in targets if not is_dense(call.inputs[n])}:
            plan = ask_with(staged)
    if not isinstance(plan, Plan | Unsupported):
        raise TypeError(f"{op.name}: `{path}` must return a Plan, got {plan!r}")
    return Planned(op, call, plan, copies) if isinstance(plan, Plan) else plan


def _lists(call: Call) -> dict[str, list[Operand]]:
    found: dict[str, list[Operand]] = {}
    for name, operand in (*call.inputs.items(), *call.outputs.items()):
        if "[" in name:
            found.setdefault(declared_name(name), []).append(operand)
    return found


def _beyond_limits(call: Call) -> Unsupported | None:
    """A kernel takes each list by value, as an array of one type."""
    for name, entries in call.lists.items():
        if len(dtypes := {entry.dtype.name for entry in entries}) > 1:
            return Unsupported(f"`{name}` must have one dtype, got {' and '.join(sorted(dtypes))}")
        room = (MAX_PARAMETER_BYTES - _OTHER_PARAMETER_BYTES) // len(call.lists) // LIST_ENTRY_BYTES
        if capacity_for(len(entries)) > room:
            most = 1 << room.bit_length() - 1
            return Unsupported(f"its lists can have {most} tensors each, not {len(entries)}")
    return None


def _unsupported(op: OpSpec, reasons: Mapping[str, str]) -> UnsupportedError:
    why = (
        f"{BACKEND} {name!r} cannot serve this call: {reason}" for name, reason in reasons.items()
    )
    return UnsupportedError(f"{op.name}: {'; '.join(why)}")
