"""What each tensor is to a row kernel: as its plan says, or else as its declared shape shows."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from ..runtime.plan import Call

Lists = Mapping[str, Collection[str] | None]
"""The lists that `rows.plan` takes, by keyword. One that it was not given is None."""


def resolve(call: Call, like: str, axis: int, given: Lists) -> dict[str, set[str]]:
    for key, names in {"like": [like], **given}.items():
        _check_names(call, key, names or ())
    lists = {key: set(names or ()) for key, names in given.items()}
    listed = set[str]().union(*lists.values())
    for name in (name for name in (*call.inputs, *call.outputs) if name not in listed):
        # Read as a row, an input with one value for each row would silently give wrong ones.
        keys = [
            key
            for key in _fitting(call, name, call.shapes[like], axis)
            if given[key] is None or key == "per_row"
        ]
        if len(keys) > 1:
            raise ValueError(
                f"{call.op}: the shape of `{name}` fits both `{keys[0]}` and `{keys[1]}`, "
                "so `rows.plan` must be given it in one of them"
            )
        for key in keys:
            lists[key].add(name)
    return lists


def _check_names(call: Call, key: str, names: Collection[str]) -> None:
    if isinstance(names, str):
        raise TypeError(f"{call.op}: `{key}` of `rows.plan` must be a list, as in [{names!r}]")
    for name in (name for name in names if name not in call.shapes):
        nearest = difflib.get_close_matches(name, call.shapes, n=1)
        hint = f"did you mean `{nearest[0]}`?" if nearest else f"it has {', '.join(call.shapes)}"
        raise ValueError(
            f"{call.op}: `{key}` of `rows.plan` names `{name}`, which is not a tensor of this op; "
            f"{hint}"
        )


def _fitting(call: Call, name: str, full: tuple[str, ...], axis: int) -> list[str]:
    """The lists that a tensor's declared shape fits."""
    dims, is_input = call.shapes[name], name in call.inputs
    if any(dim.startswith("~") for dim in dims):
        return ["broadcast"]
    leading, row = full[:axis], full[axis:]
    counted = row if axis < 0 else leading
    if dims == full or any(dim.startswith("*") for dim in counted):
        return []
    is_flat = dims == row and len(row) == 1 and not row[0].startswith("*")
    fits = {"weights" if is_input else "sums": is_flat, "per_row": dims == leading}
    return [key for key, holds in fits.items() if holds]
