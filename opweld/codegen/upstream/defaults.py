"""Evaluate a default that is written as C++: numbers, arithmetic on them, strings and lists.

Only the listed operators are applied, to numbers of at most 64 bits. Nothing is executed.
"""

from __future__ import annotations

import ast
import json
import math
import re
import sys
import warnings
from dataclasses import dataclass

from ...runtime.dtype_names import DTYPE_NAMES
from ..source.diagnostics import Report, brief
from .model import Kind, Parameter

Item = bool | int | float | str
Value = Item | tuple[Item, ...] | None

_MAX_ARITHMETIC_LENGTH = 200
_NUMBER = re.compile(
    r"(?<![\w.])(?:(?P<hex>0[xX][0-9a-fA-F]+)[uUlL]{0,3}"
    r"|(?P<float>(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)[fFlL]?"
    r"|(?P<int>\d+)[uUlL]{0,3})(?![\w.])",
    re.ASCII,
)
_LIST_ITEM = re.compile(r'("(?:[^"\\]|\\.)*+"|[^,"]++)\s*+(?:,\s*+|\Z)')
_CONSTANTS: dict[str, int | float] = {
    "true": True, "True": True, "false": False, "False": False,
    "INT_MAX": 2**31 - 1, "INT_MIN": -(2**31), "INT32_MAX": 2**31 - 1, "INT32_MIN": -(2**31),
    "INT64_MAX": 2**63 - 1, "INT64_MIN": -(2**63),
    "FLT_MAX": (2 - 2**-23) * 2.0**127, "DBL_MAX": sys.float_info.max,
    "INFINITY": math.inf, "inf": math.inf,
}  # fmt: skip
_ONEFLOW_DTYPES = {
    "kFloat": "float32", "kDouble": "float64", "kInt": "int32", "kBool": "bool",
    "kInt8": "int8", "kUInt8": "uint8", "kInt32": "int32", "kInt64": "int64",
}  # fmt: skip
_NOUNS = {"bool": "a flag", "int": "an integer", "float": "a float", "str": "a quoted string"}


@dataclass(frozen=True)
class Default:
    value: Value
    converted: bool = False
    """It is written as another type, which C++ converts."""


def evaluate(parameter: Parameter) -> Default | None:
    """The default as the parameter's own type, or None if there is none that can be read."""
    if parameter.default is None:
        return None
    text, kind = parameter.default.text, parameter.type.kind
    if text == "None" and parameter.optional:
        return Default(None)
    try:
        if not parameter.type.is_list:
            return _item(kind, text)
        if parameter.repeat and text[:1] not in "[{":
            items = [_item(kind, text)] * parameter.repeat
        else:
            items = [_item(kind, item) for item in _list_items(text)]
    except (ValueError, ArithmeticError):
        return None
    values = tuple(item.value for item in items if isinstance(item.value, Item))
    if len(values) != len(items):
        return None
    return Default(values, any(item.converted for item in items))


def check_default(parameter: Parameter, report: Report) -> None:
    """Upstream pastes a default into C++ unread, so one that is odd is only a warning."""
    if parameter.default is None or parameter.type.kind in ("other", "dtype"):
        return
    text, span = brief(parameter.default.text), parameter.default.span
    subject = f"the {parameter.type_name} `{brief(parameter.name)}` defaults to `{text}`"
    if (default := evaluate(parameter)) is None:
        noun = _NOUNS.get(parameter.type.kind, "a constant")
        expected = f"a list, each item {noun}" if parameter.type.is_list else noun
        report.warning(span, "odd-default", f"{subject}; expected {expected}")
    elif default.converted:
        hint = f"C++ reads it as {json.dumps(default.value)}"
        report.warning(span, "odd-default", f"{subject}, which has another type", hint)


def _list_items(text: str) -> list[str]:
    if text[:1] + text[-1:] not in ("{}", "[]"):
        raise ValueError(text)
    inner, items, position = text[1:-1].strip(), [], 0
    while position < len(inner):
        if not (match := _LIST_ITEM.match(inner, position)):
            raise ValueError(text)
        items.append(match[1].strip())
        position = match.end()
    return items


def _item(kind: Kind, text: str) -> Default:
    match kind:
        case "str" if text.startswith('"'):
            return Default(str(json.loads(text)).encode().decode())  # No lone surrogates.
        case "dtype":
            return Default(_dtype(text))
        case "number":
            return Default(_number(text))
        case "bool" | "int" | "float":
            number = _number(text)
            value = {"bool": bool, "int": int, "float": float}[kind](number)
            widened = kind == "float" and type(number) is int
            return Default(_bounded(value), type(value) is not type(number) and not widened)
    raise ValueError(text)


def _dtype(text: str) -> str | None:
    name = _ONEFLOW_DTYPES.get(text) or text.partition("DataType::")[2].lower()
    if name not in (*DTYPE_NAMES, "undefined"):
        raise ValueError(text)
    return None if name == "undefined" else name


def _number(text: str) -> int | float:
    # Python would read `#` as a comment, and spellings such as `1_0` that C++ has not.
    rest = _NUMBER.sub("", text[: _MAX_ARITHMETIC_LENGTH + 1])
    if len(text) > _MAX_ARITHMETIC_LENGTH or re.search(r"[^-+*/%<>()\w ]|\b\d", rest, re.ASCII):
        raise ValueError(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _fold(ast.parse(_NUMBER.sub(_as_python, text), mode="eval").body)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError(text) from None


def _as_python(match: re.Match[str]) -> str:
    if digits := match["int"]:
        return str(int(digits, 8 if digits.startswith("0") else 10))
    return match["hex"] or match["float"]


def _fold(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(int() | float() as value):
            return _bounded(value)
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(ast.USub(), operand):
            return _bounded(-_fold(operand))
        case ast.UnaryOp(ast.UAdd(), operand):
            return +_fold(operand)
        case ast.BinOp(left, op, right):
            return _bounded(_apply(op, _fold(left), _fold(right)))
    raise ValueError(node)


def _apply(op: ast.operator, a: int | float, b: int | float) -> int | float:
    match op, a, b:
        case ast.Add(), _, _:
            return a + b
        case ast.Sub(), _, _:
            return a - b
        case ast.Mult(), _, _:
            return a * b
        case ast.Div() | ast.Mod(), int(), int():
            quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # C++ truncates.
            return quotient if isinstance(op, ast.Div) else a - quotient * b
        case ast.Div(), _, _:
            return a / b
        case ast.LShift() | ast.RShift(), int(value), int(shift) if 0 <= shift < 64:
            return value << shift if isinstance(op, ast.LShift) else value >> shift
    raise ValueError(op)


def _bounded(number: int | float) -> int | float:
    if math.isnan(number) if isinstance(number, float) else not -(2**63) <= number < 2**63:
        raise ValueError(number)
    return number
