"""The frozen form of a checked library. Every emitter reads this and nothing else.

`str()` of a type, a dimension or an expression is its text in the op language.
"""

from __future__ import annotations

import ast
import json
from dataclasses import dataclass, field
from typing import Literal, get_args

from ..source.diagnostics import Span
from .graph import Formula, Scoring

Value = bool | int | float | str | tuple["Value", ...] | None
Kernel = str | tuple[tuple[str, str], ...]
"""A plan function's path, or (name, path) for each of several."""
AttributeKind = Literal["bool", "int", "float", "str", "enum", "dtype", "group"]


@dataclass(frozen=True)
class Expr:
    """A checked expression."""

    text: str
    tree: ast.expr = field(compare=False, repr=False)
    names: frozenset[str] = frozenset()
    """The tensors, attributes and symbols that it reads."""
    words: frozenset[str] = frozenset()
    """Bare names that stand for an enum value or a dtype."""
    needs: tuple[tuple[str, ...], ...] = ()
    """Groups of optional arguments. It has a value only if one of each group is present."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Requirement:
    """A condition that a call must meet."""

    rule: Expr
    means: str = ""
    """What an error says is required, in place of the rule."""


@dataclass(frozen=True)
class Dim:
    """One axis of a shape, or any number of them if `variadic`."""

    size: Expr
    variadic: bool = False
    broadcast: bool = False
    binds: bool = False
    """A bare symbol that takes its value from this tensor, if nothing has bound it before."""

    def __str__(self) -> str:
        return f"{'~' if self.broadcast else ''}{'*' if self.variadic else ''}{self.size}"


@dataclass(frozen=True)
class DType:
    """A dtype by its own name if `literal`; otherwise by a symbol or a dtype attribute."""

    name: str
    literal: bool = False
    accumulator: bool = False

    def __str__(self) -> str:
        return f"acc({self.name})" if self.accumulator else self.name


@dataclass(frozen=True)
class Tensor:
    """An input or an output."""

    name: str
    dtype: DType
    dims: tuple[Dim, ...]
    span: Span = field(compare=False, repr=False)
    doc: str = ""
    optional: bool = False
    keyword_only: bool = False
    intermediate: bool = False
    when: Expr | None = None
    """The tensor exists exactly when this holds."""
    shape_only: bool = False
    """An input of a gradient op that was not saved: a `Meta` stands in for it."""
    read_without: str | None = None
    """A `shape_only` input whose data is read after all when this other input is absent."""
    gradient_of: tuple[str, ...] = ()
    """An output of a gradient op: the inputs that it belongs to, and takes its `Meta` from."""
    unless_like: str = ""
    """A gradient with the same values as this other one. It exists only if their dtypes differ."""
    layout: tuple[int, ...] = ()
    """An output's last axes, counted from the end, outermost in memory first."""
    values: Expr | None = None
    """The condition that each element of an input meets. In it, the input's name is one element."""
    is_sorted: bool = False
    """An input whose elements never fall along its last axis."""
    is_distinct: bool = False
    """An input of which no two elements are equal."""
    is_list: bool = False
    """It is a list of such tensors. The lists of one call have one length."""

    @property
    def shape_text(self) -> str:
        return self._format("")

    @property
    def type_text(self) -> str:
        text = self._format(str(self.dtype))
        return f"list({text})" if self.is_list else text

    def _format(self, dtype: str) -> str:
        if not self.dims and self.dtype.name in get_args(AttributeKind):
            return f"{dtype}[()]"  # `bool[]` is a list of flags.
        match self.dims:
            case [Dim(Expr(tree=ast.IfExp(test, ast.Tuple(a), ast.Tuple(b))), True, False)] if (
                a and b and not isinstance(test, ast.IfExp)
            ):
                first, second = (f"{dtype}{ast.unparse(ast.List(dims))}" for dims in (a, b))
                return f"{first} if {ast.unparse(test)} else {second}"
        return f"{dtype}[{', '.join(map(str, self.dims))}]"


@dataclass(frozen=True)
class Attribute:
    """An argument that is not a tensor."""

    name: str
    kind: AttributeKind
    span: Span = field(compare=False, repr=False)
    choices: tuple[str, ...] = ()
    is_list: bool = False
    has_default: bool = False
    default: Value = None
    doc: str = ""
    keyword_only: bool = False
    value_aliases: tuple[tuple[str, str], ...] = ()
    """(other spelling, enum value)."""

    @property
    def optional(self) -> bool:
        return self.has_default and self.default is None

    @property
    def type_text(self) -> str:
        kind = f"enum({', '.join(self.choices)})" if self.kind == "enum" else self.kind
        default = f" = {self._format(self.default)}" if self.has_default else ""
        return f"{kind}{'[]' if self.is_list else ''}{default}"

    def _format(self, value: Value) -> str:
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._format, value))}]"
        if value is None and "null" in self.choices:
            return "~"
        if value is None or isinstance(value, bool) or self.kind == "str":
            return json.dumps(value, ensure_ascii=False)
        return str(value)


@dataclass(frozen=True)
class Gradient:
    """How a forward op is differentiated."""

    op: Op
    """The backward entry, lowered to an ordinary op."""
    saves: tuple[str, ...]
    sources: tuple[tuple[str, str], ...]
    """(forward input, the output or input of `op` that is its gradient)."""


@dataclass(frozen=True)
class Op:
    name: str
    span: Span = field(compare=False, repr=False)
    doc: str
    dtypes: tuple[tuple[str, tuple[DType, ...]], ...]
    args: tuple[Tensor | Attribute, ...]
    outputs: tuple[Tensor, ...]
    lets: tuple[tuple[str, Expr], ...] = ()
    requirements: tuple[Requirement, ...] = ()
    random: Expr | None = None
    kernel: Kernel = ""
    reference: str = ""
    infer_meta: str = ""
    aliases: tuple[str, ...] = ()
    arg_aliases: tuple[tuple[str, str], ...] = ()
    """(other name, argument)."""
    formula: Formula | None = None
    """The body of a `compute` op. `kernel` and `reference` then name what is generated from it."""
    attention: Scoring | None = None
    """The same for an `attention` op, and for its gradient op."""
    composite: str = ""
    """The function that is the body of a composite op, which has no `kernel` or `reference`."""
    twin: str = ""
    """An op or a function that computes the same, and gives its higher derivatives."""
    independent: tuple[tuple[str, ...], ...] = ()
    """What its `independent` lists."""
    inplace: tuple[tuple[str, str], ...] = ()
    """(input, the output that is written into it)."""
    typical: tuple[tuple[str, int], ...] = ()
    """The sizes and integers that `build` and `bench` take by default."""
    flops: Expr | None = None
    autocast: str = "lower"
    """`keep` if autocast must not lower the precision of any input."""
    returns: str = "present"
    """`all` if the result has None in place of an absent output."""
    gradient: Gradient | None = None
    forward: str | None = None
    """On a gradient op, the op that it differentiates."""

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, Tensor))

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        return tuple(arg for arg in self.args if isinstance(arg, Attribute))

    @property
    def lists(self) -> tuple[str, ...]:
        """The names of the inputs and the outputs that are lists."""
        return tuple(tensor.name for tensor in (*self.inputs, *self.outputs) if tensor.is_list)

    @property
    def rules(self) -> tuple[Expr, ...]:
        """The conditions of `requirements`."""
        return tuple(requirement.rule for requirement in self.requirements)

    @property
    def public_outputs(self) -> tuple[Tensor, ...]:
        return tuple(output for output in self.outputs if not output.intermediate)


@dataclass(frozen=True)
class Library:
    name: str
    ops: tuple[Op, ...]
    """The forward ops, in the file's order."""

    @property
    def all_ops(self) -> tuple[Op, ...]:
        """Each forward op, followed by its gradient op."""
        return tuple(
            entry for op in self.ops for entry in ((op, op.gradient.op) if op.gradient else (op,))
        )
