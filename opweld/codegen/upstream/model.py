"""What the two upstream readers produce."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..source.diagnostics import Report, Span, brief
from ..source.nodes import Mapping, Scalar

Dialect = Literal["Paddle", "OneFlow"]
Kind = Literal["tensor", "bool", "int", "float", "number", "str", "dtype", "generator", "other"]
"""`number` is an integer, a float or a flag. `other` is a framework's own object, as a device."""


class Type(NamedTuple):
    kind: Kind
    is_list: bool = False
    or_tensor: bool = False
    """A caller may give a tensor that holds the value."""


@dataclass(frozen=True)
class Parameter:
    name: str
    type_name: str
    """The type as the file writes it."""
    type: Type
    span: Span
    default: Scalar | None = None
    optional: bool = False
    keyword_only: bool = False
    repeat: int = 0
    """OneFlow's `Int32List[2]`: one number stands for this many."""

    @property
    def is_tensor(self) -> bool:
        return self.type.kind == "tensor"


@dataclass(frozen=True)
class Output:
    name: str
    """Empty if OneFlow does not name it."""
    type_name: str
    span: Span
    optional: bool = False
    intermediate: bool = False


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    results: tuple[Output, ...]

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.is_tensor)

    @property
    def attributes(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if not parameter.is_tensor)

    def __str__(self) -> str:
        items = [
            f"{parameter.type_name} {parameter.name}"
            + (f"={parameter.default.text}" if parameter.default else "")
            for parameter in self.parameters
        ]
        if (star := sum(not parameter.keyword_only for parameter in self.parameters)) < len(items):
            items.insert(star, "*")
        results = ", ".join(f"{result.type_name} {result.name}".strip() for result in self.results)
        return f"({', '.join(items)}) -> {results or 'Void'}"


class Restated(NamedTuple):
    """A Paddle backward entry's `forward` string."""

    name: Scalar
    signature: Signature


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    span: Span
    node: Mapping
    signatures: tuple[Signature, ...]
    """OneFlow's overloads, or Paddle's one signature. Those with a fault are left out."""
    in_python: bool = True
    is_backward: bool = False
    backward: Scalar | None = None
    forward: Restated | None = None
    unread: frozenset[str] = frozenset()
    """Paddle's `no_need_buffer`."""
    inplace: tuple[tuple[str, str], ...] = ()
    """Paddle's pairs of an input and an output."""


@dataclass
class LegacyNames:
    """What Paddle's `op_compat.yaml` says of one op. Each mapping is from a name to its old one."""

    op: str = ""
    arguments: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    gradients: dict[str, str] = field(default_factory=dict)
    tensors: list[str] = field(default_factory=list)
    """The inputs through which the legacy op took attributes."""


@dataclass
class Catalog:
    """The entries of a set of files in one dialect."""

    dialect: Dialect
    count: int = 0
    """Every entry that was read, repeated and faulty ones too."""
    named: dict[str, list[Entry]] = field(default_factory=dict)
    legacy: dict[str, LegacyNames] = field(default_factory=dict)
    """By the op's present name. The op may be in none of the files."""

    def add(self, entry: Entry | None, report: Report) -> None:
        self.count += 1
        if entry is None:
            return
        if earlier := self.named.setdefault(entry.name, []):
            message = f"`{brief(entry.name)}` is defined twice; the first is at {earlier[0].span}"
            report.warning(entry.span, "duplicate-name", message, "the later one is used")
        earlier.append(entry)

    @property
    def entries(self) -> dict[str, Entry]:
        """Each name's last definition."""
        return {name: entries[-1] for name, entries in self.named.items()}
