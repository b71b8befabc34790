"""Make a failing call as small and as plain as it can be while it still fails the same check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..codegen.ir.ops import DType
from .case_specs import CaseSpec, attribute_values, size_symbols
from .faults import Fault
from .sampling import WIDTHS

_MAX_CHECKS = 300
_SIZES = sorted({*range(1, 18), *WIDTHS})


def shrink(
    spec: CaseSpec, fault: Fault, fault_of: Callable[[CaseSpec], Fault | None]
) -> tuple[CaseSpec, Fault]:
    tried = {spec.code()}
    while fault.shrinks and len(tried) < _MAX_CHECKS:
        for candidate in _simpler(spec):
            try:
                candidate.elements()
            except (TypeError, ValueError):
                continue
            if (code := candidate.code()) in tried:
                continue
            tried.add(code)
            if (found := fault_of(candidate)) and (found.check == fault.check or not found.shrinks):
                spec, fault = candidate, found
                break
        else:
            break
    return spec, fault


def _simpler(spec: CaseSpec) -> Iterator[CaseSpec]:
    op = spec.subject.op
    yield replace(spec, layouts={}, collapsed={})
    if spec.further:
        yield replace(spec, further=())
        yield replace(spec, values={**spec.values, **spec.further[0]}, further=spec.further[1:])
        yield replace(spec, further=spec.further[:-1])
    for name, variadic in size_symbols(op).items():
        value = spec.values[name]
        if not variadic:
            yield from (spec.with_value(name, size) for size in _SIZES if size < value)
            continue
        for i in range(len(value)):
            yield spec.with_value(name, value[:i] + value[i + 1 :])
        for i in range(1, len(value)):
            yield spec.with_value(name, (*value[: i - 1], value[i - 1] * value[i], *value[i + 1 :]))
        for i, now in enumerate(value):
            for size in (size for size in _SIZES if size < now):
                yield spec.with_value(name, (*value[:i], size, *value[i + 1 :]))
    for tensor in op.inputs:
        yield replace(spec, layouts={**spec.layouts, tensor.name: "contiguous"})
        if tensor.optional:
            yield replace(spec, absent=spec.absent | {tensor.name})
    for attribute in op.attributes:
        yield spec.with_value(attribute.name, attribute_values(attribute)[0])
    for name, choices in op.dtypes:
        single = DType("float32", literal=True)
        yield spec.with_value(name, single if single in choices else choices[0])
    yield replace(spec, seed=0)
