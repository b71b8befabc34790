"""The other names that a gradient op takes from its forward op's aliases."""

from __future__ import annotations

from dataclasses import replace

from ..ir.ops import Library, Op


def with_gradient_aliases(library: Library) -> Library:
    """Each gradient op is also `<alias>_grad`, wherever nothing else has that name."""
    taken = {name for op in library.all_ops for name in (op.name, *op.aliases)}

    def aliased(op: Op) -> Op:
        if op.gradient is None:
            return op
        names = tuple(f"{alias}_grad" for alias in op.aliases if f"{alias}_grad" not in taken)
        gradient = replace(op.gradient.op, aliases=names)
        return replace(op, gradient=replace(op.gradient, op=gradient))

    return replace(library, ops=tuple(map(aliased, library.ops)))
