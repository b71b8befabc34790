"""Give an op the body that its entry's `compute` and `absent` describe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..formula import rates
from ..formula.build import Builder
from ..formula.kinds import kinds_of
from ..formula.liveness import report_unused
from ..formula.lower import MAX_LOADS, TooLargeError, lower
from ..formula.parse import Parser
from ..formula.reading import Condition, Reader
from ..ir.graph import Formula, Graph, Kind, Node
from ..ir.ops import Op, Requirement, Tensor
from ..source.diagnostics import Report, Span, brief
from ..source.fields import Fields
from ..source.nodes import Scalar
from ..source.syntax import parse_formula
from . import expressions
from .attributes import read_attribute
from .expressions import Symbol
from .roles import Rows, read_rows

_ATTRIBUTE_KINDS = {"bool": Kind.BOOL, "int": Kind.INT, "float": Kind.FLOAT}


def module_of(op_name: str) -> str:
    """Where the op's launch plans and references are generated, relative to its library."""
    return f"generated.compute.{op_name}"


def read_compute(fields: Fields, op: Op, scope: Mapping[str, Symbol]) -> Op | None:
    report, text = fields.report, fields.scalar("compute")
    errors = report.errors
    rows = read_rows(op, scope, fields.text("backward") == "auto", report)
    if text is None or report.errors != errors:
        return None
    absent = _read_absent(fields, op)
    if (parsed := parse_formula(text, report)) is None:
        return None
    f = Builder(Graph(rows.facts))
    reader = Reader(parsed, op, f, rows.widths[rows.like])
    parser = Parser(reader, _leaves(op, rows, f))
    parser.read()
    results = {
        output.name: value
        for output in op.outputs
        if (value := _result(output, parser, reader, rows))
    }
    declared, op = op, with_randomness(op, reader.rates, report)
    op = with_conditions(op, reader.conditions, scope, report)
    if report.errors != errors:
        return None
    report_unused(parsed, declared)
    formula = Formula(
        text.text.strip(),
        absent,
        rows.like,
        rows.roles,
        rows.widths,
        results,
        tuple(rate for rate, _ in reader.rates),
        parser.names,
        f.graph,
    )
    if not fits_a_kernel(formula, text.span, report):
        return None
    module = module_of(op.name)
    return replace(op, formula=formula, kernel=f"{module}.forward", reference=f"{module}.reference")


def fits_a_kernel(formula: Formula, span: Span, report: Report) -> bool:
    try:
        lower(formula)
    except TooLargeError:
        message = f"the kernel would read its inputs at more than the limit of {MAX_LOADS} offsets"
        report.error(span, "limit", message, "each slice computes its value again: use two ops")
        return False
    return True


def _result(output: Tensor, parser: Parser, reader: Reader, rows: Rows) -> Node | None:
    report, name = reader.parsed.report, output.name
    if name not in parser.scope:
        message = f"the formula never assigns the output `{name}`"
        report.error(output.span, "unbound-name", message, report.suggest(name, parser.places))
    if not (value := parser.scope.get(name)):
        return None
    width, place = rows.widths.get(name), parser.places.get(name, output.span)
    if value.width and not width:
        message = f"`{name}` has one value for each row, but this varies along the row"
        report.error(place, "wrong-type", message, "reduce it with `sum`, `mean` or `max`")
    elif (
        value.width
        and width
        and not reader.match((name, width), (f"{name} = ...", value.width), place)
    ):
        message = f"`{name}` is declared {width} wide, but this is {value.width}"
        report.error(place, "wrong-type", message, "change its shape under `output`")
    return reader.f.spread(value, width)


def _read_absent(fields: Fields, op: Op) -> tuple[tuple[str, float], ...]:
    optional = {tensor.name: tensor for tensor in op.inputs if tensor.optional}
    found = []
    for name, value in fields.scalar_mapping("absent"):
        if not fields.knows(name, "absent", optional, f"an optional input of `{op.name}`"):
            continue
        kind = max(kinds_of(optional[name.text].dtype, op)).name.lower()
        read = read_attribute(name, Scalar(value.span, f"{kind} = {value.text}"), Report())
        if read and isinstance(read.default, int | float):
            found.append((name.text, read.default))
        else:
            expected = {"bool": "`true` or `false`", "int": "an integer"}.get(kind, "a number")
            message = (
                f"`absent` gives `{name.text}` the value `{brief(value.text)}`; expected {expected}"
            )
            fields.report.error(value.span, "invalid-default", message)
    return tuple(found)


def _leaves(op: Op, rows: Rows, f: Builder) -> dict[str, Node]:
    leaves = {name: f.size(size) for name, size in rows.facts.names.items()}
    for tensor in op.inputs:
        kind = max(kinds_of(tensor.dtype, op))
        leaves[tensor.name] = f.tensor(tensor.name, kind, rows.widths.get(tensor.name))
    return attribute_leaves(op, f) | leaves


def attribute_leaves(op: Op, f: Builder) -> dict[str, Node]:
    leaves = {}
    for attribute in op.attributes:
        kind_of = None if attribute.is_list else _ATTRIBUTE_KINDS.get(attribute.kind)
        if kind_of is not None and not (kind_of == Kind.BOOL and attribute.optional):
            leaves[attribute.name] = f.leaf("attribute", attribute.name, kind_of)
    return leaves


def with_conditions(
    op: Op, conditions: list[Condition], scope: Mapping[str, Symbol], report: Report
) -> Op:
    """Have each call check the widths that could not be compared here."""
    requirements = {known.rule.text: known for known in op.requirements}
    for rule, means, span in conditions:
        if checked := expressions.read(Scalar(span, rule), scope, ("bool",), report):
            requirements.setdefault(checked[0].text, Requirement(checked[0], means))
    return replace(op, requirements=tuple(requirements.values()))


def with_randomness(op: Op, found: list[tuple[Node, Span]], report: Report) -> Op:
    """Require each rate to lie in [0, 1]. By default, the op draws when one of them is not 0."""
    requirements, valid = list(op.requirements), []
    attributes = {attribute.name for attribute in op.attributes if not attribute.optional}
    for rate, span in found:
        if not rates.is_rate(rate, attributes) or (
            rate.op == "number" and not 0 <= rate.value <= 1
        ):
            message = (
                "a dropout's rate must lie in [0, 1], and be a number or a short "
                "expression of attributes"
            )
            report.error(span, "wrong-type", message, "as in `p if training else 0`")
            continue
        valid.append(rate)
        rule = rates.in_range(rate)
        if rate.op != "number" and all(rule.text != known.rule.text for known in requirements):
            requirements.append(Requirement(rule))
    random = op.random or (rates.any_positive(valid) if valid else None)
    return replace(op, requirements=tuple(requirements), random=random)
