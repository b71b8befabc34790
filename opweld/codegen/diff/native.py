"""Compare two versions of a native library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..emit.aliases import with_gradient_aliases
from ..ir.ops import Library, Op
from .bodies import compare_bodies
from .calls import Change, Returned, breaking, compare_returns, compatible
from .dtypes import compare_dtypes
from .gradients import compare_derivatives
from .rules import compare_rules, never_returned
from .signatures import compare_signatures, kept_arguments
from .state import compare_state


def compare_libraries(old: Library, new: Library) -> Iterator[tuple[str, Change]]:
    """Each change, with the name of the op or the library that it is in."""
    if old.ops and new.ops and old.name != new.name:
        text = f"the library is renamed `{new.name}`, so `torch.ops.{old.name}` is gone"
        yield old.name, breaking(text)
    old, new = with_gradient_aliases(old), with_gradient_aliases(new)
    callable_as = {name: op for op in new.ops for name in (op.name, *op.aliases)}
    matched: set[str] = set()
    for before in old.ops:
        successors: dict[str, Op] = {}
        for name in (before.name, *before.aliases):
            if after := callable_as.get(name):
                successors[after.name] = after
            else:
                what = "op" if name == before.name else f"alias `{name}`"
                yield before.name, breaking(f"the {what} is removed")
        matched |= successors.keys()
        kept = [name for after in successors.values() for name in _gradient_names(after)]
        for name in _gradient_names(before):
            if successors and name not in kept:
                yield before.name, breaking(f"the gradient op `{name}` is removed")
        for after in successors.values():
            yield from ((before.name, change) for change in _compare_ops(before, after))
    for op in new.ops:
        if op.name not in matched:
            yield op.name, compatible("the op is added")


def _gradient_names(op: Op) -> tuple[str, ...]:
    return (op.gradient.op.name, *op.gradient.op.aliases) if op.gradient else ()


def _compare_ops(old: Op, new: Op) -> list[Change]:
    if old == new:
        return []
    renamed = kept_arguments(old, new)
    changes = [
        *_compare_names(old, new),
        *compare_signatures(old, new, renamed),
        *_compare_outputs(old, new, renamed),
        *compare_state(old, new, renamed),
        *compare_dtypes(old, new, renamed),
        *compare_rules(old, new, renamed),
        *compare_derivatives(old, new, renamed),
        *compare_bodies(old, new, renamed),
    ]
    if changes or _gradient_names(old) != _gradient_names(new) or old.aliases != new.aliases:
        return changes
    return [compatible("only its documentation or its spelling has changed")]


def _compare_names(old: Op, new: Op) -> Iterator[Change]:
    if old.name in new.aliases:
        yield compatible(f"the op is renamed `{new.name}`, with an alias")
    for alias in new.aliases:
        if alias not in (old.name, *old.aliases):
            yield compatible(f"the alias `{alias}` is added")


def _compare_outputs(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    if old.returns != new.returns:
        may_differ = any(output.optional for output in old.public_outputs)
        yield (breaking if may_differ else compatible)(f"`returns` is now `{new.returns}`")
    known = {output.name for output in old.outputs}
    now = []
    for output in new.outputs:
        is_new, name = output.name not in known, f"`{output.name}`"
        if is_new and output.intermediate and output.optional and not output.when:
            yield breaking(
                f"the optional output {name} is added with no `when`, so the op cannot be "
                "exported or take meta tensors"
            )
        elif is_new and not output.intermediate and never_returned(output, old, new, renamed):
            yield breaking(
                f"the output {name} is added: no old call of the function returns it, but "
                "`torch.ops` returns one more result"
            )
        else:
            now.append(Returned(output.name, output.intermediate))
    was = [Returned(output.name, output.intermediate) for output in old.outputs]
    yield from compare_returns(was, now)
