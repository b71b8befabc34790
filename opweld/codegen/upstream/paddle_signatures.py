"""The grammars inside Paddle's `args`, `output` and `forward` strings."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from ..source.diagnostics import Report, brief
from ..source.nodes import Scalar
from .defaults import check_default
from .model import Output, Parameter, Restated, Signature, Type
from .text import MalformedError, Piece, check_distinct, check_identifier

_Item = TypeVar("_Item", Parameter, Output)

_SCALARS = {
    "bool": Type("bool"),
    **dict.fromkeys(("int", "int64_t", "int32_t", "long", "size_t"), Type("int")),
    **dict.fromkeys(("float", "double"), Type("float")),
    "str": Type("str"),
}
TYPES = {
    "Tensor": Type("tensor"),
    "Tensor[]": Type("tensor", is_list=True),
    **_SCALARS,
    **{
        f"{name}[]": _SCALARS[name]._replace(is_list=True)
        for name in ("bool", "int", "int64_t", "float", "double", "str")
    },
    "Scalar": Type("number", or_tensor=True),
    "Scalar[]": Type("number", is_list=True, or_tensor=True),
    **{
        f"Scalar({name})": _SCALARS[name]._replace(or_tensor=True)
        for name in ("bool", "int", "int64_t", "float", "double")
    },
    "IntArray": Type("int", is_list=True, or_tensor=True),
    "DataType": Type("dtype"),
    "DataLayout": Type("other"),
    "Place": Type("other"),
}
OUTPUT_TYPES = ("Tensor", "Tensor[]", "SelectedRows")

_PARAMETER = re.compile(r"(?P<type>\S++)\s++(?P<name>\S++)")
_RESULT = re.compile(
    r"(?P<type>[^\s({]++)\s*+(?:\((?P<name>[^()@]*+)(?:@\w++\s*+)?\))?\s*+(?:\{(?P<size>.*)\})?",
    re.DOTALL,
)


def read_args(text: Scalar, report: Report) -> tuple[Parameter, ...] | None:
    expected = "arguments in parentheses, such as `(Tensor x, float p = 0.5f)`"
    try:
        whole = Piece.of(text)
        before, inside, after = whole.parenthesised(expected)
        if before.text or after.text:
            whole.reject(expected)
        parameters = _each(inside, _parameter, "arguments", report)
    except MalformedError as error:
        report.error(*error.args)
        return None
    for parameter in parameters or ():
        check_default(parameter, report)
    _check_order(parameters or (), report)
    return parameters


def read_output(text: Scalar, report: Report) -> tuple[Output, ...] | None:
    try:
        return _each(Piece.of(text), _result, "outputs", report)
    except MalformedError as error:
        report.error(*error.args)
        return None


def read_forward(text: Scalar, report: Report) -> Restated | None:
    expected = "the forward op, as in `relu (Tensor x) -> Tensor(out)`"
    try:
        name, inside, rest = Piece.of(text).parenthesised(expected)
        between, outputs = rest.partition("->")
        if between.text or outputs is None:
            rest.reject("`->` and the outputs after the arguments")
        check_identifier(name.scalar, "an op", report)
        parameters = _each(inside, _parameter, "arguments", report)
        results = _each(outputs, _result, "outputs", report)
    except MalformedError as error:
        report.error(*error.args)
        return None
    if parameters is None or results is None:
        return None
    return Restated(name.scalar, Signature(parameters, results))


def _each(
    text: Piece, read: Callable[[Piece, Report], _Item], what: str, report: Report
) -> tuple[_Item, ...] | None:
    """Read a list, going on past a faulty item so that every fault is reported."""
    errors, items = report.errors, []
    for piece in text.split():
        try:
            items.append(read(piece, report))
        except MalformedError as error:
            report.error(*error.args)
    check_distinct(items, what, report)
    return tuple(items) if report.errors == errors else None


def _parameter(item: Piece, report: Report) -> Parameter:
    declared, default = item.partition("=")
    if not (match := _PARAMETER.fullmatch(declared.text)):
        item.reject("an argument such as `Tensor x` or `int[] axes = {}`")
    type_name = declared.group(match, "type").known_type(TYPES, report)
    name = declared.group(match, "name").scalar
    check_identifier(name, "an argument", report)
    if default:
        if not default.text or "=" in default.text:
            default.reject("one `=`, and a default after it")
        if TYPES[type_name].kind == "tensor":
            message = f"the tensor `{brief(name.text)}` cannot have a default"
            default.fail("invalid-default", message, "list it under `optional`")
        if type_name in ("DataType", "DataLayout") and type_name not in default.text:
            message = f"the default of `{brief(name.text)}` must start with `{type_name}::`"
            default.fail("invalid-default", message)
    return Parameter(
        name.text, type_name, TYPES[type_name], name.span, default.scalar if default else None
    )


def _result(item: Piece, report: Report) -> Output:
    if not (match := _RESULT.fullmatch(item.text)):
        item.reject("an output such as `Tensor(out)` or `Tensor[](out){x.size()}`")
    type_name = item.group(match, "type").known_type(OUTPUT_TYPES, report)
    if match["size"] is not None and type_name != "Tensor[]":
        item.group(match, "size").fail("syntax", "only a `Tensor[]` output can have a size")
    if match["name"] is None:
        return Output("out", type_name, item.span)
    name = item.group(match, "name").scalar
    check_identifier(name, "an output", report)
    return Output(name.text, type_name, name.span)


def _check_order(parameters: tuple[Parameter, ...], report: Report) -> None:
    attribute = defaulted = ""
    for parameter in parameters:
        name = brief(parameter.name)
        if parameter.is_tensor and attribute:
            message = f"the tensor `{name}` follows the attribute `{attribute}`"
            report.error(parameter.span, "signature", message, "put every tensor first")
        elif defaulted and not parameter.default:
            message = f"`{name}` has no default, but follows `{defaulted}`, which has"
            report.error(parameter.span, "signature", message, "move it, or give it a default")
        attribute = attribute if parameter.is_tensor else name
        defaulted = name if parameter.default else defaulted
