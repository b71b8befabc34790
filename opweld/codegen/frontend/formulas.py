"""Give an op the body that its entry's `compute` and `absent` describe."""

from __future__ import annotations

from dataclasses import replace

from ...runtime.dtype_names import FLOAT_NAMES
from ..formula import rates
from ..formula.liveness import report_unused
from ..formula.parse import Parser
from ..ir.graph import Formula, Graph, Node, Role, Varies
from ..ir.ops import DType, Op, Requirement, Tensor
from ..source.diagnostics import Report, Span, brief
from ..source.fields import Fields
from ..source.nodes import Scalar
from ..source.syntax import parse_formula
from .attributes import read_attribute


def module_of(op_name: str) -> str:
    """Where the op's launch plans and references are generated, relative to its library."""
    return f"generated.compute.{op_name}"


def read_compute(fields: Fields, op: Op) -> Op | None:
    report, text = fields.report, fields.scalar("compute")
    errors = report.errors
    absent = _read_absent(fields, op)
    if text is None or (layout := _roles(op, report)) is None:
        return None
    like, roles = layout
    graph = Graph()
    if (parsed := parse_formula(text, report)) is None:
        return None
    parser = Parser(parsed, op, graph, _leaves(op, roles, graph))
    parser.read()
    results = {}
    for output in op.outputs:
        if output.name not in parser.scope:
            message = f"the formula never assigns the output `{output.name}`"
            report.error(
                output.span, "unbound-name", message, report.suggest(output.name, parser.places)
            )
        elif value := parser.scope[output.name]:
            if roles[output.name] == "per_row" and value.varies == Varies.BY_ELEMENT:
                message = (
                    f"`{output.name}` has one value for each row, but this varies along the row"
                )
                report.error(
                    parser.places[output.name],
                    "wrong-type",
                    message,
                    "reduce it with `sum`, `mean` or `max`",
                )
            results[output.name] = (
                graph.apply("where", value, 1, 0) if value.is_condition else value
            )
    declared, op = op, _with_randomness(op, parser.rates, report)
    if report.errors != errors:
        return None
    report_unused(parsed, declared)
    formula = Formula(
        text.text.strip(),
        absent,
        like,
        roles,
        results,
        tuple(rate for rate, _ in parser.rates),
        parser.names,
        graph,
    )
    module = module_of(op.name)
    return replace(op, formula=formula, kernel=f"{module}.forward", reference=f"{module}.reference")


def is_mask(tensor: Tensor) -> bool:
    return tensor.dtype == DType("bool", literal=True)


def _read_absent(fields: Fields, op: Op) -> tuple[tuple[str, float], ...]:
    optional = {tensor.name: tensor for tensor in op.inputs if tensor.optional}
    found = []
    for name, value in fields.scalar_mapping("absent"):
        if not fields.knows(name, "absent", optional, f"an optional input of `{op.name}`"):
            continue
        kind = "bool" if is_mask(optional[name.text]) else "float"
        read = read_attribute(name, Scalar(value.span, f"{kind} = {value.text}"), Report())
        if read and isinstance(read.default, bool | float):
            found.append((name.text, float(read.default)))
        else:
            expected = "`true` or `false`" if kind == "bool" else "a number"
            message = (
                f"`absent` gives `{name.text}` the value `{brief(value.text)}`; expected {expected}"
            )
            fields.report.error(value.span, "invalid-default", message)
    return tuple(found)


def _roles(op: Op, report: Report) -> tuple[str, dict[str, Role]] | None:
    """A required input with the longest shape, and what each tensor is to a row of it."""
    errors = report.errors
    plain = [
        tensor
        for tensor in op.inputs
        if not tensor.optional and not any(dim.broadcast for dim in tensor.dims)
    ]
    like = max(
        plain,
        key=lambda tensor: (
            len(tensor.dims),
            any(dim.variadic for dim in tensor.dims),
            not is_mask(tensor),
        ),
        default=op.inputs[0],
    )
    full = [str(dim) for dim in like.dims]
    shapes: dict[tuple[str, ...], Role] = {}
    if full and not like.dims[-1].variadic:
        shapes = {(full[-1],): "weight", tuple(full[:-1]): "per_row"}
    shapes[tuple(full)] = "full"
    roles: dict[str, Role] = {}
    for tensor in (*op.inputs, *op.outputs):
        is_input = tensor in op.inputs
        allowed = {dims: role for dims, role in shapes.items() if is_input or role != "weight"}
        dims = tuple(str(dim).removeprefix("~") for dim in tensor.dims)
        if any(dim.broadcast for dim in tensor.dims):
            allowed = {tuple(full): "broadcast"} if is_mask(tensor) and tensor is not like else {}
        if dims in allowed and not op.infer_meta:
            roles[tensor.name] = allowed[dims]
        else:
            expected = " or ".join(
                f"[{', '.join(shape)}]"
                for shape in reversed(shapes)
                if is_input or shapes[shape] != "weight"
            )
            message = (
                f"a formula works on rows of `{like.name}`, so `{tensor.name}` must be "
                f"{expected}, not {tensor.shape_text}"
            )
            report.error(
                tensor.span,
                "wrong-type",
                message,
                "only a bool mask may broadcast" if "~" in tensor.shape_text else "",
            )
        if not (_is_float(tensor.dtype, op) or (is_input and is_mask(tensor))):
            message = (
                f"a formula needs `{tensor.name}` to be "
                f"floating-point{' or bool' if is_input else ''}, and `{tensor.dtype}` may not be"
            )
            report.error(tensor.span, "wrong-type", message)
    return (like.name, roles) if report.errors == errors else None


def _is_float(dtype: DType, op: Op) -> bool:
    if dtype.accumulator or dtype.literal:
        return dtype.accumulator or dtype.name in FLOAT_NAMES
    choices = dict(op.dtypes).get(dtype.name)
    return choices is not None and all(_is_float(choice, op) for choice in choices)


def _leaves(op: Op, roles: dict[str, Role], graph: Graph) -> dict[str, Node]:
    leaves = {
        tensor.name: graph.tensor(tensor.name, roles[tensor.name], is_mask(tensor))
        for tensor in op.inputs
    }
    for attribute in op.attributes:
        if attribute.kind in ("bool", "float", "int") and not (
            attribute.is_list or attribute.optional
        ):
            leaves[attribute.name] = graph.leaf(
                "flag" if attribute.kind == "bool" else "attribute", attribute.name
            )
    bound = {
        dim.size.text
        for tensor in op.inputs
        if not tensor.optional
        for dim in tensor.dims
        if dim.binds and not dim.variadic
    }
    full = next(tensor for tensor in op.inputs if roles[tensor.name] == "full")
    leaves |= {str(dim): graph.leaf("size", str(dim)) for dim in full.dims if str(dim) in bound}
    return leaves


def _with_randomness(op: Op, found: list[tuple[Node, Span]], report: Report) -> Op:
    """Require each rate to lie in [0, 1]. By default, the op draws when one of them is not 0."""
    requirements, valid = list(op.requirements), []
    for rate, span in found:
        if not rates.is_rate(rate) or (rate.op == "number" and not 0 <= rate.value <= 1):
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
