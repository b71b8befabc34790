"""The choices that a declaration offers, and the few calls that between them make the most."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from ..codegen.ir.ops import Attribute, Op
from .case_specs import CaseSpec, attribute_values, rules_on

_ENUMERABLE = ("bool", "enum", "dtype")


def untried(op: Op, specs: Iterable[CaseSpec]) -> dict[Hashable, str]:
    """The declared choices that no call makes, each to its description."""
    made = {choice for spec in specs for choice in choices_of(spec)}
    return {choice: words for choice, words in _offered(op) if choice not in made}


def _offered(op: Op) -> Iterator[tuple[Hashable, str]]:
    for name, dtypes in op.dtypes:
        yield from (((name, dtype), f"`{name}` = {dtype}") for dtype in dtypes)
    for attribute in op.attributes:
        if attribute.kind == "dtype" and rules_on(attribute, op):
            continue  # Its type offers no choices, and a rule may refuse any dtype.
        for value in attribute_values(attribute):
            if attribute.kind in _ENUMERABLE and not attribute.is_list:
                yield _setting(attribute, value), f"`{attribute.name}` = {value!r}"
            elif attribute.kind not in _ENUMERABLE and value != attribute.default:
                yield _setting(attribute, value), f"`{attribute.name}` other than its default"
    for tensor in op.inputs:
        if tensor.optional:
            yield (tensor.name, True), f"`{tensor.name}` absent"
            yield (tensor.name, False), f"`{tensor.name}` present"


def _setting(attribute: Attribute, value: Hashable) -> Hashable:
    return attribute.name, value if attribute.kind in _ENUMERABLE else value == attribute.default


def covering(pool: list[CaseSpec], count: int) -> list[CaseSpec]:
    """`count` of the calls, or more if it takes more to make every choice that the pool does."""
    candidates = [(spec, list(choices_of(spec)), list(_traits(spec))) for spec in pool]
    missing = {choice for _, choices, _ in candidates for choice in choices}
    used: Counter[Hashable] = Counter()
    chosen: list[CaseSpec] = []

    def novelty(i: int) -> tuple[int, float]:
        _, choices, traits = candidates[i]
        fresh = sum(1 / (1 + used[choice]) ** 2 for choice in (*choices, *traits))
        return len(missing.intersection(choices)), fresh

    while candidates and (missing or len(chosen) < count):
        spec, choices, traits = candidates.pop(max(range(len(candidates)), key=novelty))
        missing.difference_update(choices)
        used.update((*choices, *traits))
        chosen.append(spec)
    return chosen


def is_empty(spec: CaseSpec) -> bool:
    return any(0 in meta.shape for meta in spec.metas.values())


def choices_of(spec: CaseSpec) -> Iterator[Hashable]:
    """What some call must have. An empty call runs no kernel, so it counts for nothing else."""
    return iter(["empty"]) if is_empty(spec) else settings_of(spec)


def settings_of(spec: CaseSpec) -> Iterator[Hashable]:
    op = spec.subject.op
    for name, _ in op.dtypes:
        yield name, spec.values[name]
    for attribute in op.attributes:
        yield _setting(attribute, spec.values[attribute.name])
    for tensor in op.inputs:
        yield tensor.name, tensor.name in spec.absent
    if spec.further:
        yield "positions", any(spec.further)


def _traits(spec: CaseSpec) -> Iterator[Hashable]:
    """What it is good to vary."""
    if is_empty(spec):
        return
    name, first = next(iter(spec.metas.items()))
    *leading, width = first.shape or (1,)
    rows = math.prod(leading)
    ragged = width % 8 != 0
    yield "width", width.bit_length() // 3, ragged
    yield "rows", rows.bit_length() // 3, first.ndim
    yield "tail", first.dtype, ragged, width > 8 and rows > 1
    yield "plain", first.dtype, ragged, not spec.layouts
    for name, meta in spec.metas.items():
        if math.prod(meta.shape) > 8:
            yield "layout", name, spec.layouts.get(name, "contiguous")
        yield "broadcast", name, name in spec.collapsed
