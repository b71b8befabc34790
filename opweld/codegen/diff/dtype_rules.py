"""The dtypes that one call has: what autocast makes of its inputs, and what InferMeta gives."""

from __future__ import annotations

from ...runtime.dtype_names import DTYPE_NAMES
from ..ir.ops import DType, Op

Dtypes = dict[str, str]
"""A dtype for each of some names. An argument that is absent is left out."""

AUTOCAST_DTYPES = ("float16", "bfloat16")
CASTABLE = (*AUTOCAST_DTYPES, "float32")


def typed_arguments(op: Op) -> dict[str, DType]:
    """The inputs and the `dtype` attributes. Such an attribute is a symbol of its own."""
    return {tensor.name: tensor.dtype for tensor in op.inputs} | {
        attribute.name: DType(attribute.name)
        for attribute in op.attributes
        if attribute.kind == "dtype" and not attribute.is_list
    }


def possible(op: Op, rule: DType) -> list[str]:
    """The dtypes that a rule may stand for in some call."""
    choices: dict[str, list[str]] = {}

    def expand(rule: DType) -> list[str]:
        names = [rule.name] if rule.literal else choices.get(rule.name, DTYPE_NAMES)
        return [_accumulator(name) if rule.accumulator else name for name in names]

    for symbol, rules in op.dtypes:
        choices[symbol] = [*dict.fromkeys(name for choice in rules for name in expand(choice))]
    return expand(rule)


def results(op: Op, call: Dtypes) -> Dtypes | None:
    """The outputs' dtypes, or None if the call is refused."""
    bound = {arg.name: call.get(arg.name) or str(arg.default) for arg in op.attributes}
    given = [(tensor.dtype, call[tensor.name]) for tensor in op.inputs if tensor.name in call]
    for symbol, choices in op.dtypes:
        allowed = [_resolve(choice, bound) for choice in choices]
        bound[symbol] = next((dtype for rule, dtype in given if rule == DType(symbol)), allowed[0])
        if bound[symbol] not in allowed:
            return None
    if any(_resolve(rule, bound) != dtype for rule, dtype in given):
        return None
    return {output.name: _resolve(output.dtype, bound) for output in op.outputs}


def autocast(op: Op, call: Dtypes, active: str) -> Dtypes:
    """The call once it is cast, by the rules of `runtime.frameworks.torch.autocast`."""
    given = {tensor.name: tensor.dtype for tensor in op.inputs if tensor.name in call}
    if any(call[name] == "float64" for name in given):
        return call
    castable = {name: rule for name, rule in given.items() if call[name] in CASTABLE}
    lowered = (symbol for symbol, choices in op.dtypes if DType(active, literal=True) in choices)
    leading = next(lowered, None) if op.autocast == "lower" else None
    bound: Dtypes = {}

    def target(rule: DType) -> str:
        return "float32" if rule.accumulator else bound.get(rule.name, rule.name)

    for symbol, choices in op.dtypes:
        present = {call[name] for name, rule in castable.items() if rule == DType(symbol)}
        kept = [*present] if len(present) == 1 else []
        preferred = [active] if symbol == leading else [*kept, "float32", active]
        if found := next((dtype for dtype in preferred if dtype in map(target, choices)), None):
            bound[symbol] = found
    targets = {name: target(rule) for name, rule in castable.items()}
    return call | {name: dtype for name, dtype in targets.items() if dtype in CASTABLE}


def _resolve(rule: DType, bound: Dtypes) -> str:
    name = rule.name if rule.literal else bound[rule.name]
    return _accumulator(name) if rule.accumulator else name


def _accumulator(dtype: str) -> str:
    return dtype if dtype == "float64" else "float32"
