"""Read `aliases`: other names for an op, its arguments and its enum values."""

from __future__ import annotations

from dataclasses import replace

from ..ir.ops import Attribute, Op
from ..source.diagnostics import brief
from ..source.fields import Fields
from ..source.names import PACKAGE_NAMES, Namespace, check_name


def read_aliases(op: Op, fields: Fields, names: Namespace) -> Op:
    """Apply `other name: target`, where a target is the op, an argument, or `[attribute.]value`."""
    report = fields.report
    args = {arg.name: arg for arg in op.args}
    values: dict[str, list[tuple[str, str]]] = {}
    for attribute in op.attributes:
        for value in attribute.choices:
            for spelling in (value, f"{attribute.name}.{value}"):
                values.setdefault(spelling, []).append((attribute.name, value))
    what = f"`{op.name}`, one of its arguments or an enum value"
    op_aliases, arg_aliases = [], []
    for alias, target in fields.scalar_mapping("aliases"):
        if not fields.knows(target, "aliases", [op.name, *args, *values], what):
            continue
        if target.text == op.name:
            if check_name(alias, "an op", report, PACKAGE_NAMES):
                op_aliases.append(alias.text)
        elif target.text in args:
            reserved = ("generator",) if op.random else ()
            if check_name(alias, "an argument", report, reserved):
                names.claim(alias.text, "an alias", alias.span)
                arg_aliases.append((alias.text, target.text))
        else:
            for name, value in values[target.text]:
                enum = args[name]
                assert isinstance(enum, Attribute)
                if alias.text in enum.choices:
                    message = f"the alias `{brief(alias.text)}` is already a value of `{name}`"
                    report.error(alias.span, "duplicate-name", message)
                args[name] = replace(
                    enum, value_aliases=tuple(sorted([*enum.value_aliases, (alias.text, value)]))
                )
    return replace(
        op, args=tuple(args.values()), aliases=tuple(op_aliases), arg_aliases=tuple(arg_aliases)
    )
