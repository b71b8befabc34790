"""Make a new formula op from one that has been read and checked."""

from __future__ import annotations

from dataclasses import replace

from ..ir.ops import Op
from ..source.diagnostics import Report
from ..source.names import Namespace
from .derive import derive
from .formulas import fits_a_kernel, module_of


def without_gradient(op: Op) -> Op:
    """It also lacks the outputs that `backward: auto` has added."""
    formula = op.formula
    assert formula is not None
    results = {name: node for name, node in formula.results.items() if name not in formula.saved}
    return replace(
        op,
        outputs=tuple(output for output in op.outputs if output.name in results),
        formula=replace(formula, results=results, saved=()),
        gradient=None,
    )


def names_of(op: Op, report: Report) -> Namespace:
    names, tensors = Namespace(report), (*op.inputs, *op.outputs)
    symbols = (name for tensor in tensors for dim in tensor.dims for name in dim.size.names)
    for name in {
        *(a.name for a in (*op.args, *op.outputs)),
        *symbols,
        *dict(op.lets),
        *dict(op.dtypes),
    }:
        names.claim(name, "a name of the op", op.span)
    return names


def rederived(op: Op, name: str, has_gradient: bool = True) -> Op:
    """The op under that name, with a derived gradient. It writes to no input."""
    assert op.formula is not None
    report, module = Report(), module_of(name)
    made: Op | None = replace(
        op,
        name=name,
        args=tuple(replace(arg, keyword_only=True) for arg in op.args),
        kernel=f"{module}.forward",
        reference=f"{module}.reference",
        aliases=(),
        arg_aliases=(),
        inplace=(),
        autocast="keep",
    )
    if made and fits_a_kernel(op.formula, op.span, report) and has_gradient:
        made = derive(made, op.span, names_of(made, report), report)
    if not made or report.errors:
        raise NotImplementedError(f"{name}: {report.diagnostics[0].message}")
    return made
