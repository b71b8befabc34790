"""Check one call, and check an op on the calls that are drawn for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Literal, TypeVar

import numpy as np

from ...runtime.choice import RefusalError
from ...runtime.op import Op
from ...runtime.plan import Device
from ..diagnostics import count, quoted
from . import compiling, planning
from .composites import CompositeTrial, trial_of
from .coverage import untried
from .drawing import draw
from .faults import Fault, blamed_on, shown
from .gradients import check_gradients
from .libraries import Subject
from .planning import Planned
from .recipes import Recipe
from .rehearsal import rehearse
from .shrinking import shrink
from .tolerance import Oracle
from .trials import Tensors, Trial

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


def check_trial(trial: Trial, kernels: Kernels) -> Result:
    with np.errstate(all="ignore"):
        confirmed = _check_references(trial)
        reached = _check_kernels(trial, kernels)
    composite = isinstance(trial, CompositeTrial)
    return Result(trial.op.name, 1, tuple(sorted(confirmed)), reached, composite)


def check_subject(subject: Subject, calls: int, seed: int, kernels: Kernels) -> Result:
    recipes = [_with_finite_results(each) for each in draw(subject, calls, seed)]
    confirmed: set[str] = set()
    needed: set[str] = set()
    for recipe in recipes:  # The references come first: they need no compiling.
        confirmed |= _shrinking(recipe, _check_references)
        needed.update(_trial(recipe).needs)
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
        _compile_ahead(recipes)
    levels = set()
    for i, recipe in enumerate(recipes):
        level = "planned" if kernels == "compiled" and i >= _COMPILED_CALLS else kernels
        levels.add(_shrinking(recipe, partial(_check_kernels, kernels=level)))
    reached = kernels if kernels in levels else "absent"
    composite = bool(subject.op.composite)
    left = tuple(untried(subject.op, recipes).values())
    return Result(subject.op.name, len(recipes), tuple(sorted(confirmed)), reached, composite, left)


def _check_body_on_shapes(subject: Subject) -> None:
    """What `opweld check --run` does: many more calls than have data, half with a group."""
    folder = vars(subject.function)["op"].generated_folder.parent
    for each in rehearse(folder, subject):
        place = f"{shown(each.line[0])}:{each.line[1]}: " if each.line else ""
        raise Fault("composite", f"{place}{each.message}, {each.hint}")


def _trial(recipe: Recipe) -> Trial:
    return trial_of(recipe.subject.function, recipe.arguments())


def _with_finite_results(recipe: Recipe) -> Recipe:
    """Positive data for an op such as `log`, whose NaNs would agree with anything."""
    with suppress(Fault):
        for each in (recipe, replace(recipe, positive=True)):
            if _trial(each).is_finite():
                return each
    return recipe


def _shrinking(recipe: Recipe, check: Callable[[Trial], _Value]) -> _Value:
    """Run a check. If it fails, the fault shows the smallest call that fails it too."""

    def fault_of(candidate: Recipe) -> Fault | None:
        try:
            check(_trial(candidate))
        except Fault as found:
            return found
        return None

    with np.errstate(all="ignore"):
        try:
            return check(_trial(recipe))
        except Fault as first:
            recipe, fault = shrink(recipe, first, fault_of)
    which = "The smallest failing call" if fault.shrinks else "The failing call"
    fault.args = (f"{recipe.subject.op.name}: {fault}\n\n{which}:\n\n{recipe.code()}",)
    raise fault


def _check_references(trial: Trial) -> set[str]:
    """Gives the inputs whose gradient was shown right."""
    confirmed: set[str] = set()
    outputs = trial.reference(trial.op, trial.inputs)
    for grads in trial.output_grads(outputs):
        if trial.op.gradient:
            trial.reference(trial.op.gradient.op, {**trial.inputs, **outputs, **grads})
        confirmed |= check_gradients(trial, grads)
    return confirmed


def _check_kernels(trial: Trial, kernels: Kernels) -> Kernels:
    if kernels == "skipped":
        return kernels
    reached = [_check_kernel(each, kernels) for each in _on_each_kernel(trial)]
    return kernels if kernels in reached else "absent"


def _on_each_kernel(trial: Trial) -> list[Trial]:
    """The call on each of the op's named kernels that serves it, or else as it is."""

    def serves(named: Trial) -> bool:
        try:
            _plans(named, named.reference(named.op, named.inputs))
        except Fault as fault:
            return not isinstance(fault.__cause__, RefusalError)
        return True

    return list(filter(serves, map(trial.on_kernel, trial.kernel_names))) or [trial]


def _check_kernel(trial: Trial, kernels: Kernels) -> Kernels:
    plans = _plans(trial, trial.reference(trial.op, trial.inputs))
    if plans is None:
        return "absent"
    if kernels == "compiled":
        for fault in filter(None, list(compiling.compile_all(plans))):
            raise fault
    elif kernels == "run" and isinstance(trial, CompositeTrial):
        trial.hold_gpu_results()
    elif kernels == "run":
        _run_kernels(trial, {each.op for each in plans if each.plan.rounds_operands})
    return kernels


def _backward_calls(trial: Trial, outputs: Tensors) -> Iterator[tuple[Tensors, list[str]]]:
    """(the outputs' gradients, the inputs that need one): all of each, and then fewer."""
    choices = list(trial.output_grads(outputs))
    if choices:
        yield choices[0], trial.needs
    if choices and (len(choices) > 1 or len(trial.needs) > 1):
        # Each subset is another variant to compile, so calls take turns, by their sizes.
        turn = sum(sum(each.shape) for each in trial.inputs.values())
        yield choices[-1 - turn % 2 % len(choices)], [trial.needs[turn % len(trial.needs)]]


def _plans(trial: Trial, outputs: Tensors) -> list[Planned] | None:
    """Every variant that the trial launches; None if the op has no kernel for it."""
    device: Device = planning.local_device() or planning.ARCHITECTURES[_ASSUMED]
    with blamed_on("plan", trial.op):
        try:
            found = list(
                planning.plans(trial.function, trial.arguments, device, differentiate=False)
            )
            for grads, needs in _backward_calls(trial, outputs):
                given = {**dict.fromkeys(f"{name}_grad" for name in outputs), **grads}
                found += planning.plans(
                    trial.function, trial.arguments | given, device, needs=needs
                )
        except NotImplementedError:
            return None
    return compiling.distinct(found)


def _compile_ahead(recipes: list[Recipe]) -> None:
    """Use every core. A fault is left for the call that has it to report."""
    plans = []
    with suppress(Fault):
        for trial in (each for recipe in recipes for each in _on_each_kernel(_trial(recipe))):
            plans += _plans(trial, trial.reference(trial.op, trial.inputs)) or []
    any(compiling.compile_all(compiling.distinct(plans)))


def _run_kernels(trial: Trial, rounding: set[Op]) -> None:
    from .device import run_kernel

    def checked(op: Op, known: Tensors) -> Callable[[tuple[bool, ...]], Tensors]:
        oracle = Oracle(trial, op, known, op in rounding)

        def run(wanted: tuple[bool, ...]) -> Tensors:
            results = run_kernel(trial, op, known, wanted)
            oracle.hold(results, compress(op.outputs._fields, wanted))
            return results

        return run

    op = trial.op
    forward = checked(op, trial.inputs)
    for wanted in dict.fromkeys([op.public, op.kept, op.everything]):
        outputs = forward(wanted)
    for grads, needs in _backward_calls(trial, outputs):
        assert op.gradient is not None
        if any(wanted := op.gradient.op.wanted(needs)):
            checked(op.gradient.op, {**trial.inputs, **outputs, **grads})(wanted)
