"""Compare two versions of Paddle's or OneFlow's files."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from ..upstream.defaults import evaluate
from ..upstream.describe import plain_data
from ..upstream.model import Catalog, Entry, Parameter, Signature
from .calls import (
    Change,
    Returned,
    Slot,
    breaking,
    compare_gradients,
    compare_returns,
    compare_slots,
    compatible,
)

_WIDER = {
    "int": ("int64_t", "long", "float", "double", "Scalar", "Scalar(int)", "Scalar(int64_t)"),
    "int64_t": ("long", "Scalar", "Scalar(int64_t)"),
    "float": ("double", "Scalar", "Scalar(float)", "Scalar(double)"),
    "double": ("Scalar", "Scalar(double)"),
    "int[]": ("int64_t[]", "IntArray"),
    "int64_t[]": ("IntArray",),
    "float[]": ("double[]",),
    "Scalar(int)": ("Scalar(int64_t)",),
    "Scalar(float)": ("Scalar(double)",),
    "Int": ("Int32", "Int64", "Float", "Double", "Scalar"),
    "Int32": ("Int", "Int64", "Float", "Double", "Scalar"),
    "Int64": ("Scalar",),
    "Float": ("Double", "Scalar"),
    "Double": ("Scalar",),
    "IntList": ("Int32List", "Int64List"),
    "Int32List": ("IntList", "Int64List"),
    "FloatList": ("DoubleList",),
}
"""Each type, to those that accept whatever it does."""

_JUDGED_KEYS = (
    "op", "backward_op", "name", "args", "output", "signature", "optional", "intermediate",
    "bind_python", "support_dygraph_mode",
)  # fmt: skip


def compare_catalogs(old: Catalog, new: Catalog) -> Iterator[tuple[str, Change]]:
    """Each change, with the name of the entry that it is in."""
    before, after = old.entries, new.entries
    for name, entry in before.items():
        if name not in after:
            yield name, breaking(f"the {_noun(entry)} is removed")
            continue
        changes = [
            *_compare_interfaces(entry, after[name], old.dialect == "Paddle"),
            *_compare_links(entry, after[name], before, after),
            *_compare_other_keys(entry, after[name]),
        ]
        yield from ((name, change) for change in changes)
    for name, entry in after.items():
        if name not in before:
            yield name, compatible(f"the {_noun(entry)} is added")


def _noun(entry: Entry) -> str:
    return "backward op" if entry.is_backward else "op"


def _compare_interfaces(old: Entry, new: Entry, is_paddle: bool) -> Iterator[Change]:
    if old.in_python != new.in_python:
        state = "no longer" if old.in_python else "now"
        yield Change(old.in_python, f"it can {state} be called from Python")
    if old.is_backward and new.is_backward:
        # Only generated code calls a backward op, so what matters is the gradients that it gives.
        was, now = (
            [r.name.removesuffix("_grad") for r in e.signatures[0].results] for e in (old, new)
        )
        yield from compare_gradients(was, now)
        if _passed(old) != _passed(new):
            yield compatible("its arguments have changed")
    elif len(old.signatures) == len(new.signatures) == 1:
        yield from _compare_signatures(old.signatures[0], new.signatures[0], is_paddle)
    else:
        yield from _compare_overloads(old.signatures, new.signatures)


def _passed(entry: Entry) -> list[object]:
    return [(p.name, p.type_name, p.optional, _default(p)) for p in entry.signatures[0].parameters]


def _compare_overloads(old: tuple[Signature, ...], new: tuple[Signature, ...]) -> Iterator[Change]:
    """Each old overload must be served by a new one, and the first that fits a call wins."""
    used: list[int] = []
    for signature in old:
        options = [list(_compare_signatures(signature, other, False)) for other in new]
        costs = [(sum(c.breaks for c in o), len(o), i in used) for i, o in enumerate(options)]
        best = costs.index(min(costs))
        if not any(change.breaks for change in options[best]):
            used.append(best)
        elif len(new) < len(old):
            yield breaking(f"the overload `{signature}` is removed")
            continue
        yield from (c._replace(text=f"in `{signature}`, {c.text}") for c in options[best])
    if used != sorted(used):
        yield breaking("overloads are reordered, and a call takes the first that fits")
    if len(used) == len(old):
        for position, signature in enumerate(new):
            if position not in used:
                early = position < max(used)
                why = "; counted as breaking, as it is tried before an old one" if early else ""
                yield Change(early, f"the overload `{signature}` is added{why}")


def _compare_signatures(old: Signature, new: Signature, is_paddle: bool) -> Iterator[Change]:
    yield from compare_slots(_slots(old), _slots(new), {})
    parameters = {parameter.name: parameter for parameter in new.parameters}
    for before in old.parameters:
        if after := parameters.get(before.name):
            yield from _compare_parameters(before, after, is_paddle)
    was, now = (
        [Returned(r.name or "result", r.intermediate) for r in s.results] for s in (old, new)
    )
    yield from compare_returns(was, now)
    results = {result.name: result for result in new.results}
    for result in old.results:
        name, other = result.name or "result", results.get(result.name, result)
        if other.type_name != result.type_name:
            yield breaking(f"the output `{name}` was {result.type_name} and is {other.type_name}")
        if other.optional != result.optional:
            state = "now" if other.optional else "no longer"
            yield Change(other.optional, f"the output `{name}` is {state} optional")


def _slots(signature: Signature) -> list[Slot]:
    # Paddle gives an optional tensor no default, but one at the end can be left out.
    last = takewhile(
        lambda parameter: parameter.default or parameter.optional, reversed(signature.parameters)
    )
    omissible = {parameter.name for parameter in last}
    return [
        Slot(
            parameter.name,
            not parameter.default and parameter.name not in omissible,
            parameter.keyword_only,
        )
        for parameter in signature.parameters
    ]


def _compare_parameters(old: Parameter, new: Parameter, is_paddle: bool) -> Iterator[Change]:
    name = f"`{old.name}`"
    if old.type_name != new.type_name:
        was, now = (
            parameter.type_name.removesuffix(f"[{parameter.repeat}]") for parameter in (old, new)
        )
        wider = old.repeat in (0, new.repeat) and now in (was, *_WIDER.get(was, ()))
        yield Change(not wider, f"the type of {name} was {old.type_name} and is {new.type_name}")
    if is_paddle and old.optional != new.optional:
        yield Change(old.optional, f"{name} is {'no longer' if old.optional else 'now'} optional")
    if old.default and new.default and _default(old) != _default(new):
        yield breaking(f"the default of {name} was {old.default.text} and is {new.default.text}")


def _default(parameter: Parameter) -> object:
    """Its value, so that `0.5f` equals `0.5`; or its text, if it has none that can be read."""
    if default := evaluate(parameter):
        return "value", default.value
    return parameter.default and "".join(parameter.default.text.split())


def _compare_links(
    old: Entry, new: Entry, before: dict[str, Entry], after: dict[str, Entry]
) -> Iterator[Change]:
    was, now = (entry.backward.text if entry.backward else "" for entry in (old, new))
    if was and not now:
        yield breaking(f"the gradient `{was}` is removed")
    elif now and not was:
        yield compatible(f"the gradient `{now}` is added")
    elif was != now:
        yield compatible(f"the gradient was `{was}` and is `{now}`")
        if was in before and now in after:
            yield from _compare_interfaces(before[was], after[now], True)


def _compare_other_keys(old: Entry, new: Entry) -> Iterator[Change]:
    was, now = plain_data(old.node), plain_data(new.node)
    for key in dict.fromkeys([*was, *now]):
        if key == "inplace" and key in was and key not in now:
            yield breaking("the in-place form is removed")
        elif key not in (*_JUDGED_KEYS, "backward") and _bare(was.get(key)) != _bare(now.get(key)):
            state = "is added" if key not in was else "has changed" if key in now else "is removed"
            yield compatible(f"`{key}` {state}")


def _bare(value: object) -> str:
    return "".join(str(value).split())
