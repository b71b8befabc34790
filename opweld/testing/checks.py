"""Check one call, and check an op on the calls that are drawn for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Literal, TypeVar

import numpy as np

from ..codegen.source.diagnostics import count, quoted
from ..runtime.op import Op
from ..runtime.plan import Device
from ..runtime.planner import Planned, UnsupportedError
from ..runtime.spec import OpSpec
from . import compiling, planning
from .case_specs import CaseSpec
from .cases import Case, Tensors
from .composites import CompositeCase, case_of
from .coverage import untried
from .dry_run import dry_run_body
from .faults import Fault, blamed_on, shown
from .gradients import check_gradients
from .libraries import Subject
from .sampling import draw
from .shrinking import shrink
from .tolerance import Oracle

Kernels = Literal["run", "compiled", "planned", "skipped", "absent"]
"""How far the kernels were tested."""

_Value = TypeVar("_Value")

_ASSUMED = "sm_90"
_COMPILED_CALLS = 4
"""With no GPU, only the first calls are compiled. They differ the most."""
_KERNEL_NOTES: dict[Kernels, str] = {
    "run": "kernels match the reference",
    "compiled": f"kernels compiled for {_ASSUMED} but NOT RUN (no GPU)",
    "planned": "kernels NOT COMPILED and NOT RUN (no NVRTC)",
    "skipped": "kernels NOT RUN (as asked)",
    "absent": "kernels NOT RUN (the plan raises NotImplementedError)",
}


@dataclass(frozen=True)
class Result:
    """What was checked. `str()` says it in a line."""

    op: str
    calls: int
    gradients: tuple[str, ...]
    """The inputs whose gradient matched finite differences."""
    kernels: Kernels
    composite: bool = False
    untried: tuple[str, ...] = ()
    """The declared choices that InferMeta or `require` refused in every call that was drawn."""

    def __str__(self) -> str:
        gradients = "gradients match finite differences" if self.gradients else "no gradient"
        if self.composite and not self.gradients:
            gradients = "gradients NOT CHECKED (that takes float64, and ops that have one)"
        parts = ["shapes match InferMeta", gradients, _KERNEL_NOTES[self.kernels]]
        if self.untried:
            parts.append(f"NOT TRIED (no valid call was drawn): {', '.join(self.untried)}")
        return f"{self.op}: {count(self.calls, 'call')}; {'; '.join(parts)}"


def kernel_level(wanted: bool) -> Kernels:
    if not wanted:
        return "skipped"
    if not compiling.has_compiler():
        return "planned"
    return "run" if planning.local_device() else "compiled"


def check_case(case: Case, kernels: Kernels) -> Result:
    with np.errstate(all="ignore"):
        confirmed = _check_references(case)
        reached = _check_kernels(case, kernels)
    composite = isinstance(case, CompositeCase)
    return Result(case.op.name, 1, tuple(sorted(confirmed)), reached, composite)


def check_subject(subject: Subject, calls: int, seed: int, kernels: Kernels) -> Result:
    specs = [_with_finite_results(spec) for spec in draw(subject, calls, seed)]
    confirmed: set[str] = set()
    needed: set[str] = set()
    for spec in specs:  # The references come first: they need no compiling.
        confirmed |= _shrinking(spec, _check_references)
        needed.update(_case(spec).needs)
    if unknown := sorted(needed - confirmed):
        raise Fault(
            "gradient",
            f"finite differences could not test the gradient of {quoted(unknown)} in "
            f"`{subject.op.name}`: on no call were the results finite and smooth in float64. "
            "Pass data on which they are to `opweld.testing.check_call`",
        )
    if subject.op.composite:
        _check_body_on_shapes(subject)
    if kernels == "run":
        _compile_ahead(specs)
    levels = set()
    for i, spec in enumerate(specs):
        level = "planned" if kernels == "compiled" and i >= _COMPILED_CALLS else kernels
        levels.add(_shrinking(spec, partial(_check_kernels, kernels=level)))
    reached = kernels if kernels in levels else "absent"
    composite = bool(subject.op.composite)
    left = tuple(untried(subject.op, specs).values())
    return Result(subject.op.name, len(specs), tuple(sorted(confirmed)), reached, composite, left)


def _check_body_on_shapes(subject: Subject) -> None:
    """What `opweld check --run` does: many more calls than have data, half with a group."""
    folder = vars(subject.function)["op"].generated_folder.parent
    for fault in dry_run_body(folder, subject):
        place = f"{shown(fault.line[0])}:{fault.line[1]}: " if fault.line else ""
        raise Fault("composite", f"{place}{fault.message}, {fault.hint}")


def _case(spec: CaseSpec) -> Case:
    return case_of(spec.subject.function, spec.arguments())


def _with_finite_results(spec: CaseSpec) -> CaseSpec:
    """Positive data for an op such as `log`, whose NaNs would agree with anything."""
    with suppress(Fault):
        for candidate in (spec, replace(spec, positive=True)):
            if _case(candidate).is_finite():
                return candidate
    return spec


def _shrinking(spec: CaseSpec, check: Callable[[Case], _Value]) -> _Value:
    """Run a check. If it fails, the fault shows the smallest call that fails it too."""

    def fault_of(candidate: CaseSpec) -> Fault | None:
        try:
            check(_case(candidate))
        except Fault as found:
            return found
        return None

    with np.errstate(all="ignore"):
        try:
            return check(_case(spec))
        except Fault as first:
            spec, fault = shrink(spec, first, fault_of)
    which = "The smallest failing call" if fault.shrinks else "The failing call"
    fault.args = (f"{spec.subject.op.name}: {fault}\n\n{which}:\n\n{spec.code()}",)
    raise fault


def _check_references(case: Case) -> set[str]:
    """Gives the inputs whose gradient was shown right."""
    confirmed: set[str] = set()
    outputs = case.reference(case.op, case.inputs)
    for grads in case.output_grads(outputs):
        if case.op.gradient:
            case.reference(case.op.gradient.op, {**case.inputs, **outputs, **grads})
        confirmed |= check_gradients(case, grads)
    return confirmed


def _check_kernels(case: Case, kernels: Kernels) -> Kernels:
    if kernels == "skipped":
        return kernels
    reached = [_check_kernel(attributes, kernels) for attributes in _on_each_kernel(case)]
    return kernels if kernels in reached else "absent"


def _on_each_kernel(case: Case) -> list[Case]:
    """The call on each of the op's named kernels that serves it, or else as it is."""

    def serves(named: Case) -> bool:
        try:
            _plans(named, named.reference(named.op, named.inputs))
        except Fault as fault:
            return not isinstance(fault.__cause__, UnsupportedError)
        return True

    return list(filter(serves, map(case.on_kernel, case.kernel_names))) or [case]


def _check_kernel(case: Case, kernels: Kernels) -> Kernels:
    plans = _plans(case, case.reference(case.op, case.inputs))
    if plans is None:
        return "absent"
    if kernels == "compiled":
        for fault in filter(None, list(compiling.compile_all(plans))):
            raise fault
    elif kernels == "run" and isinstance(case, CompositeCase):
        case.hold_gpu_results()
    elif kernels == "run":
        _run_kernels(case, {plan.op for plan in plans if plan.plan.rounds_operands})
    return kernels


def _backward_calls(case: Case, outputs: Tensors) -> Iterator[tuple[Tensors, list[str]]]:
    """(the outputs' gradients, the inputs that need one): all of each, and then fewer."""
    choices = list(case.output_grads(outputs))
    if choices:
        yield choices[0], case.needs
    if choices and (len(choices) > 1 or len(case.needs) > 1):
        # Each subset is another variant to compile, so calls take turns, by their sizes.
        turn = sum(sum(tensor.shape) for tensor in case.inputs.values())
        yield choices[-1 - turn % 2 % len(choices)], [case.needs[turn % len(case.needs)]]


def _plans(case: Case, outputs: Tensors) -> list[Planned] | None:
    """Every variant that the case launches; None if the op has no kernel for it."""
    device: Device = planning.local_device() or planning.ARCHITECTURES[_ASSUMED]
    with blamed_on("plan", case.op):
        try:
            found = list(planning.plans(case.function, case.arguments, device, differentiate=False))
            for grads, needs in _backward_calls(case, outputs):
                given = {**dict.fromkeys(f"{name}_grad" for name in outputs), **grads}
                found += planning.plans(case.function, case.arguments | given, device, needs=needs)
        except NotImplementedError:
            return None
    return compiling.distinct(found)


def _compile_ahead(specs: list[CaseSpec]) -> None:
    """Use every core. A fault is left for the call that has it to report."""
    plans = []
    with suppress(Fault):
        for case in (attributes for spec in specs for attributes in _on_each_kernel(_case(spec))):
            plans += _plans(case, case.reference(case.op, case.inputs)) or []
    any(compiling.compile_all(compiling.distinct(plans)))


def _run_kernels(case: Case, rounding: set[OpSpec]) -> None:
    from .device import run_kernel

    def checked(op: Op, known: Tensors) -> Callable[[tuple[bool, ...]], Tensors]:
        oracle = Oracle(case, op, known, op in rounding)

        def run(wanted: tuple[bool, ...]) -> Tensors:
            results = run_kernel(case, op, known, wanted)
            oracle.hold(results, compress(op.output_names, wanted))
            return results

        return run

    op = case.op
    forward = checked(op, case.inputs)
    for wanted in dict.fromkeys([op.public, op.kept, op.everything]):
        outputs = forward(wanted)
    for grads, needs in _backward_calls(case, outputs):
        assert op.gradient is not None
        if any(wanted := op.gradient.op.wanted(needs)):
            checked(op.gradient.op, {**case.inputs, **outputs, **grads})(wanted)
