"""Compare the arguments of two versions of an op, in its functions and under `torch.ops`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..emit.signatures import defaulted
from ..frontend.backward import may_be_float
from ..ir.ops import Attribute, Op, Tensor, Value
from .calls import Change, Slot, breaking, compare_slots, compatible


def kept_arguments(old: Op, new: Op) -> dict[str, str]:
    """Each old argument that still exists, to its new name."""
    accepted = _accepted(new)
    return {arg.name: accepted[arg.name] for arg in old.args if arg.name in accepted}


def spellings(attribute: Attribute) -> dict[str, str]:
    """Each way to write a value of an enum, to that value."""
    return {**{value: value for value in attribute.choices}, **dict(attribute.value_aliases)}


def differentiable(op: Op) -> list[str]:
    """The inputs that get a gradient."""
    if op.composite:
        return [tensor.name for tensor in op.inputs if may_be_float(tensor.dtype, op)]
    return [*dict(op.gradient.sources)] if op.gradient else []


def compare_signatures(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    yield from _compare_aliases(old, new, renamed)
    changes = [*compare_slots(_slots(old), _slots(new), renamed)]
    yield from changes
    if old.random and not new.random:
        yield breaking("the argument `generator` is removed")
    elif new.random and not old.random:
        yield compatible("the optional argument `generator` is added")
    if not any(change.breaks for change in changes):
        yield from compare_schemas(old, new, renamed)
    args = {arg.name: arg for arg in new.args}
    for before in old.args:
        if before.name in renamed:
            yield from _compare_arguments(before, args[renamed[before.name]])


def compare_schemas(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    """What breaks a caller of `torch.ops`, where no argument is keyword-only."""
    (was, had), (now, has) = _schema(old), _schema(new)
    texts = [change.text for change in compare_slots(was, now, renamed) if change.breaks]
    for role, name in had.items():
        if has.get(role, name) != name:
            texts.append(f"`{name}` is renamed `{has[role]}`")
    yield from (breaking(f"in `torch.ops`, for `{old.name}`, {text}") for text in texts)


def _accepted(op: Op) -> dict[str, str]:
    return {**{arg.name: arg.name for arg in op.args}, **dict(op.arg_aliases)}


def _slots(op: Op) -> list[Slot]:
    optional = defaulted(op)
    return [Slot(arg.name, arg.name not in optional, arg.keyword_only) for arg in op.args]


def _schema(op: Op) -> tuple[list[Slot], dict[str, str]]:
    """The arguments that the runtime's `Schema` has, and its names for those that it appends."""
    taken = {arg.name for arg in (*op.args, *op.outputs)}

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    has_default: dict[str, bool] = {}
    for arg in sorted(op.args, key=lambda arg: arg.keyword_only):
        if isinstance(arg, Attribute):
            has_default[arg.name] = arg.has_default
        elif arg.is_list:
            has_default[arg.name] = False
        elif not arg.shape_only:
            has_default[arg.name] = arg.optional
        else:
            lent = [free(f"{arg.name}_shape"), free(f"{arg.name}_dtype")]
            has_default |= dict.fromkeys([arg.name, *lent] if arg.read_without else lent, True)
    # Only the last arguments may have defaults.
    last = max((i for i, has in enumerate(has_default.values()) if not has), default=-1)
    slots = [Slot(name, i <= last, False) for i, name in enumerate(has_default)]
    appended = {"random_state": op.random, "output_mask": op.forward and op.outputs}
    return slots, {role: free(role) for role, exists in appended.items() if exists}


def _compare_aliases(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    accepted = _accepted(new)
    for name, now in renamed.items():
        if name != now:
            yield breaking(
                f"`{name}` is renamed `{now}`: its alias serves the function, `raw` and "
                f"`infer_meta`, but not {_unserved(old, name)}"
            )
    for alias, name in old.arg_aliases:
        if alias not in accepted or accepted[alias] != renamed.get(name):
            yield breaking(f"`{alias}` is no longer an alias of `{name}`")
    for alias, name in new.arg_aliases:
        if alias not in renamed and alias not in dict(old.arg_aliases):
            yield compatible(f"the alias `{alias}` of `{name}` is added")
    if len(set(renamed.values())) < len(renamed):
        yield breaking("two arguments are now aliases of one, so a call cannot give both")


def _unserved(op: Op, name: str) -> str:
    """Who knows an argument only by its own name."""
    callers = ["`torch.ops` keywords"]
    if op.gradient:
        callers.append(f"the keywords of `{op.gradient.op.name}`")
    if name in differentiable(op):
        callers.append("`vjp`'s gradients and `needs`")
    return ", nor ".join(callers)


def _compare_arguments(old: Tensor | Attribute, new: Tensor | Attribute) -> Iterator[Change]:
    name = f"`{old.name}`"
    if isinstance(old, Attribute) and isinstance(new, Attribute):
        yield from _compare_attributes(old, new)
    elif isinstance(old, Attribute) or isinstance(new, Attribute) or old.is_list != new.is_list:
        yield breaking(f"{name} was {old.type_text} and is {new.type_text}")
    elif old.optional != new.optional:
        yield Change(old.optional, f"{name} is {'no longer' if old.optional else 'now'} optional")


def _compare_attributes(old: Attribute, new: Attribute) -> Iterator[Change]:
    name = f"`{old.name}`"
    was, _, was_default = old.type_text.partition(" = ")
    now, _, now_default = new.type_text.partition(" = ")
    if (old.kind, old.is_list) != (new.kind, new.is_list):
        yield _compare_types(old, new, f"the type of {name} was {was} and is {now}")
    before, after = spellings(old), spellings(new)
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


def _compare_types(old: Attribute, new: Attribute, text: str) -> Change:
    kinds = (old.kind, new.kind) if old.is_list == new.is_list else None
    if kinds == ("int", "float"):
        return breaking(f"{text}, which takes any int but not a symbolic size, as under export")
    if kinds == ("enum", "str") and old.value_aliases:
        return breaking(f"{text}, which has no aliases for its values")
    return Change(kinds != ("enum", "str"), text)


def _respell(value: Value, values: Mapping[str, str]) -> Value:
    if isinstance(value, tuple):
        return tuple(_respell(item, values) for item in value)
    return values.get(value, value) if isinstance(value, str) else value
