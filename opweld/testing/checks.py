"""Check one call, and check an op on the calls that are drawn for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ..codegen.source.diagnostics import quoted
from . import allowance
from .case_specs import CaseSpec
from .cases import Case
from .composites import CompositeCase, case_of
from .coverage import is_empty, untried
from .dry_run import dry_run_body
from .faults import Fault, shown
from .gradients import check_gradients
from .higher_order import check_higher_order
from .independence import check_independence
from .kernel_checks import Outcome, assemble, check_kernels, combined, compile_ahead
from .libraries import Subject
from .results import Kernels, Result
from .sampling import draw, tallest
from .shrinking import shrink

_Value = TypeVar("_Value")


def check_case(case: Case, kernels: Kernels) -> Result:
    with np.errstate(all="ignore"):
        confirmed = tuple(sorted(_check_references(case)))
        check_higher_order(case)
        reached, not_run, plans = check_kernels(case, kernels)
    if reached == "emulated":
        assemble(plans)
    composite = isinstance(case, CompositeCase)
    return Result(case.op.name, 1, confirmed, reached, int(not not_run), not_run, composite)


def check_subject(subject: Subject, calls: int, seed: int, kernels: Kernels) -> Result:
    specs = [_with_finite_results(spec) for spec in draw(subject, calls, seed)]
    confirmed: set[str] = set()
    needed: set[str] = set()
    for spec in specs:  # The references come first: they need no compiling.
        confirmed |= _shrinking(spec, _check_references)
        needed.update(_case(spec).needs)
    # Each set of inputs that a formula is given has its own tangents, which are slow to make.
    fullest = min(specs, key=lambda spec: (is_empty(spec), len(spec.absent)))
    for spec in specs if subject.op.twin else [fullest]:
        _shrinking(spec, check_higher_order)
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
        compile_ahead(map(_case, specs))
    # Every call is planned, and the emulator then takes smaller ones.
    level = "planned" if kernels == "emulated" else kernels
    outcomes = [_shrinking(spec, partial(check_kernels, kernels=level)) for spec in specs]
    if kernels == "emulated":
        outcomes = [*_emulate(subject, calls, seed)]
    reached, not_run, _ = combined(outcomes)
    return Result(
        subject.op.name,
        len(specs),
        tuple(sorted(confirmed)),
        reached,
        sum(not outcome.not_run for outcome in outcomes),
        not_run,
        bool(subject.op.composite),
        tuple(untried(subject.op, specs).values()),
    )


def require_kernels(result: Result) -> None:
    if result.not_run:
        reasons = ", ".join(result.not_run)
        raise Fault("kernel", f"kernels of `{result.op}` were NOT RUN ({reasons})")


def _emulate(subject: Subject, calls: int, seed: int) -> Iterator[Outcome]:
    """Kernels that work on rows also take a call that gives a persistent block several turns."""
    meter, is_assembled, has_rows = allowance.Meter(), False, False
    for spec in allowance.affordable(subject, calls, seed, meter):
        outcome = _shrinking(_with_finite_results(spec), partial(check_kernels, kernels="emulated"))
        meter.add(outcome.plans)
        if outcome.plans and not is_assembled:
            assemble({plan.op: plan for plan in outcome.plans}.values())
            is_assembled = True
        has_rows |= any(planned.plan.rows for planned in outcome.plans)
        yield outcome
    if has_rows and not subject.op.composite and (tall := tallest(subject, seed)):
        yield _shrinking(_with_finite_results(tall), partial(check_kernels, kernels="emulated"))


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
    check_independence(case)
    for grads in case.output_grads(outputs):
        if case.op.gradient:
            case.reference(case.op.gradient.op, {**case.inputs, **outputs, **grads})
        confirmed |= check_gradients(case, grads)
    return confirmed
