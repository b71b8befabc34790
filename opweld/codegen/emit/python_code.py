"""Emit IR values as Python and C++ source. Users' text goes through here, and stays text."""

from __future__ import annotations

import ast
import copy
import math
import re
import textwrap
from collections.abc import Iterable

from ..ir.ops import Attribute, Dim, DType, Expr, Tensor, Value

LINE_LENGTH = 100

_CONSTANTS = {"true": True, "false": False, "null": None, "inf": math.inf}
_FUNCTIONS = {"len": "length", "max": "maximum", "min": "minimum"}
_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}


class Group:
    """Bracketed, comma-separated items: on one line if they fit, or else one to a line."""

    def __init__(self, head: str, items: Iterable[Code], tail: str, is_tuple: bool = False) -> None:
        self.head = head
        self.items = list(items)
        self.tail = tail
        self.is_tuple = is_tuple

    def __str__(self) -> str:
        comma = "," if self.is_tuple and len(self.items) == 1 else ""
        return f"{self.head}{', '.join(map(str, self.items))}{comma}{self.tail}"

    def after(self, prefix: str) -> Group:
        return Group(prefix + self.head, self.items, self.tail, self.is_tuple)


Code = str | Group


def call(function: str, *args: Code, tail: str = "") -> Group:
    return Group(f"{function}(", args, f"){tail}")


def tuple_of(items: Iterable[Code]) -> Group:
    return Group("(", items, ")", is_tuple=True)


def keyword(name: str, value: Code) -> Code:
    return value.after(f"{name}=") if isinstance(value, Group) else f"{name}={value}"


def layout(code: Code, indent: int = 0, suffix: str = "") -> str:
    """Lay code out for a line that is already indented by `indent`."""
    flat = f"{code}{suffix}"
    if indent + len(flat) <= LINE_LENGTH:
        return flat
    if isinstance(code, Group) and code.items:
        inner = " " * (indent + 4)
        lines = "".join(f"{inner}{layout(item, indent + 4, ',')}\n" for item in code.items)
        head, tail = _line(code.head, indent), _line(f"{code.tail}{suffix}", indent)
        return f"{head}\n{lines}{' ' * indent}{tail}"
    return _line(flat, indent)


def _line(text: str, indent: int) -> str:
    # The linter lets one long word pass, and would call a needless `noqa` a fault too.
    passes = indent + len(text) <= LINE_LENGTH or len(text.split()) < 2
    return text if passes else f"{text}  # noqa: E501"


def literal(value: Value) -> Code:
    if isinstance(value, tuple):
        return tuple_of(map(literal, value))
    if isinstance(value, str):
        return '"' + _escape(value).replace('"', '\\"') + '"'
    if isinstance(value, float) and math.isinf(value):
        return "_math.inf" if value > 0 else "-_math.inf"
    return repr(value)


def docstring(paragraphs: Iterable[str], indent: int) -> str:
    """A docstring whose value is the text, whatever quotes and backslashes that holds."""
    lines: list[str] = []
    for line in "\n\n".join(filter(None, paragraphs)).split("\n"):
        margin = line[: len(line) - len(line.lstrip(" "))]
        hanging = margin + "    " if margin else ""
        text = re.sub(r'"(?="|$)', r'\\"', _escape(line.rstrip(), keep_unicode=True))
        width = LINE_LENGTH - indent - 6
        lines += textwrap.wrap(
            text, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
        ) or [""]
    if len(lines) == 1:
        return f'"""{lines[0]}"""'
    rest = "".join(f"{' ' * indent}{line}\n" if line else "\n" for line in lines[1:])
    return f'"""{lines[0]}\n{rest}{" " * indent}"""'


def _escape(text: str, keep_unicode: bool = False) -> str:
    return "".join(
        char
        if char != "\\" and char.isprintable() and (keep_unicode or char.isascii())
        else char.encode("unicode_escape").decode()
        for char in text
    )


def cpp_comment(text: str) -> str:
    """Text for a `//` comment: one line, with no backslash to splice the next one into it."""
    return _escape(text).rstrip("\\ ")


def expression(expr: Expr) -> str:
    """An expression of the op language, in Python."""
    if isinstance(expr.tree, ast.Name) and expr.text in expr.names:
        return expr.text
    return ast.unparse(_ToPython(expr.words).visit(copy.deepcopy(expr.tree)))


def negation(condition: Expr) -> str:
    """The opposite of a condition. Only tests that NaN cannot tell apart are turned round."""
    match tree := _ToPython(condition.words).visit(copy.deepcopy(condition.tree)):
        case ast.UnaryOp(ast.Not(), ast.Name(name)):
            return name
        case ast.Name(name):
            return f"not {name}"
        case ast.Compare(_, [op]) if type(op) in _OPPOSITES:
            tree.ops = [_OPPOSITES[type(op)]()]
            return ast.unparse(tree)
    return f"not ({ast.unparse(tree)})"


class _ToPython(ast.NodeTransformer):
    def __init__(self, words: frozenset[str]) -> None:
        self._words = words

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._words:
            return self.visit_Constant(ast.Constant(node.id))
        if node.id in _CONSTANTS:
            return self.visit_Constant(ast.Constant(_CONSTANTS[node.id]))
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        assert node.value is None or isinstance(node.value, bool | int | float | str)
        return ast.Name(str(literal(node.value)))

    def visit_List(self, node: ast.List) -> ast.expr:
        return ast.Tuple([self.visit(item) for item in node.elts])

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        for i, right in enumerate(node.comparators):
            if isinstance(right, ast.Name) and right.id == "None":
                node.ops[i] = ast.Is() if isinstance(node.ops[i], ast.Eq | ast.Is) else ast.IsNot()
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.UnaryOp(ast.Not(), ast.Compare(left, [ast.IsNot()], right)):
                return ast.Compare(left, [ast.Is()], right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        assert isinstance(node.func, ast.Name)
        args = [self.visit(arg) for arg in node.args]
        if node.func.id == "present":
            return ast.Compare(args[0], [ast.IsNot()], [ast.Name("None")])
        return ast.Call(ast.Name(f"_rules.{_FUNCTIONS.get(node.func.id, node.func.id)}"), args, [])


def dtype(rule: DType) -> Code:
    name = literal(rule.name) if rule.literal else rule.name
    return call("_rules.acc", name) if rule.accumulator else name


def shape(dims: tuple[Dim, ...]) -> Code:
    if len(dims) == 1 and dims[0].variadic and not dims[0].broadcast:
        return expression(dims[0].size)
    items = []
    for dim in dims:
        size = expression(dim.size)
        if dim.broadcast:
            size = f"_rules.or_ones({size})" if dim.variadic else f"_rules.OrOne({size})"
        elif dim.variadic and isinstance(dim.size.tree, ast.IfExp):
            size = f"({size})"
        items.append(f"*{size}" if dim.variadic else size)
    return tuple_of(items)


def annotation(arg: Tensor | Attribute, tensor_type: str) -> Code:
    optional = " | None" if arg.optional else ""
    if isinstance(arg, Tensor):
        either = (
            f"{tensor_type} | Meta" if arg.shape_only and tensor_type != "Meta" else tensor_type
        )
        return (f"Sequence[{either}]" if arg.is_list else either) + optional
    if arg.kind == "group":
        return "Any"
    head, tail = ("Sequence[", f"]{optional}") if arg.is_list else ("", optional)
    if arg.kind == "enum":
        spellings = [*arg.choices, *(alias for alias, _ in arg.value_aliases)]
        return Group(f"{head}Literal[", map(literal, spellings), f"]{tail}")
    return head + ("DTypeLike" if arg.kind == "dtype" else arg.kind) + tail
