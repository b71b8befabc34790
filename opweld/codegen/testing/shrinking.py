"""Make a failing call as small and as plain as it can be while it still fails the same check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..ir import DType
from .drawing import WIDTHS
from .faults import Fault
from .recipes import Recipe, attribute_values, size_symbols

_MAX_CHECKS = 300
_SIZES = sorted({*range(1, 18), *WIDTHS})


def shrink(
    recipe: Recipe, fault: Fault, fault_of: Callable[[Recipe], Fault | None]
) -> tuple[Recipe, Fault]:
    tried = {recipe.code()}
    while fault.shrinks and len(tried) < _MAX_CHECKS:
        for candidate in _simpler(recipe):
            try:
                candidate.elements()
            except (TypeError, ValueError):
                continue
            if (code := candidate.code()) in tried:
                continue
            tried.add(code)
            if (found := fault_of(candidate)) and (found.check == fault.check or not found.shrinks):
                recipe, fault = candidate, found
                break
        else:
            break
    return recipe, fault


def _simpler(recipe: Recipe) -> Iterator[Recipe]:
    op = recipe.subject.op
    yield replace(recipe, layouts={}, collapsed={})
    for name, variadic in size_symbols(op).items():
        value = recipe.values[name]
        if not variadic:
            yield from (recipe.with_value(name, size) for size in _SIZES if size < value)
            continue
        for i in range(len(value)):
            yield recipe.with_value(name, value[:i] + value[i + 1 :])
        for i in range(1, len(value)):
            yield recipe.with_value(
                name, (*value[: i - 1], value[i - 1] * value[i], *value[i + 1 :])
            )
        for i, now in enumerate(value):
            for size in (size for size in _SIZES if size < now):
                yield recipe.with_value(name, (*value[:i], size, *value[i + 1 :]))
    for each in op.inputs:
        yield replace(recipe, layouts={**recipe.layouts, each.name: "contiguous"})
        if each.optional:
            yield replace(recipe, absent=recipe.absent | {each.name})
    for attribute in op.attributes:
        yield recipe.with_value(attribute.name, attribute_values(attribute)[0])
    for name, choices in op.dtypes:
        single = DType("float32", literal=True)
        yield recipe.with_value(name, single if single in choices else choices[0])
    yield replace(recipe, seed=0)
