"""What every dialect shares: a change, and how a call meets a list of parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple


class Change(NamedTuple):
    breaks: bool
    text: str


def breaking(text: str) -> Change:
    return Change(True, text)


def compatible(text: str) -> Change:
    return Change(False, text)


def unproven(text: str, claim: str) -> Change:
    return breaking(f"{text}; counted as breaking, as it cannot be proved that {claim}")


class Slot(NamedTuple):
    """A parameter, as a call sees it."""

    name: str
    required: bool
    keyword_only: bool


def compare_slots(
    old: Sequence[Slot], new: Sequence[Slot], renamed: Mapping[str, str]
) -> Iterator[Change]:
    """Whether each way to pass the old arguments still binds. `renamed` maps old names to new."""
    slots = {slot.name: slot for slot in new}
    kept = [(slot, slots.get(renamed.get(slot.name, slot.name))) for slot in old]
    for before, after in kept:
        if after is None:
            yield breaking(f"the argument `{before.name}` is removed")
            continue
        if after.required != before.required:
            what = "must now be given" if after.required else "may now be left out"
            yield Change(after.required, f"`{before.name}` {what}")
        if after.keyword_only != before.keyword_only:
            what = "is now keyword-only" if after.keyword_only else "may now be given by position"
            yield Change(after.keyword_only, f"`{before.name}` {what}")
    survivors = {after.name for _, after in kept if after}
    for slot in new:
        if slot.name not in survivors:
            kind = "required" if slot.required else "optional"
            yield Change(slot.required, f"the {kind} argument `{slot.name}` is added")
    was = [after.name if after else "" for before, after in kept if not before.keyword_only]
    now = [slot.name for slot in new if not slot.keyword_only]
    for position, name in enumerate(was):
        if name in now and now.index(name) != position:
            yield breaking(
                f"positional arguments are reordered: `{name}` moves from position "
                f"{position + 1} to {now.index(name) + 1}"
            )
            break


class Returned(NamedTuple):
    """An output, as a caller sees it."""

    name: str
    intermediate: bool


def compare_returns(old: Sequence[Returned], new: Sequence[Returned]) -> Iterator[Change]:
    before = {output.name: output for output in old}
    after = {output.name: output for output in new}
    for name, output in before.items():
        if name not in after:
            yield breaking(f"the {_kind(output)} `{name}` is removed")
        elif after[name].intermediate != output.intermediate:
            what = "public" if output.intermediate else "intermediate"
            yield breaking(f"the output `{name}` is now {what}, which changes what a call returns")
    for name, output in after.items():
        if name in before:
            continue
        if output.intermediate:
            yield compatible(f"the {_kind(output)} `{name}` is added")
        else:
            yield breaking(
                f"the public output `{name}` is added, which changes what a call returns"
            )
    was = [name for name in before if name in after]
    if was != (now := [name for name in after if name in before]):
        yield breaking(f"outputs are reordered: ({', '.join(was)}) is now ({', '.join(now)})")


def compare_gradients(old: Sequence[str], new: Sequence[str]) -> Iterator[Change]:
    """`old` and `new` name the inputs that have a gradient."""
    for name in old:
        if name not in new:
            yield breaking(f"the gradient of `{name}` is removed")
    for name in new:
        if name not in old:
            yield compatible(f"the gradient of `{name}` is added")


def _kind(output: Returned) -> str:
    return "intermediate output" if output.intermediate else "output"
