"""Make the form of a formula op in which each sample of a batch may have its own weights."""

from __future__ import annotations

from dataclasses import replace

from ..ir.graph import PER_ROW
from ..ir.ops import Op, Tensor
from .rederiving import rederived, without_gradient


def per_sample_op(op: Op) -> Op | None:
    """Every input that rows share may have their leading axes. None if it cannot gain one."""
    base = without_gradient(op)
    formula = base.formula
    assert formula is not None
    dims = next(tensor.dims for tensor in op.inputs if tensor.name == formula.like)
    if not (len(dims) > 1 and dims[0].variadic):
        return None
    leading = [replace(dim, binds=False, broadcast=True) for dim in dims[:-1]]
    roles, args = dict(formula.roles), []
    for arg in base.args:
        if not isinstance(arg, Tensor) or roles[arg.name] in ("full", "per_row"):
            args.append(arg)
            continue
        has_columns = roles[arg.name] not in PER_ROW
        lacking = max(len(leading) + has_columns - len(arg.dims), 0)
        roles[arg.name] = "broadcast" if has_columns else "broadcast_per_row"
        args.append(replace(arg, dims=(*leading[:lacking], *arg.dims)))
    changed = replace(base, args=tuple(args), formula=replace(formula, roles=roles))
    if changed.args == base.args:
        return None
    return rederived(changed, f"{op.name}_per_sample", has_gradient=bool(op.gradient))
