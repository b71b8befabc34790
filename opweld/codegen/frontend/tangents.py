"""Make the op that gives a formula's tangents.

It is a formula op like any other, with a derived gradient. So it has tangents of its own, and those
two give every higher derivative.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import count

from ..formula.forward_mode import tangents_of
from ..ir.ops import Op, Tensor
from ..source.diagnostics import Report
from ..source.names import Namespace
from .backward import may_be_float
from .rederiving import names_of, rederived


def tangent_op(op: Op, moving: Collection[str]) -> Op:
    """Its further inputs are the tangents of those in `moving`. Its outputs keep their names."""
    assert op.formula is not None
    formula, names = op.formula, names_of(op, Report())
    tangents = {t.name: _tangent(t, names) for t in op.inputs if t.name in moving}
    outputs = tuple(output for output in op.public_outputs if may_be_float(output.dtype, op))
    results = tangents_of(formula, {name: tangent.name for name, tangent in tangents.items()})
    like = {tensor.name: tensor.name for tensor in (*op.inputs, *outputs)}
    like |= {tangent.name: name for name, tangent in tangents.items()}
    formula = replace(
        formula,
        roles={name: formula.roles[of] for name, of in like.items()},
        widths={name: formula.widths[of] for name, of in like.items() if of in formula.widths},
        results={output.name: results[output.name] for output in outputs},
        saved=(),
        order=formula.order + 1,
    )
    args = (*op.args, *tangents.values())
    changed = replace(op, args=args, outputs=outputs, formula=formula, gradient=None)
    return rederived(changed, f"{op.name}_jvp")


def _tangent(tensor: Tensor, names: Namespace) -> Tensor:
    wanted = (f"{tensor.name}_tangent{i if i > 1 else ''}" for i in count(1))
    name = next(name for name in wanted if name not in names and f"{name}_grad" not in names)
    names.claim(name, "a tangent", tensor.span)
    dims = tuple(replace(dim, binds=False) for dim in tensor.dims)
    return replace(tensor, name=name, dims=dims, values=None, is_sorted=False)
