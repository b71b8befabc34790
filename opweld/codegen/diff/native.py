"""Compare two versions of a native library."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ..emit.signatures import defaulted
from ..frontend.backward import may_be_float
from ..ir.ops import Attribute, Op, Tensor, Value
from .calls import (
    Change,
    Returned,
    Slot,
    breaking,
    compare_gradients,
    compare_returns,
    compare_slots,
    compatible,
    unproven,
)
from .dtypes import compare_dtypes
from .rules import compare_rules, never_returned

_WIDENINGS = (("int", "float"), ("enum", "str"))


def compare_libraries(old: Iterable[Op], new: Iterable[Op]) -> Iterator[tuple[str, Change]]:
    """Each change, with the name of the op that it is in."""
    callable_as = {name: op for op in new for name in (op.name, *op.aliases)}
    matched: set[str] = set()
    for before in old:
        successors: dict[str, Op] = {}
        for name in (before.name, *before.aliases):
            if after := callable_as.get(name):
                successors[after.name] = after
            else:
                what = "op" if name == before.name else f"alias `{name}`"
                yield before.name, breaking(f"the {what} is removed")
        matched |= successors.keys()
        for after in successors.values():
            yield from ((before.name, change) for change in compare_ops(before, after))
    for name in dict.fromkeys(op.name for op in callable_as.values() if op.name not in matched):
        yield name, compatible("the op is added")


def compare_ops(old: Op, new: Op) -> list[Change]:
    if old == new:
        return []
    accepted = {**{arg.name: arg.name for arg in new.args}, **dict(new.arg_aliases)}
    renamed = {arg.name: accepted[arg.name] for arg in old.args if arg.name in accepted}
    args = {arg.name: arg for arg in new.args}
    changes = [*_compare_names(old, new, accepted, renamed)]
    changes += compare_slots(_slots(old), _slots(new), renamed)
    for before in old.args:
        if before.name in renamed:
            changes += _compare_arguments(before, args[renamed[before.name]])
    known = {output.name for output in old.outputs}
    changes += compare_returns(
        [Returned(output.name, output.intermediate) for output in old.outputs],
        [
            Returned(
                output.name,
                output.intermediate,
                output.name not in known and never_returned(output, old, new, renamed),
            )
            for output in new.outputs
        ],
    )
    changes += compare_dtypes(old, new, renamed)
    changes += compare_rules(old, new, renamed)
    changes += _compare_gradients(old, new, renamed)
    changes += _compare_bodies(old, new, renamed)
    return changes or [compatible("only its documentation or its spelling has changed")]


def _slots(op: Op) -> list[Slot]:
    optional = defaulted(op)
    slots = [Slot(arg.name, arg.name not in optional, arg.keyword_only) for arg in op.args]
    return [*slots, *([Slot("generator", False, True)] if op.random else [])]


def _compare_names(
    old: Op, new: Op, accepted: Mapping[str, str], renamed: Mapping[str, str]
) -> Iterator[Change]:
    if old.name in new.aliases:
        yield compatible(f"the op is renamed `{new.name}`, with an alias")
    for alias in new.aliases:
        if alias not in (old.name, *old.aliases):
            yield compatible(f"the alias `{alias}` is added")
    for alias, name in old.arg_aliases:
        if alias not in accepted or accepted[alias] != renamed.get(name):
            yield breaking(f"`{alias}` is no longer an alias of `{name}`")
    for alias, name in new.arg_aliases:
        if alias not in renamed and alias not in dict(old.arg_aliases):
            yield compatible(f"the alias `{alias}` of `{name}` is added")
    if len(set(renamed.values())) < len(renamed):
        yield breaking("two arguments are now aliases of one, so a call cannot give both")


def _compare_arguments(old: Tensor | Attribute, new: Tensor | Attribute) -> Iterator[Change]:
    name = f"`{old.name}`"
    if isinstance(old, Attribute) and isinstance(new, Attribute):
        yield from _compare_attributes(old, new)
    elif isinstance(old, Attribute) or isinstance(new, Attribute):
        yield breaking(f"{name} was {old.type_text} and is {new.type_text}")
    elif old.optional != new.optional:
        yield Change(old.optional, f"{name} is {'no longer' if old.optional else 'now'} optional")


def _compare_attributes(old: Attribute, new: Attribute) -> Iterator[Change]:
    name = f"`{old.name}`"
    was, _, was_default = old.type_text.partition(" = ")
    now, _, now_default = new.type_text.partition(" = ")
    if (old.kind, old.is_list) != (new.kind, new.is_list):
        wider = old.is_list == new.is_list and (old.kind, new.kind) in _WIDENINGS
        yield Change(not wider, f"the type of {name} was {was} and is {now}")
    before, after = _spellings(old), _spellings(new)
    if old.kind == new.kind:
        for word, value in before.items():
            if word not in after:
                yield breaking(f"the value `{word}` of {name} is removed")
            elif after[word] != after.get(value, after[word]):
                yield breaking(f"the value `{word}` of {name} now means `{after[word]}`")
        for word in after:
            if word not in before:
                yield compatible(f"the value `{word}` of {name} is added")
        if len({after.get(value, value) for value in old.choices}) < len(old.choices):
            yield breaking(f"two values of {name} now mean the same")
    if old.has_default and new.has_default and _respell(old.default, after) != new.default:
        yield breaking(f"the default of {name} was {was_default} and is {now_default}")


def _spellings(attribute: Attribute) -> dict[str, str]:
    return {**{value: value for value in attribute.choices}, **dict(attribute.value_aliases)}


def _respell(value: Value, spellings: Mapping[str, str]) -> Value:
    if isinstance(value, tuple):
        return tuple(_respell(item, spellings) for item in value)
    return spellings.get(value, value) if isinstance(value, str) else value


def _differentiable(op: Op) -> list[str]:
    if op.composite:
        return [tensor.name for tensor in op.inputs if may_be_float(tensor.dtype, op)]
    return [*dict(op.gradient.sources)] if op.gradient else []


def _compare_gradients(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    was = [renamed.get(name, name) for name in _differentiable(old)]
    yield from compare_gradients(was, _differentiable(new))
    if old.gradient and new.composite:
        yield breaking(f"the gradient op `{old.gradient.op.name}` is removed")
    if not (old.gradient and new.gradient):
        return
    before, after = old.gradient.op, new.gradient.op
    if before.name != after.name:
        yield breaking(f"the gradient op `{before.name}` is renamed `{after.name}`")
    if {renamed.get(name, name) for name in old.gradient.saves} != {*new.gradient.saves}:
        saves = ", ".join(new.gradient.saves) or "nothing"
        yield compatible(f"the gradient now saves {saves}; only `raw.{after.name}` shows this")
    if [output.name for output in before.outputs] != [output.name for output in after.outputs]:
        outputs = ", ".join(output.name for output in after.outputs)
        yield compatible(f"`raw.{after.name}` now returns ({outputs})")
    yield from (compatible(f"the gradient's {text}") for text in _moved(before, after))


def _compare_bodies(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    yield from map(compatible, _moved(old, new))
    for was_output, output in zip(old.public_outputs, new.public_outputs, strict=False):
        if was_output.layout != output.layout:  # A caller may `view` it, or pass on its address.
            yield breaking(f"the layout of `{output.name}` is now {[*output.layout] or 'C order'}")
    if old.autocast != new.autocast:
        yield breaking(f"`autocast` is now `{new.autocast}`, which changes the outputs' dtypes")
    if old.infer_meta != new.infer_meta:
        text = f"`infer_meta` was `{old.infer_meta or None}` and is `{new.infer_meta or None}`"
        yield unproven(text, "it accepts and gives the same")
    if old.formula and new.formula:
        if old.formula.text != new.formula.text:
            yield compatible("its formula has changed, and its results may have")
        before, after = dict(old.formula.absent), dict(new.formula.absent)
        for name in (tensor.name for tensor in old.inputs if tensor.optional):
            was, now = before.get(name, 0.0), after.get(renamed.get(name, name), 0.0)
            if was != now:
                yield breaking(f"an absent `{name}` read as {was} and reads as {now}")
    if old.random and new.random and old.random.text != new.random.text:
        yield compatible(f"it now draws when `{new.random}`")


def _moved(old: Op, new: Op) -> Iterator[str]:
    for key in ("kernel", "reference", "composite"):
        if (now := getattr(new, key)) and now != getattr(old, key):
            spelt = now if isinstance(now, str) else ", ".join(map(": ".join, now))
            yield f"`{key}` is now `{spelt}`"
