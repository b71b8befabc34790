"""Compare the dtypes that two versions of an op accept and return, by listing every combination."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...runtime.dtype_names import DTYPE_NAMES
from ..ir.ops import DType, Op
from .calls import Change, breaking, compatible, unproven

_MAX_COMBINATIONS = 20_000

_Dtypes = dict[str, str]
"""A dtype for each of some names."""


class _TooManyError(Exception):
    pass


def compare_dtypes(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    """`renamed` maps each old argument that still exists to its new name."""
    if _rules(old) == _rules(new):
        return
    typed = _typed_arguments(new)
    shared = {name: renamed[name] for name in _typed_arguments(old) if renamed.get(name) in typed}
    try:
        before, after = _table(old, list(shared)), _table(new, list(shared.values()))
    except _TooManyError:
        yield unproven("the dtype rules have changed", "they are no narrower")
        return
    yield from (breaking(f"{text} no longer accepted") for text in _lost(before, after, [*shared]))
    yield from (compatible(f"{text} now accepted") for text in _lost(after, before, [*shared]))
    changed: dict[str, str] = {}
    for call in filter(after.__contains__, before):
        for name, dtype in before[call].items():
            if (now := after[call].get(name, dtype)) != dtype:
                given = _format(list(shared), call)
                changed.setdefault(name, f"`{name}` was {dtype} and is {now}, for {given}")
    yield from (breaking(f"the output {text}") for text in changed.values())


def _rules(op: Op) -> object:
    tensors = [(tensor.name, tensor.dtype) for tensor in (*op.inputs, *op.outputs)]
    return op.dtypes, tensors


def _typed_arguments(op: Op) -> list[str]:
    attributes = [
        attribute.name
        for attribute in op.attributes
        if attribute.kind == "dtype" and not attribute.is_list
    ]
    return [*(tensor.name for tensor in op.inputs), *attributes]


def _table(op: Op, arguments: list[str]) -> dict[tuple[str, ...], _Dtypes]:
    """Each accepted combination of these arguments' dtypes, to the outputs' dtypes."""
    rules: list[tuple[str, tuple[DType, ...]]] = []
    for attribute in op.attributes:
        if attribute.kind == "dtype" and not attribute.is_list:
            names = DTYPE_NAMES if attribute.name in arguments else [str(attribute.default)]
            rules.append((attribute.name, tuple(DType(name, literal=True) for name in names)))
    bindings: list[_Dtypes] = [{}]
    for symbol, choices in (*rules, *op.dtypes):
        bindings = [
            {**bound, symbol: dtype}
            for bound in bindings
            for dtype in dict.fromkeys(_resolve(choice, bound) for choice in choices)
        ]
        if len(bindings) > _MAX_COMBINATIONS:
            raise _TooManyError
    inputs = {tensor.name: tensor.dtype for tensor in op.inputs}
    return {
        tuple(_resolve(inputs.get(name, DType(name)), bound) for name in arguments): {
            output.name: _resolve(output.dtype, bound) for output in op.outputs
        }
        for bound in bindings
    }


def _resolve(rule: DType, bound: _Dtypes) -> str:
    name = rule.name if rule.literal else bound[rule.name]
    return "float32" if rule.accumulator and name != "float64" else name


def _lost(
    had: Mapping[tuple[str, ...], object], has: Mapping[tuple[str, ...], object], names: list[str]
) -> Iterator[str]:
    """What `had` holds and `has` does not: whole dtypes, then one combination of the rest."""
    lost = [call for call in had if call not in has]
    gone: dict[str, list[str]] = {}
    for i, name in enumerate(names):
        kept = {call[i] for call in has}
        for dtype in dict.fromkeys(call[i] for call in had if call[i] not in kept):
            gone.setdefault(dtype, []).append(f"`{name}`")
        lost = [call for call in lost if call[i] in kept]
    for dtype, arguments in gone.items():
        yield f"the dtype {dtype} for {', '.join(arguments)} is"
    if lost:
        yield f"dtype combinations such as {_format(names, lost[0])} are"


def _format(names: list[str], call: tuple[str, ...]) -> str:
    return f"({', '.join(f'{name}: {dtype}' for name, dtype in zip(names, call, strict=True))})"
