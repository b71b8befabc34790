"""Turn an imported op's legacy names into `aliases`, and note each one that cannot be."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..source.diagnostics import brief, quoted
from .model import LegacyNames

Aliases = dict[str, str]


def choose_aliases(
    op: str,
    arguments: Mapping[str, str],
    legacy: LegacyNames,
    faults: Callable[[Aliases], list[str]],
) -> tuple[Aliases, list[str]]:
    """The aliases and the notes.

    `arguments` maps Paddle's names to the native ones. `faults` gives what the native reader
    says against the op with some aliases.
    """
    notes = []
    wanted = [(legacy.op, op)] if legacy.op not in ("", op) else []
    for name, alias in legacy.arguments.items():
        if alias in (name, arguments.get(name)):
            continue
        if name not in arguments:
            notes.append(left_out(alias, f"the op has no argument `{brief(name)}`"))
        elif arguments[name] == op:
            notes.append(left_out(alias, f"an alias of `{op}` would name the op, not its argument"))
        else:
            wanted.append((alias, arguments[name]))
    aliases = dict(wanted)
    if len(aliases) < len(wanted) or (aliases and faults(aliases)):
        aliases = {}
        for alias, target in wanted:
            if alias in aliases:
                notes.append(
                    left_out(alias, f"it stands for `{aliases[alias]}`, so not for `{target}`")
                )
            elif reasons := faults({**aliases, alias: target}):
                notes.append(left_out(alias, reasons[0]))
            else:
                aliases[alias] = target
    unaliased = {
        "outputs": [alias for name, alias in legacy.outputs.items() if alias != name],
        "backward ops": [alias for name, alias in legacy.gradients.items() if alias != name],
        "attributes given as tensors": legacy.tensors,
    }
    for what, names in unaliased.items():
        if names:
            listed = quoted(map(brief, dict.fromkeys(names)))
            notes.append(f"{what} have no aliases, so their legacy names are left out: {listed}")
    return aliases, notes


def left_out(alias: str, reason: str) -> str:
    return f"the legacy name `{brief(alias)}` is left out: {reason}"
