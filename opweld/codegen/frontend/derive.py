"""`backward: auto`: make a formula's gradient op.

The gradient saves the inputs that it reads and nothing else, and computes the forward's values
again. In a kernel bound by memory that is free, where saving them would not be.
"""

from __future__ import annotations

from dataclasses import replace

from ..formula.autodiff import ReversePass
from ..ir.graph import Node, reachable
from ..ir.ops import Gradient, Op, Tensor
from ..source.diagnostics import Span
from ..source.names import Namespace
from . import backward
from .formulas import is_mask, module_of


def derive(op: Op, span: Span, names: Namespace) -> Gradient:
    formula = op.formula
    assert formula is not None
    incoming = backward.incoming_gradients(op)
    roles = {
        **formula.roles,
        **{grad.name: formula.roles[grad.name.removesuffix("_grad")] for grad in incoming},
    }
    formula = replace(formula, roles=roles)
    adjoints = ReversePass(formula, incoming).run()

    # Inputs with one gradient share one output, and one that only passes through needs none.
    passed = {
        (formula.graph.tensor(grad.name, roles[grad.name]), grad.type_text): grad
        for grad in incoming
        if not grad.optional
    }
    owners: dict[tuple[Node, str], list[Tensor]] = {}
    sources = {}
    for tensor in (tensor for tensor in op.inputs if not is_mask(tensor)):
        leaf = formula.graph.tensor(tensor.name, roles[tensor.name])
        key = (adjoints.get(leaf) or formula.graph.number(0), tensor.type_text)
        if key not in passed:
            owners.setdefault(key, []).append(tensor)
        sources[tensor.name] = f"{owners[key][0].name}_grad" if key in owners else passed[key].name
    results = {f"{group[0].name}_grad": value for (value, _), group in owners.items()}
    outputs = tuple(
        backward.gradient_output(f"{group[0].name}_grad", group) for group in owners.values()
    )
    # Gradients that differ only in their dtype's symbol are one in a call where the dtypes agree.
    first = {(value, grad.shape_text): grad.name for (value, _), grad in passed.items()}
    twins = {
        output.name: first.setdefault((results[output.name], output.shape_text), output.name)
        for output in outputs
    }
    outputs = backward.share(outputs, {name: twin for name, twin in twins.items() if twin != name})
    for tensor in (*incoming, *outputs):
        names.claim(tensor.name, "a gradient", span)

    read = {node.value for node in reachable(results.values()) if node.op in ("tensor", "present")}
    saves = dict.fromkeys(tensor.name for tensor in op.inputs if tensor.name in read)
    labels = {
        value: f"d_{formula.names[node]}"
        for node, value in adjoints.items()
        if node in formula.names and value.args
    }
    roles |= {output.name: roles[output.gradient_of[0]] for output in outputs}
    module = module_of(op.name)
    lowered = replace(
        backward.lower(op, saves, incoming, outputs),
        name=f"{op.name}_grad",
        span=span,
        kernel=f"{module}.backward",
        reference=f"{module}.reference_grad",
        formula=replace(formula, results=results, names={**labels, **formula.names}),
    )
    return Gradient(lowered, tuple(saves), tuple(sources.items()))
