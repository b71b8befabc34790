"""Plan and compile the kernels of one call, and hold them to the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ..runtime.op import Op
from ..runtime.plan import Device, Unit
from ..runtime.planner import NoKernelError, Planned, UnsupportedError
from ..runtime.spec import OpSpec
from ..runtime.unrolling import grad_name
from . import compiling, emulation, planning
from .cases import Case, Tensors
from .composites import CompositeCase
from .faults import Fault, NotRunError, blamed_on
from .results import Kernels
from .tolerance import Oracle


class Card(Protocol):
    """Where kernels run: the module `device` or `emulation`."""

    def compile_unit(self, unit: Unit) -> None: ...

    def upload(self, array: NDArray[Any]) -> Any: ...

    def download(self, array: Any) -> NDArray[Any]: ...

    def run_kernel(self, case: Case, op: Op, known: Tensors, wanted: tuple[bool, ...]) -> Tensors:
        """The outputs that are `wanted`, on the host."""


class Outcome(NamedTuple):
    reached: Kernels
    not_run: tuple[str, ...] = ()
    plans: tuple[Planned, ...] = ()
    """The variants that were compiled."""


def level(wanted: bool = True) -> Kernels:
    """How far this machine can test kernels."""
    if not wanted:
        return "skipped"
    if not compiling.has_compiler():
        return "planned"
    return "run" if planning.local_device() else "emulated"


def combined(outcomes: Iterable[Outcome]) -> Outcome:
    """The furthest that any got, and every reason for which one stopped short."""
    found = [*outcomes]
    # A call that launches nothing shows nothing of the kernels, unless all are like it.
    telling = [outcome for outcome in found if outcome.plans or outcome.not_run] or found
    order: list[Kernels] = ["run", "emulated", "compiled", "absent", "planned", "skipped"]
    return Outcome(
        min((outcome.reached for outcome in telling), key=order.index),
        tuple(dict.fromkeys(reason for outcome in found for reason in outcome.not_run)),
        tuple(plan for outcome in found for plan in outcome.plans),
    )


def check_kernels(case: Case, kernels: Kernels) -> Outcome:
    if kernels == "skipped":
        return Outcome(kernels, ("as asked",))
    return combined(_check_kernel(named, kernels) for named in _on_each_kernel(case, kernels))


def compile_ahead(cases: Iterable[Case]) -> None:
    """Use every core for a GPU's variants. A fault is left for the call that has it to report."""
    plans = []
    with suppress(Fault):
        for named in (named for case in cases for named in _on_each_kernel(case, "run")):
            with suppress(NotRunError):
                plans += _plans(named, "run")
    any(compiling.compile_all(compiling.distinct(plans)))


def assemble(plans: Iterable[Planned]) -> None:
    """The emulator runs PTX, so what only the assembler refuses shows here."""
    for fault in filter(None, list(compiling.compile_all(plans))):
        raise fault


def _on_each_kernel(case: Case, kernels: Kernels) -> list[Case]:
    """The call on each of the op's named kernels that serves it, or else as it is."""

    def serves(named: Case) -> bool:
        try:
            with suppress(NotRunError):
                _plans(named, kernels)
        except Fault as fault:
            return not isinstance(fault.__cause__, UnsupportedError)
        return True

    return list(filter(serves, map(case.on_kernel, case.kernel_names))) or [case]


def _check_kernel(case: Case, kernels: Kernels) -> Outcome:
    try:
        plans = _plans(case, kernels)
    except NotRunError as error:
        return Outcome("absent", (str(error),))
    if kernels == "planned":
        return Outcome(kernels, ("NVRTC is not installed",))
    card = _card(kernels)
    for fault in filter(None, list(compiling.compile_all(plans, card.compile_unit))):
        raise fault
    try:
        if isinstance(case, CompositeCase):
            case.hold_results(card.upload, card.download)
        else:
            _run_kernels(case, card, {plan.op for plan in plans if plan.plan.rounds_operands})
    except NotRunError as error:
        assemble(plans)
        return Outcome("compiled", (str(error),), tuple(plans))
    return Outcome(kernels, (), tuple(plans))


def _card(kernels: Kernels) -> Card:
    if kernels == "emulated":
        return emulation
    from . import device

    return device


def _backward_calls(case: Case, outputs: Tensors) -> Iterator[tuple[Tensors, list[str]]]:
    """(the outputs' gradients, the inputs that need one): all of each, and then fewer."""
    choices = list(case.output_grads(outputs))
    if choices:
        yield choices[0], case.needs
    if choices and (len(choices) > 1 or len(case.needs) > 1):
        # Each subset is another variant to compile, so calls take turns, by their sizes.
        turn = sum(sum(tensor.shape) for tensor in case.inputs.values())
        yield choices[-1 - turn % 2 % len(choices)], [case.needs[turn % len(case.needs)]]


def _plans(case: Case, kernels: Kernels) -> list[Planned]:
    """Every variant that the case launches."""
    device: Device = (planning.local_device() if kernels == "run" else None) or emulation.DEVICE
    outputs = case.reference(case.op, case.inputs)
    with blamed_on("plan", case.op):
        try:
            found = list(planning.plans(case.function, case.arguments, device, differentiate=False))
            for grads, needs in _backward_calls(case, outputs):
                given = {**dict.fromkeys(grad_name(name) for name in outputs), **grads}
                found += planning.plans(case.function, case.arguments | given, device, needs=needs)
        except NoKernelError as error:
            raise NotRunError(f"`{error.op}` has no kernel") from None
        except NotImplementedError:
            raise NotRunError("the plan raises NotImplementedError") from None
    return compiling.distinct(found)


def _run_kernels(case: Case, card: Card, rounding: set[OpSpec]) -> None:
    def checked(op: Op, known: Tensors) -> Callable[[tuple[bool, ...]], Tensors]:
        oracle = Oracle(case, op, known, op in rounding)

        def run(wanted: tuple[bool, ...]) -> Tensors:
            results = card.run_kernel(case, op, known, wanted)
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
