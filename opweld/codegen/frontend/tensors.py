"""Read tensor types such as `acc(T)[*B, ~H]`, and bind the symbols in them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ...runtime.dtype_names import DTYPE_NAMES
from ..ir.ops import Dim, DType
from ..source.diagnostics import Report, brief
from ..source.nodes import Scalar
from ..source.syntax import Parsed, parse
from . import expressions
from .expressions import CONSTANTS, Symbol


@dataclass
class TensorSyntax:
    """A tensor type whose names are not yet resolved."""

    parsed: Parsed[ast.expr]
    dtype: ast.expr
    dims: list[tuple[ast.expr, bool, bool]]  # size, variadic, broadcast
    binds: set[int] = field(default_factory=set)
    """The positions of the dimensions that bind a symbol."""
    is_list: bool = False

    def bare_symbols(self) -> Iterator[tuple[int, ast.Name, bool]]:
        """The dimensions that could bind a symbol: (position, name, variadic)."""
        stars = [i for i, (_, variadic, _) in enumerate(self.dims) if variadic]
        # Axes that broadcast may be missing, so only those after them have a known place.
        first = next((i for i in stars if self.dims[i][2]), 0)
        for position, (size, variadic, broadcast) in enumerate(self.dims if len(stars) < 2 else ()):
            if position >= first and not broadcast and isinstance(size, ast.Name):
                yield from [] if size.id in CONSTANTS else [(position, size, variadic)]

    @property
    def is_open(self) -> bool:
        """Whether the shape is `[...]`, left to an `infer_meta` function."""
        return [getattr(size, "value", None) for size, _, _ in self.dims] == [Ellipsis]

    def resolve_dims(
        self, scope: Mapping[str, Symbol], present: frozenset[str], report: Report
    ) -> tuple[Dim, ...]:
        dims = []
        for position, (size, variadic, broadcast) in enumerate(self.dims):
            kind: expressions.Kind = "shape" if variadic else "int"
            if checked := expressions.check(self.parsed, size, scope, (kind,), report, present):
                dims.append(Dim(checked[0], variadic, broadcast, position in self.binds))
        return tuple(dims)


def parse_tensor(declaration: Scalar, report: Report) -> TensorSyntax | None:
    expected = "a tensor type such as `T[*B, H]`"
    if not (parsed := parse(declaration, expected, report)):
        return None
    tree, is_list = parsed.tree, False
    match tree:
        case ast.Call(ast.Name("list"), [item], []):
            tree, is_list = item, True
    match tree:
        case ast.Subscript(dtype, shape):
            dims = [_dim(item) for item in _items(shape)]
            return TensorSyntax(parsed, dtype, dims, is_list=is_list)
        case ast.IfExp(test, ast.Subscript(dtype, first), ast.Subscript(other, second)) if ast.dump(
            dtype
        ) == ast.dump(other):
            # A choice of whole shapes is one variadic dimension.
            choice = ast.IfExp(
                test,
                *(ast.copy_location(ast.Tuple(_items(shape)), shape) for shape in (first, second)),
            )
            dims = [(ast.copy_location(choice, tree), True, False)]
            return TensorSyntax(parsed, dtype, dims, is_list=is_list)
    message = f"cannot read `{brief(declaration.text)}`; expected {expected}"
    report.error(declaration.span, "syntax", message)
    return None


def read_dtype(
    parsed: Parsed[ast.expr], node: ast.expr, scope: Mapping[str, Symbol], report: Report
) -> DType | None:
    """Resolve `float32`, a dtype symbol or attribute, or `acc()` of one of these."""
    match node:
        case ast.Call(ast.Name("acc"), [ast.Name() as name], []):
            accumulator = True
        case ast.Name() as name:
            accumulator = False
        case _:
            message = f"expected a dtype, a symbol or `acc(T)`, found `{parsed.text(node)}`"
            report.error(parsed.span(node), "unknown-dtype", message)
            return None
    is_symbol = name.id in scope and scope[name.id].kind == "dtype"
    if is_symbol or name.id in DTYPE_NAMES:
        return DType(name.id, not is_symbol, accumulator)
    symbols = [known for known, symbol in scope.items() if symbol.kind == "dtype"]
    message = f"`{brief(name.id)}` is not a dtype, nor a symbol declared earlier under `dtypes`"
    hint = report.suggest(name.id, [*symbols, *DTYPE_NAMES])
    report.error(parsed.span(name), "unknown-dtype", message, hint)
    return None


def _items(shape: ast.expr) -> list[ast.expr]:
    return shape.elts if isinstance(shape, ast.Tuple) else [shape]


def _dim(node: ast.expr) -> tuple[ast.expr, bool, bool]:
    variadic = isinstance(node, ast.Starred)
    size = node.value if isinstance(node, ast.Starred) else node
    if isinstance(size, ast.UnaryOp) and isinstance(size.op, ast.Invert):
        return size.operand, variadic, True
    return size, variadic, False
