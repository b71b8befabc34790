"""Choose the calls that the emulator has time for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from ..runtime.cuda import cache
from ..runtime.cuda.variant import unit_of
from ..runtime.plan import Unit
from ..runtime.planner import Planned
from . import emulation, planning
from .case_specs import CaseSpec
from .coverage import choices_of, covering
from .libraries import Subject
from .sampling import valid_calls

_MAX_ELEMENTS = 8400
"""Two of the widest rows that are drawn."""
_MAX_BLOCKS = 40
"""A kernel that works on tiles may spend a whole block on a few elements."""
_FEW_BLOCKS, _FEW_COLUMNS = 8, 128
"""Either takes about as long to run as a variant takes to compile."""
_SECONDS_PER_CALL = 0.4
"""The allowance of one core's time, for each call that is asked for."""

# The seconds that one core takes. They are fixed, so that every machine checks the same calls.
_FOR_VARIANT = 0.1
_FOR_STATEMENT = 2.5e-4
_FOR_INSTRUCTION = 1.5e-5


class Meter:
    """An estimate of the time spent on compiling and emulating since it was made."""

    def __init__(self) -> None:
        self._executed = emulation.executed()
        self._statements: dict[Unit, int] = {}

    def add(self, plans: Iterable[Planned]) -> None:
        for unit in map(unit_of, plans):
            self._statements[unit] = cache.ptx(unit).count(";")

    @property
    def seconds(self) -> float:
        compiling = sum(_FOR_VARIANT + _FOR_STATEMENT * n for n in self._statements.values())
        return compiling + _FOR_INSTRUCTION * (emulation.executed() - self._executed)


def affordable(subject: Subject, calls: int, seed: int, meter: Meter) -> Iterator[CaseSpec]:
    """Varied calls while the allowance lasts, and then the smallest that make the other choices.

    A composite has no kernel of its own, so only the allowance counts for it.
    """
    pool = [(_blocks(spec), spec) for spec in valid_calls(subject, calls, seed, _MAX_ELEMENTS)]
    made: set[Hashable] = set()
    for spec in covering([spec for blocks, spec in pool if blocks <= _MAX_BLOCKS], calls):
        if meter.seconds > _SECONDS_PER_CALL * calls:
            break
        made.update(choices_of(spec))
        yield spec

    def price(blocks: int, spec: CaseSpec) -> float:
        columns = max(max(meta.shape, default=1) for meta in spec.metas.values())
        return (1 + blocks / _FEW_BLOCKS + columns / _FEW_COLUMNS) / len({*choices_of(spec)} - made)

    while not (subject.op.composite and made) and (
        pool := [(blocks, spec) for blocks, spec in pool if not made.issuperset(choices_of(spec))]
    ):
        _, spec = min(pool, key=lambda pair: price(*pair))
        made.update(choices_of(spec))
        yield spec


def _blocks(spec: CaseSpec) -> int:
    """The forward's largest launch. Rows cost what their elements do, and count for nothing."""
    try:
        arguments = spec.arguments(data=False)
        plans = planning.plans(
            spec.subject.function, arguments, emulation.DEVICE, differentiate=False
        )
        tiled = [planned.plan for planned in plans if not planned.plan.rows]
    except Exception:  # The call's own check reports this, at the library's line.
        return 0
    return max((launch.blocks for plan in tiled for launch in plan.launches), default=0)
