"""Read one entry of OneFlow's `functional_api.yaml`."""

from __future__ import annotations

import re

from ..source.diagnostics import Report, brief
from ..source.fields import Fields, within_limits
from ..source.nodes import Mapping, Node, Scalar
from .defaults import check_default
from .model import Entry, Output, Parameter, Signature, Type
from .text import MalformedError, Piece, check_distinct, check_identifier

KEYS = ("name", "signature", "bind_python")

TYPES = {
    "Tensor": Type("tensor"),
    "TensorTuple": Type("tensor", is_list=True),
    "Scalar": Type("number"),
    "ScalarList": Type("number", is_list=True),
    "Bool": Type("bool"),
    "BoolList": Type("bool", is_list=True),
    **dict.fromkeys(("Int", "Int32", "Int64"), Type("int")),
    **dict.fromkeys(("IntList", "Int32List", "Int64List", "Shape"), Type("int", is_list=True)),
    **dict.fromkeys(("Float", "Double"), Type("float")),
    **dict.fromkeys(("FloatList", "DoubleList"), Type("float", is_list=True)),
    "String": Type("str"),
    "StringList": Type("str", is_list=True),
    "DataType": Type("dtype"),
    "DataTypeList": Type("dtype", is_list=True),
    "Generator": Type("generator"),
    **dict.fromkeys(
        ("Device", "Layout", "MemoryFormat", "OpExpr", "Placement", "PyObject*", "Sbp"),
        Type("other"),
    ),
    **dict.fromkeys(("SbpList", "ShapeList", "TensorIndex", "Void"), Type("other")),
}

_MAX_REPEAT = 64
_FORM = "a signature such as `Tensor (Tensor x, Float p=0.5) => Functor`"
_TYPE = re.compile(r"(?P<type>[^\s\[\]]++)(?:\s*+\[(?P<size>[^\[\]]*+)\])?")
_PARAMETER = re.compile(_TYPE.pattern + r"\s++(?P<name>\S++)")
_BOOLS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_entry(node: Node, report: Report) -> Entry | None:
    if not isinstance(node, Mapping):
        report.error(node.span, "wrong-form", "expected an entry with a `name` and a `signature`")
        return None
    if not within_limits(node, report):
        return None
    given = node.pairs["name"][1] if "name" in node.pairs else None
    owner = f"the entry `{brief(given.text)}`" if isinstance(given, Scalar) else "the entry"
    fields = Fields(node, owner, KEYS, report, unknown="warning")  # OneFlow ignores other keys.
    fields.require("name", "signature")
    errors = report.errors
    texts = fields.scalars("signature")
    if not texts and (empty := fields.get("signature")) and errors == report.errors:
        report.error(empty.span, "missing-key", f"`signature` is empty; expected {_FORM}")
    signatures = tuple(filter(None, (read_signature(text, report) for text in texts)))
    if (bind := fields.scalar("bind_python")) and bind.text.lower() not in _BOOLS:
        message = f"`bind_python` is `{brief(bind.text)}`; expected `true` or `false`"
        report.warning(bind.span, "odd-syntax", message, "OneFlow takes any other text as true")
    if not (name := fields.scalar("name")):
        return None
    check_identifier(name, "a function", report)
    in_python = bind is not None and _BOOLS.get(bind.text.lower(), True)
    return Entry(name.text, name.span, node, signatures, in_python)


def read_signature(text: Scalar, report: Report) -> Signature | None:
    errors = report.errors
    try:
        returned, inside, rest = Piece.of(text).parenthesised(_FORM)
        items = inside.split()
    except MalformedError as error:
        report.error(*error.args)
        return None
    parameters: list[Parameter] = []
    keyword_only = False
    for item in items:
        try:
            if item.text == "*":
                keyword_only = True
            else:
                parameters.append(_parameter(item, keyword_only, report))
        except MalformedError as error:
            report.error(*error.args)
    check_distinct(parameters, "arguments", report)
    try:
        results = _results(returned, report)
        _check_functor(rest, report)
    except MalformedError as error:
        report.error(*error.args)
        return None
    return Signature(tuple(parameters), results) if report.errors == errors else None


def _parameter(item: Piece, keyword_only: bool, report: Report) -> Parameter:
    declared, default = item.partition("=")
    if not (match := _PARAMETER.fullmatch(declared.text)):
        item.reject("an argument such as `Tensor x` or `Int32List[2] stride=1`")
    type_name = declared.group(match, "type").known_type(TYPES, report)
    name, size = declared.group(match, "name").scalar, declared.group(match, "size")
    check_identifier(name, "an argument", report)
    if match["size"] is not None and not re.fullmatch(r"[0-9]{1,9}", size.text):
        size.reject("a number as the list's size")
    if int(size.text or 0) > _MAX_REPEAT:
        size.fail("limit", f"the list's size is over the limit of {_MAX_REPEAT}")
    if default and not default.text:
        default.reject("a default after `=`")
    # OneFlow splits at every comma, and at an argument's last space.
    if default and re.search(r"[\s,]", item.text[len(declared.text) :]):
        default.fail("syntax", "OneFlow cannot read a comma or a space in a default, or round `=`")
    parameter = Parameter(
        name.text,
        f"{type_name}[{size.text}]" if size.text else type_name,
        TYPES[type_name],
        name.span,
        default.scalar if default else None,
        optional=default is not None and default.text == "None",
        keyword_only=keyword_only,
        repeat=int(size.text or 0),
    )
    check_default(parameter, report)
    return parameter


def _results(returned: Piece, report: Report) -> tuple[Output, ...]:
    if not (match := _TYPE.fullmatch(returned.text)):
        returned.reject("one return type")
    type_name = returned.group(match, "type").known_type(TYPES, report)
    if not (names := [part.scalar for part in returned.group(match, "size").split()]):
        return () if type_name == "Void" else (Output("", type_name, returned.span),)
    for name in names:
        check_identifier(name, "an output", report)
    results = tuple(Output(name.text, "Tensor", name.span) for name in names)
    check_distinct(results, "outputs", report)
    return results


def _check_functor(rest: Piece, report: Report) -> None:
    before, functor = rest.partition("=>")
    if functor is None:
        rest.reject("`=> Functor` after the arguments")
    if before.text:
        arrow = rest.cut(0, rest.text.index("=>") + 2)
        report.warning(arrow.span, "odd-syntax", f"expected `=>`, found `{brief(arrow.text)}`")
    check_identifier(functor.scalar, "a functor", report)
