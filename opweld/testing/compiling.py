"""Compile many variants at once, into the runtime's disk cache."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ..runtime.abi import BACKEND
from ..runtime.cuda import cache, nvrtc, tables
from ..runtime.cuda.variant import unit_of
from ..runtime.plan import Unit
from ..runtime.planner import Planned
from .faults import Fault, blamed_on, shown


def has_compiler() -> bool:
    try:
        nvrtc.version()
    except ImportError:
        return False
    return True


def distinct(plans: Iterable[Planned]) -> list[Planned]:
    """One plan for each variant that is launched."""
    found: dict[Unit, Planned] = {}
    for plan in plans:
        if plan.plan.launches:
            with blamed_on("plan", plan.op):
                if not plan.plan.source.is_file():
                    message = (
                        f"`{_plan_function(plan)}` names {shown(plan.plan.source)}: no such file"
                    )
                    raise Fault("plan", message, shrinks=False)
                found |= {unit_of(one): one for one in tables.launched(plan)}
    return list(found.values())


def _plan_function(planned: Planned) -> str:
    kernel = planned.op.kernel
    return kernel if isinstance(kernel, str) else kernel[planned.call.attributes[BACKEND]]


def compile_all(
    plans: Iterable[Planned], compile_unit: Callable[[Unit], object] = cache.cubin
) -> Iterator[Fault | None]:
    """Each plan's outcome, in order. NVRTC releases the interpreter lock, so threads will do."""

    def outcome(planned: Planned) -> Fault | None:
        try:
            with blamed_on("compile", planned.op):
                compile_unit(unit_of(planned))
        except Fault as fault:
            return fault
        return None

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(cores)
    try:
        yield from pool.map(outcome, plans)
    finally:
        pool.shutdown(cancel_futures=True)
