"""Compare the dtypes that two versions of an op accept and return, by listing every combination."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

from ..ir.ops import DType, Op
from .calls import Change, breaking, compatible, unproven
from .dtype_rules import (
    AUTOCAST_DTYPES,
    CASTABLE,
    Dtypes,
    autocast,
    possible,
    results,
    typed_arguments,
)

_MAX_COMBINATIONS = 20_000
_WIDE = {"float64", "int64"}


def compare_dtypes(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    """`renamed` maps each old argument that still exists to its new name."""
    if _rules(old) == _rules(new):
        return
    choices = _choices(old, new, renamed)
    if math.prod(map(len, choices)) > _MAX_COMBINATIONS:
        yield unproven("the dtype rules have changed", "they are no narrower")
        return
    calls = [
        {name: dtype for part in parts for name, dtype in part.items()}
        for parts in itertools.product(*choices)
    ]
    respelt = [{renamed[name]: dtype for name, dtype in call.items()} for call in calls]
    before = [results(old, call) for call in calls]
    after = [results(new, call) for call in respelt]
    had, has = ([*itertools.compress(calls, side)] for side in (before, after))
    faults = [f"{text} no longer accepted" for text in _lost(had, has)]
    changed: dict[str, str] = {}
    for found in map(_output_faults, calls, before, after):
        changed = found | changed
    faults += changed.values()
    faults = faults or [*_autocast_faults(old, new, calls, renamed)]
    yield from map(breaking, faults)
    yield from (compatible(f"{text} now accepted") for text in _lost(has, had))
    if old.autocast != new.autocast and not faults:
        yield compatible(f"`autocast` is now `{new.autocast}`, which changes no output's dtype")


def _rules(op: Op) -> object:
    tensors = [(tensor.name, tensor.dtype) for tensor in (*op.inputs, *op.outputs)]
    return op.dtypes, tensors, op.autocast


def _choices(old: Op, new: Op, renamed: Mapping[str, str]) -> list[list[Dtypes]]:
    """The dtypes to try for each group of arguments that both versions treat alike."""
    groups: dict[tuple[DType, DType], list[str]] = {}
    rules = typed_arguments(new)
    for name, rule in typed_arguments(old).items():
        if renamed.get(name) in rules:
            groups.setdefault((rule, rules[renamed[name]]), []).append(name)
    optional = {arg.name for arg in old.args if arg.optional}
    choices = []
    for (was, now), names in groups.items():
        dtypes = [*possible(old, was), *possible(new, now)]
        # Autocast lets in any of its dtypes, and any mixture of them, but ends in a fixed one.
        varies = not {*dtypes}.isdisjoint(CASTABLE) and not (was == now and was.literal)
        dtypes += CASTABLE if varies else ()
        tried = [dict.fromkeys(names, dtype) for dtype in dict.fromkeys(dtypes)]
        if varies and len(names) > 1:
            tried.append(dict.fromkeys(names, "float32") | {names[0]: "float16"})
        if optional.issuperset(names) and not (
            was == now and was.literal and was.name not in _WIDE
        ):
            tried.append({})
        choices.append(tried)
    return choices


def _lost(had: list[Dtypes], has: list[Dtypes]) -> Iterator[str]:
    """What `had` holds and `has` does not: whole dtypes, then one combination of the rest."""
    whole, kept = {tuple(call.items()) for call in has}, {i for call in has for i in call.items()}
    lost = [call for call in had if tuple(call.items()) not in whole]
    gone: dict[str, list[str]] = {}
    for name, dtype in dict.fromkeys(item for call in lost for item in call.items()):
        if (name, dtype) not in kept:
            gone.setdefault(dtype, []).append(f"`{name}`")
    for dtype, arguments in gone.items():
        yield f"the dtype {dtype} for {', '.join(arguments)} is"
    if rest := [call for call in lost if kept.issuperset(call.items())]:
        yield f"dtype combinations such as {_format(rest[0])} are"


def _output_faults(call: Dtypes, before: Dtypes | None, after: Dtypes | None) -> dict[str, str]:
    """Each output whose dtype would break this call, to the reason."""
    if before is None or after is None:
        return {}
    faults = {}
    for name, dtype in after.items():
        if before.get(name, dtype) != dtype:
            faults[name] = f"the output `{name}` was {before[name]} and is {dtype}"
        elif dtype in _WIDE and _WIDE.isdisjoint([*call.values(), *before.values()]):
            faults[name] = f"the output `{name}` is {dtype}, which needs `jax_enable_x64`"
    return {name: f"{text}, for {_format(call)}" for name, text in faults.items()}


def _autocast_faults(
    old: Op, new: Op, calls: list[Dtypes], renamed: Mapping[str, str]
) -> Iterator[str]:
    """The first call that autocast no longer serves alike."""
    reads_dtypes = _reads_dtypes(new)
    for active, call in itertools.product(AUTOCAST_DTYPES, calls):
        was = autocast(old, call, active)
        if (before := results(old, was)) is None:
            continue
        now = autocast(new, {renamed[name]: dtype for name, dtype in call.items()}, active)
        after = results(new, now)
        faults = [*_output_faults(call, before, after).values()]
        if after is None:
            faults.append(f"{_format(call)} is no longer accepted")
        elif reads_dtypes and [*was.values()] != [*now.values()]:
            faults.append(f"its rules now see {_format(now)} where they saw {_format(was)}")
        if faults:
            yield f"under autocast to {active}, {faults[0]}"
            return


def _reads_dtypes(op: Op) -> bool:
    tensors = (*op.inputs, *op.outputs)
    expressions = [
        *op.rules,
        *(value for _, value in op.lets),
        *(dim.size for tensor in tensors for dim in tensor.dims),
        *(output.when for output in op.outputs if output.when),
    ]
    return bool(op.infer_meta) or any(
        ".dtype" in expression.text or not expression.names.isdisjoint(dict(op.dtypes))
        for expression in expressions
    )


def _format(call: Dtypes) -> str:
    return f"({', '.join(f'{name}: {dtype}' for name, dtype in call.items())})"
