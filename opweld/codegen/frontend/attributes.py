"""Read an attribute's type, and its default by that type."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import cast, get_args

from ...runtime.dtype_names import DTYPE_NAMES
from ..ir.ops import Attribute, AttributeKind, Value
from ..source.diagnostics import Report, brief
from ..source.names import MAX_NAME_LENGTH, Namespace, camel_case
from ..source.nodes import Scalar
from ..source.placeholders import PLACEHOLDER

MAX_ATTRIBUTE_LENGTH = 4000
KINDS: tuple[str, ...] = get_args(AttributeKind)

_DECLARATION = re.compile(
    r"\s*(?P<kind>\w+)\s*(?:\((?P<choices>[^()]*)\)\s*)?(?P<list>\[\s*\]\s*)?(?:=(?P<default>.*))?\Z",
    re.DOTALL,
)
_INT = re.compile(r"[+-]?(?:[0-9]{1,19}|0[xX][0-9a-fA-F]{1,16})\Z")
_FLOAT = re.compile(r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)f?\Z", re.IGNORECASE)
_INFINITY = re.compile(r"([+-]?)\.?inf(?:inity)?\Z", re.IGNORECASE)
_LIST_ITEM = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^,]*?)\s*(?:,|\Z)""")
_NULLS = ("null", "None", "~")
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTED = {
    "bool": "`true` or `false`",
    "int": "an integer of at most 64 bits",
    "float": "a number such as `0.5`, `1e-5` or `-inf`",
    "str": "text, in double quotes if it holds a quote",
    "enum": "one of its values",
    "dtype": "a dtype such as `float32`",
}


def is_attribute(declaration: Scalar) -> bool:
    """Whether an `args` value declares an attribute. `bool[]` is a list; `bool[N]` a tensor."""
    head = declaration.text.partition("=")[0].strip()
    if "[" not in head:
        return True
    match = _DECLARATION.match(head)
    return match is not None and match["kind"] in (*KINDS, PLACEHOLDER)


def read_attribute(name: Scalar, declaration: Scalar, report: Report) -> Attribute | None:
    if len(declaration.text) > MAX_ATTRIBUTE_LENGTH:
        message = f"the type is longer than the limit of {MAX_ATTRIBUTE_LENGTH} characters"
        report.error(declaration.span, "limit", message)
        return None
    match = _DECLARATION.match(declaration.text)
    if match is None or (
        match["kind"] in KINDS and (match["kind"] == "enum") != bool(match["choices"])
    ):
        message = (
            f"cannot read `{brief(declaration.text)}` as the type of `{brief(name.text)}`; "
            "expected a type such as `T[*B, H]`, `float = 0.5` or `enum(a, b) = a`"
        )
        report.error(declaration.span, "syntax", message)
        return None
    kind = match["kind"]
    if kind not in KINDS:
        message = f"`{brief(kind)}` is not an attribute type; a tensor needs a shape, as in `T[N]`"
        span = declaration.at(match.start("kind"), len(kind))
        report.error(span, "unknown-type", message, report.suggest(kind, KINDS))
        return None
    if kind == "group" and (match["list"] or (match["default"] or "").strip() not in _NULLS):
        message = f"`{brief(name.text)}` must be one group that a call may leave out"
        report.error(declaration.span, "invalid-default", message, "write `group = null`")
        return None
    errors = report.errors
    choices = _choices(declaration, match, report) if kind == "enum" else ()
    attribute = Attribute(
        name.text, cast(AttributeKind, kind), name.span, choices, bool(match["list"])
    )
    if match["default"] is not None:
        text = match["default"].strip()
        try:
            attribute = replace(attribute, has_default=True, default=_default(attribute, text))
        except ValueError:
            expected = (
                f"a list in brackets, each item {_EXPECTED[kind]}"
                if attribute.is_list
                else _EXPECTED[kind]
            )
            message = f"the default of `{name.text}` is `{brief(text)}`; expected {expected}"
            span = declaration.at(len(declaration.text.rstrip()) - len(text), len(text))
            known = DTYPE_NAMES if kind == "dtype" else choices
            report.error(span, "invalid-default", message, report.suggest(text, known))
    return attribute if report.errors == errors else None


def _choices(declaration: Scalar, match: re.Match[str], report: Report) -> tuple[str, ...]:
    taken = Namespace(report)
    choices = []
    offset = match.start("choices")
    for part in match["choices"].split(","):
        word = _unquote(part.strip())
        span = declaration.at(offset + len(part) - len(part.lstrip()), len(word))
        offset += len(part) + 1
        if len(word) > MAX_NAME_LENGTH or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_]*", word):
            message = f"`{brief(word)}` cannot be an enum value: expected letters, digits and `_`"
            report.error(span, "invalid-name", message, "give other spellings under `aliases`")
        elif taken.claim(word, "an enum value", span, camel_case(word)):
            choices.append(word)
    return tuple(choices)


def _default(attribute: Attribute, text: str) -> Value:
    if text in _NULLS and text not in attribute.choices:
        return None
    if not attribute.is_list:
        return _value(attribute, text)
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        raise ValueError(text)
    inner, items, position = text[1:-1].strip(), [], 0
    while position < len(inner):
        if not (item := _LIST_ITEM.match(inner, position)):
            raise ValueError(text)
        items.append(_value(attribute, item[1]))
        position = item.end()
    return tuple(items)


def _value(attribute: Attribute, text: str) -> Value:
    match attribute.kind:
        case "bool" if text.lower() in _BOOLS:
            return _BOOLS[text.lower()]
        case "int" if _INT.match(text):
            number = int(text, 16 if "x" in text.lower() else 10)
            if -(2**63) <= number < 2**63:
                return number
        case "float" if infinity := _INFINITY.match(text):
            return float(infinity[1] + "inf")
        case "float" if decimal := _FLOAT.match(text):
            return float(decimal[1])
        case "str" if text.startswith('"'):
            return str(json.loads(text, strict=False)).encode().decode()  # No lone surrogates.
        case "str" if text:
            return _unquote(text)
        case "enum" if _unquote(text) in attribute.choices:
            return _unquote(text)
        case "dtype" if _unquote(text) in DTYPE_NAMES:
            return _unquote(text)
    raise ValueError(text)


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
