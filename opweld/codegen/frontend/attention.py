"""Give an op the body that its entry's `attention` describes, and the gradient of that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...runtime.abi import AUTO, BACKEND
from ...runtime.dtype_names import FLOAT_NAMES
from ..formula.build import Builder
from ..formula.intervals import over_tile
from ..formula.jvp import MissingRuleError, jvp
from ..formula.kinds import dtypes_of
from ..formula.liveness import report_unread
from ..formula.reading import Condition, Reader
from ..formula.scores import ATTENDED, ScoreParser
from ..formula.transpose import Cotangent, Transposition
from ..ir.graph import Graph, Kind, Node, Scoring, names_read, reachable
from ..ir.ops import Attribute, Gradient, Op, Tensor
from ..ir.sizes import ZERO, Facts
from ..source.diagnostics import Report, Span
from ..source.fields import Fields
from ..source.names import Namespace
from ..source.nodes import Mapping as YamlMapping
from ..source.nodes import Scalar
from ..source.syntax import parse_formula
from . import backward, keys
from .expressions import Symbol
from .formulas import attribute_leaves, module_of, with_conditions, with_randomness
from .forward import Forward

KERNELS = ("hopper", "flash", "math")
STATISTICS = ("row_max", "row_sum")
_PLACES = {"s": "the score", "b": "the batch", "h": "the head", "i": "the query", "j": "the key"}
_MAY_READ = {"score": "sbhij", "mask": "bhij", "scale": "", "dropout": ""}


def read_attention(entry: Forward) -> Op | None:
    op, report = entry.op, entry.fields.report
    node, errors = entry.fields.get("attention"), report.errors
    assert op is not None and node is not None
    if not isinstance(node, YamlMapping):
        entry.fields.wrong_form(node, "attention", "a mapping, such as `{mask: j <= i}`")
        return None
    fields = Fields(node, "`attention`", keys.ATTENTION, report)
    for name, what in {**_PLACES, BACKEND: "the choice of kernel"}.items():
        entry.names.claim(name, f"{what} in `attention`", node.span)
    _check_tensors(op, report)
    if report.errors != errors:
        return None
    f = Builder(Graph(Facts({})))
    texts = {key: text for key in keys.ATTENTION if (text := fields.scalar(key))}
    names: dict[Node, str] = {}
    values = {
        key: _read(key, text, op, entry.scope, f, names, report) for key, text in texts.items()
    }
    if rate := values.get("dropout"):
        op = with_randomness(op, [(rate, texts["dropout"].span)], report)
    elif op.random:
        report.error(node.span, "wrong-form", "`random` needs a `dropout` under `attention`")
    heads, groups = (_input(op, name).dims[1].size.text for name in ATTENDED[:2])
    if heads != groups:
        rule = f"{groups} == {heads} or {groups} > 0 and {heads} % {groups} == 0"
        means = "a number of heads in `key` that divides the number in `query`"
        op = with_conditions(op, [Condition(rule, means, node.span)], entry.scope, report)
    if report.errors != errors:
        return None

    score, mask = values.get("score"), values.get("mask")
    bounds, surveys = over_tile(f, mask) if mask else (None, False)
    scoring = Scoring(
        tuple((key, text.text.strip()) for key, text in texts.items()),
        score and f.convert(score, Kind.FLOAT),
        mask,
        values.get("scale"),
        rate,
        bounds and (bounds.high, f("logical_not", bounds.low)),
        surveys,
        names,
        f.graph,
    )
    report_unread(op, {*ATTENDED, *names_read(*values.values())}, report)
    doc = "The GPU kernel. One that cannot serve the call raises and says why."
    choice = Attribute(BACKEND, "enum", node.span, (AUTO, *KERNELS), False, True, AUTO, doc, True)
    module = module_of(op.name)
    return replace(
        op,
        args=(*op.args, choice),
        attention=scoring,
        kernel=tuple((name, f"{module}.plan") for name in KERNELS),
        reference=f"{module}.reference",
    )


def _input(op: Op, name: str) -> Tensor:
    return next(tensor for tensor in op.inputs if tensor.name == name)


def _check_tensors(op: Op, report: Report) -> None:
    form = "`query: T[B, H, L, D]`, `key: T[B, G, S, D]` and `value: T[B, G, S, Dv]`"
    required = {tensor.name for tensor in op.inputs if not tensor.optional}
    if not required.issuperset(ATTENDED) or len(op.outputs) != 1:
        message = f"`attention` needs the required inputs {form}, and one output"
        report.error(op.span, "signature", message)
        return
    tensors = [*(_input(op, name) for name in ATTENDED), op.outputs[0]]
    for tensor in (*op.inputs, *op.outputs):
        is_attended = tensor in tensors
        if any(dim.variadic or (dim.broadcast and is_attended) for dim in tensor.dims) or (
            is_attended and len(tensor.dims) != 4
        ):
            axes = "four plain axes" if is_attended else "a fixed number of axes"
            report.error(tensor.span, "wrong-type", f"`{tensor.name}` must have {axes}")
            return
    (batch, heads, rows, width), (_, groups, columns, _), (*_, value_width), _ = (
        [str(dim) for dim in tensor.dims] for tensor in tensors
    )
    shapes = (groups, columns, width), (groups, columns, value_width), (heads, rows, value_width)
    dtype = tensors[0].dtype
    for tensor, shape in zip(tensors[1:], shapes, strict=True):
        if tensor.type_text != (expected := f"{dtype}[{batch}, {', '.join(shape)}]"):
            report.error(tensor.span, "wrong-type", f"`{tensor.name}` must be `{expected}`")
    if not dtypes_of(dtype, op) <= {*FLOAT_NAMES}:
        report.error(tensors[0].span, "wrong-type", "`query` must be floating-point")
    if tensors[-1].layout[-1:] not in ((), (-1,)):
        report.error(tensors[-1].span, "wrong-form", "the output's `layout` must end with -1")
    for tensor in op.inputs:
        follows = tensor.dtype.name == dtype.name or dtypes_of(dtype, op) == {"float64"}
        choices = dict(op.dtypes).get(tensor.dtype.name, ())
        follows |= bool(choices) and not any(c.literal and c.name == "float64" for c in choices)
        if "float64" in dtypes_of(tensor.dtype, op) and not follows:
            message = f"`{tensor.name}` may be float64 when `query` is not"
            report.error(tensor.span, "wrong-type", message, f"use `acc({dtype})`")


def _read(
    key: str,
    text: Scalar,
    op: Op,
    scope: Mapping[str, Symbol],
    f: Builder,
    names: dict[Node, str],
    report: Report,
) -> Node | None:
    if (parsed := parse_formula(text, report)) is None:
        return None
    if not parsed.tree.body:
        report.error(text.span, "wrong-form", f"`{key}` is empty")
        return None
    leaves = attribute_leaves(op, f)
    sizes = (name for name, symbol in scope.items() if symbol.kind == "int" and not symbol.needs)
    leaves = {name: f.leaf("dimension", name, Kind.INT) for name in sizes} | leaves
    leaves |= {name: f.place(name, Kind.FLOAT if name == "s" else Kind.INT) for name in _PLACES}
    parser = ScoreParser(Reader(parsed, op, f, ZERO), leaves)
    if (value := parser.result()) is None:
        return None
    names |= parser.names
    for node in reachable([value]):
        is_read = node.op == "read" or (node.op == "present" and key == "scale")
        if (
            node.value not in _MAY_READ[key]
            if node.op == "place"
            else is_read and not _MAY_READ[key]
        ):
            report.error(text.span, "wrong-type", f"`{key}` cannot read `{node.value}`")
            return None
    if (value.kind == Kind.BOOL) != (key == "mask"):
        expected = "a condition" if key == "mask" else "a number"
        hint = "compare it, as in `j <= i`" if key == "mask" else "a condition belongs in `mask`"
        report.error(text.span, "wrong-type", f"`{key}` must be {expected}", hint)
        return None
    return value


def derive_attention(op: Op, span: Span, names: Namespace, report: Report) -> Op | None:
    """The op with its gradient, and with the statistics that this saves."""
    assert op.attention is not None
    try:
        scoring = _differentiated(op.attention)
    except MissingRuleError as error:
        message = f"`{op.name}` cannot be differentiated: {error}"
        report.error(span, "not-differentiable", message, "remove `backward`")
        return None
    (out,), doc = op.outputs, "`backward: auto` saves it for the gradient."
    dtype, dims = replace(out.dtype, accumulator=True), out.dims[:-1]
    saved = [Tensor(name, dtype, dims, span, doc, intermediate=True) for name in STATISTICS]
    op = replace(op, outputs=(out, *saved), attention=scoring)
    incoming = backward.incoming_gradients(op)
    inputs = [tensor for tensor in op.inputs if backward.may_be_float(tensor.dtype, op)]
    outputs = tuple(
        replace(
            backward.gradient_output(f"{tensor.name}_grad", [tensor]),
            layout=out.layout if tensor.name in ATTENDED else (),
        )
        for tensor in inputs
    )
    for tensor in (*saved, *incoming, *outputs):
        names.claim(tensor.name, "a saved value" if tensor in saved else "a gradient", span)
    saves = dict.fromkeys(tensor.name for tensor in (*op.inputs, *op.outputs))
    lowered = replace(
        backward.lower(op, saves, incoming, outputs),
        name=f"{op.name}_grad",
        span=span,
        reference=f"{op.reference}_grad",
    )
    sources = tuple((tensor.name, f"{tensor.name}_grad") for tensor in inputs)
    return replace(op, gradient=Gradient(lowered, tuple(saves), sources))


def _differentiated(scoring: Scoring) -> Scoring:
    if scoring.score is None:
        return scoring
    f = Builder(scoring.graph)
    product, grad = f.place("s", Kind.FLOAT), f.place("grad", Kind.FLOAT)
    reads = [n for n in reachable([scoring.score]) if n.op == "read" and n.kind == Kind.FLOAT]
    given = {n: f.tensor(str(n.index), Kind.FLOAT, None, "tangent") for n in (product, *reads)}
    tangent = jvp(f, [scoring.score], given).get(scoring.score)
    found = Transposition(f, [(tangent, Cotangent(grad))], set()).run() if tangent else {}
    slope = found.get(given[product], f.number(0.0))
    terms = tuple((read, found[given[read]]) for read in reads if given[read] in found)
    return replace(scoring, slope=None if slope is grad else slope, terms=terms)
