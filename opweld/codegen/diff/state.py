"""Compare what two versions of an op write in place, and what their lists bind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..ir.lists import by_position
from ..ir.ops import Op
from .calls import Change, breaking


def compare_state(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    before, after = dict(old.inplace), dict(new.inplace)
    for name, now in renamed.items():
        if name in before and now not in after:
            yield breaking(f"`{name}` is no longer written in place")
        elif now in after and name not in before:
            yield breaking(f"`{name}` is now written in place, so a call changes it")
        elif name in before and before[name] != after[now]:
            yield breaking(f"`{name}` was given `{before[name]}`, and is given `{after[now]}`")
    for name in after.keys() - renamed.values():
        yield breaking(f"`{name}` is written in place, which changes the schema in `torch.ops`")
    outputs = {output.name: output for output in new.outputs}
    for output in old.outputs:
        if (successor := outputs.get(output.name, output)).is_list != output.is_list:
            yield breaking(f"`{output.name}` was {output.type_text} and is {successor.type_text}")
    if bool(old.lists) < bool(new.lists):
        yield breaking("it now has lists, so autocast leaves its inputs as they are")
    yield from _compare_positions(old, new, renamed)


def _compare_positions(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    """The other comparisons look at one position, where a tie between positions does not show."""
    inputs, was, now = {t.name: t for t in new.inputs}, by_position(old), by_position(new)
    for tensor in (tensor for tensor in old.inputs if tensor.is_list):
        if not (successor := inputs.get(renamed.get(tensor.name, ""))):
            continue
        free = [
            [t.dtype.name in names, *(not dim.size.names.isdisjoint(names) for dim in t.dims)]
            for t, names in ((tensor, was), (successor, now))
        ]
        if sum(free[0]) > sum(free[1]) or any(a > b for a, b in zip(*free, strict=False)):
            yield breaking(f"the tensors of `{tensor.name}` must now agree where they could differ")
