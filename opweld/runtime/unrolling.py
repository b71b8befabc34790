"""Where the tensors of a call's lists lie among those of an op that takes them one by one.

Such an op has the inputs `grads[0]`, `grads[1]` and so on, and the runtime runs it as any other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple


def declared_name(name: str) -> str:
    return name.partition("[")[0]


def grad_name(name: str) -> str:
    """That of a tensor's gradient, as in `ys_grad[2]` for `ys[2]`."""
    declared, bracket, position = name.partition("[")
    return f"{declared}_grad{bracket}{position}"


class Unrolled(NamedTuple):
    op: Any
    """The op as it was declared."""
    length: int
    absent: frozenset[str] = frozenset()
    """The lists that are None, if the others are empty. Otherwise their entries show that."""

    def entries(self, name: str) -> list[str]:
        return [f"{name}[{i}]" for i in range(self.length)] if name in self.op.lists else [name]

    def names(self, declared: Iterable[str]) -> tuple[str, ...]:
        return tuple(entry for name in declared for entry in self.entries(name))

    def at(self, name: str, position: int) -> str:
        return f"{name}[{position}]" if name in self.op.lists else name

    def nest(self, declared: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
        """The values of `names(declared)`, with those of each list together."""
        rest, found = iter(values), {}
        for name in declared:
            if name not in self.op.lists:
                found[name] = next(rest)
                continue
            items = [*islice(rest, self.length)]
            is_absent = all(item is None for item in items) if items else name in self.absent
            found[name] = None if is_absent else items
        return found

    def flat(self, nested: Mapping[str, Any], source: str) -> dict[str, Any]:
        """The inverse of `nest`, for what the function at `source` has returned."""
        found = {}
        for name, value in nested.items():
            if name not in self.op.lists:
                found[name] = value
            elif isinstance(value, Sequence) and len(value) == self.length:
                found.update(zip(self.entries(name), value, strict=True))
            elif value is not None:
                got = f"{len(value)}" if isinstance(value, Sequence) else type(value).__name__
                raise ValueError(
                    f"{self.op.name}: `{source}` must give a list of {self.length} for `{name}`, "
                    f"like the call's other lists, got {got}"
                )
        return found

    def at_position(
        self, flat: Mapping[str, Any], declared: Iterable[str], i: int
    ) -> dict[str, Any]:
        """What one position has of these tensors, by their declared names."""
        return {name: flat[entry] for name in declared if (entry := self.at(name, i)) in flat}
