"""`backward: auto`: make a formula's gradient op.

The gradient saves the inputs that it reads, and computes the forward's values again. In a kernel
bound by memory that is free, but for a reduction that would cost one more pass over the row. Those
become intermediate outputs of the forward.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from ..formula.build import Builder
from ..formula.jvp import MissingRuleError, jvp
from ..formula.kinds import arithmetic_of
from ..formula.saving import substitute, worth_saving
from ..formula.transpose import Cotangent, Transposition
from ..ir.graph import Formula, Kind, Node, reachable
from ..ir.ops import Gradient, Op, Tensor
from ..source.diagnostics import Report, Span
from ..source.names import Namespace
from . import backward
from .formulas import fits_a_kernel, module_of

_SAVED_NAMES = {"sum": "row_sum", "exp_shift": "row_max", "exp_sum": "exp_sum"}


def derive(op: Op, span: Span, names: Namespace, report: Report) -> Op | None:
    """The op with its gradient, and with the intermediates that this saves."""
    assert op.formula is not None
    inputs = [tensor for tensor in op.inputs if backward.may_be_float(tensor.dtype, op)]
    incoming = backward.incoming_gradients(op)
    try:
        if not (inputs and incoming):
            raise MissingRuleError(f"it has no floating-point {'output' if inputs else 'input'}")
        gradients, labels = _gradients(op.formula, inputs, incoming)
    except MissingRuleError as error:
        message = f"`{op.name}` cannot be differentiated: {error}"
        report.error(span, "not-differentiable", message, "remove `backward`")
        return None
    op, saved = _with_saved(op, gradients, names, span)
    formula = op.formula
    assert formula is not None
    changed = substitute(Builder(formula.graph), gradients.values(), saved)
    gradients = {name: changed[value] for name, value in gradients.items()}
    labels = {changed[node]: name for node, name in labels.items() if node in changed}

    outputs, results, sources = _outputs(inputs, incoming, gradients)
    # An input that the positions of a list share gets a term of its gradient from each.
    outputs = tuple(replace(output, is_list=bool(op.lists)) for output in outputs)
    for tensor in (*incoming, *outputs):
        names.claim(tensor.name, "a gradient", span)
    read = {node.value for node in reachable(results.values()) if node.op in ("tensor", "present")}
    saves = dict.fromkeys(t.name for t in (*op.inputs, *op.outputs) if t.name in read)
    like = {grad.name: grad.name.removesuffix("_grad") for grad in incoming}
    like |= {output.name: output.gradient_of[0] for output in outputs}
    formula = replace(
        formula,
        roles={**formula.roles, **{name: formula.roles[of] for name, of in like.items()}},
        widths={
            **formula.widths,
            **{name: formula.widths[of] for name, of in like.items() if of in formula.widths},
        },
        results=results,
        names=labels,
    )
    if not fits_a_kernel(formula, span, report):
        return None
    module = module_of(op.name)
    lowered = replace(
        backward.lower(op, saves, incoming, outputs),
        name=f"{op.name}_grad",
        span=span,
        kernel=f"{module}.backward",
        reference=f"{module}.reference_grad",
        formula=formula,
    )
    return replace(op, gradient=Gradient(lowered, tuple(saves), tuple(sources.items())))


def _gradients(
    formula: Formula, inputs: list[Tensor], incoming: list[Tensor]
) -> tuple[dict[str, Node], dict[Node, str]]:
    """Each input's gradient, and names for the values on the way."""
    f, widths = Builder(formula.graph), formula.widths
    leaves = {t.name: f.tensor(t.name, Kind.FLOAT, widths.get(t.name)) for t in inputs}
    given = {
        leaf: f.tensor(name, leaf.kind, leaf.width, "tangent") for name, leaf in leaves.items()
    }
    results = {grad: formula.results[grad.name.removesuffix("_grad")] for grad in incoming}
    tangents = jvp(f, results.values(), given)
    # An output that got no gradient is a branch that was not chosen.
    present = {grad: f.leaf("present", grad.name) for grad in incoming}
    seeds = []
    for grad, result in results.items():
        if result in tangents:
            value = f.tensor(grad.name, Kind.FLOAT, widths.get(grad.name.removesuffix("_grad")))
            guard = frozenset([present[grad]] if grad.optional else [])
            seeds.append((tangents[result], Cotangent(value, guard)))
    found = Transposition(f, seeds, {*present.values()}).run()
    labels = {
        found[tangents[node]]: f"d_{name}"
        for node, name in formula.names.items()
        if tangents.get(node) in found and found[tangents[node]].args
    }
    gradients = {name: found.get(given[leaf], f.number(0.0)) for name, leaf in leaves.items()}
    return gradients, {**labels, **formula.names}


def _with_saved(
    op: Op, gradients: Mapping[str, Node], names: Namespace, span: Span
) -> tuple[Op, dict[Node, Node]]:
    """The op with an output for each value that is worth saving, and the leaf that reads each."""
    formula = op.formula
    assert formula is not None
    dims = next(tensor.dims for tensor in op.inputs if tensor.name == formula.like)
    if (dtype := arithmetic_of(op)) is None or not dims or dims[-1].variadic:
        return op, {}
    saved: dict[str, Node] = {}
    for node in worth_saving(formula.nodes, gradients.values()):
        wanted = (f"{_SAVED_NAMES[node.op]}{f'_{i}' if i > 1 else ''}" for i in count(1))
        name = next(name for name in wanted if name not in names)
        names.claim(name, "a saved value", span)
        saved[name] = node
    leading = tuple(replace(dim, binds=False) for dim in dims[:-1])
    doc = "`backward: auto` saves it for the gradient."
    outputs = (
        Tensor(name, dtype, leading, span, doc, intermediate=True, is_list=bool(op.lists))
        for name in saved
    )
    formula = replace(
        formula,
        roles={**formula.roles, **dict.fromkeys(saved, "per_row")},
        results={**formula.results, **saved},
        saved=tuple(saved),
    )
    f = Builder(formula.graph)
    leaves = {node: f.tensor(name, Kind.FLOAT, None) for name, node in saved.items()}
    return replace(op, outputs=(*op.outputs, *outputs), formula=formula), leaves


def _outputs(
    inputs: list[Tensor], incoming: list[Tensor], gradients: Mapping[str, Node]
) -> tuple[tuple[Tensor, ...], dict[str, Node], dict[str, str]]:
    """The gradient op's outputs, their values, and the tensor that is each input's gradient.

    Inputs with one gradient share one output, and one that only passes through needs none.
    """

    def shape(tensor: Tensor) -> str:
        """Two inputs that broadcast may differ in a call, however alike they are declared."""
        is_own = any(dim.broadcast for dim in tensor.dims)
        return tensor.name if is_own else f"{'list' * tensor.is_list}{tensor.shape_text}"

    required = {grad.name: grad for grad in incoming if not grad.optional}
    passed = {
        (value, shape(grad), grad.dtype): grad.name
        for value in gradients.values()
        if value.op == "tensor" and (grad := required.get(value.value))
    }
    owners: dict[tuple[Node, str, object], list[Tensor]] = {}
    sources = {}
    for tensor in inputs:
        key = (gradients[tensor.name], shape(tensor), tensor.dtype)
        if key not in passed:
            owners.setdefault(key, []).append(tensor)
        sources[tensor.name] = passed.get(key) or f"{owners[key][0].name}_grad"
    names = {key: f"{group[0].name}_grad" for key, group in owners.items()}
    outputs = tuple(backward.gradient_output(names[key], group) for key, group in owners.items())
    # Gradients that differ only in their dtype's symbol are one in a call where the dtypes agree.
    first = {key[:2]: name for key, name in passed.items()}
    twins = {name: first.setdefault(key[:2], name) for key, name in names.items()}
    outputs = backward.share(outputs, {name: twin for name, twin in twins.items() if twin != name})
    return outputs, {name: key[0] for key, name in names.items()}, sources
