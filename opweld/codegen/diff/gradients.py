"""Compare which inputs get a gradient, and what the gradient op takes and returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..ir.ops import Gradient, Op
from .bodies import compare_kernels, compare_layouts
from .calls import Change, breaking, compare_gradients
from .signatures import compare_schemas, differentiable


def compare_derivatives(old: Op, new: Op, renamed: Mapping[str, str]) -> Iterator[Change]:
    was = [renamed.get(name, name) for name in differentiable(old)]
    now = differentiable(new)
    # An input whose gradient was left out, in a call that had others, is held constant.
    constant = {renamed.get(tensor.name) for tensor in old.inputs} - {*was} if old.gradient else ()
    for name in filter(constant.__contains__, now):
        yield breaking(f"`{name}` now gets a gradient, from autograd, JAX and `vjp`")
    yield from compare_gradients(was, [name for name in now if name not in constant])
    if old.gradient and new.gradient:
        yield from _compare_arguments(old.gradient, new.gradient, renamed)
        yield from _compare_results(old.gradient, new.gradient, renamed)
        yield from compare_layouts(old.gradient.op, new.gradient.op)
        for breaks, text in compare_kernels(old.gradient.op, new.gradient.op):
            yield Change(breaks, f"the gradient's {text}")


def _compare_arguments(
    old: Gradient, new: Gradient, renamed: Mapping[str, str]
) -> Iterator[Change]:
    if {(renamed.get(name, name), unless) for name, unless in _saves(old)} != {*_saves(new)}:
        saves = (
            f"{name} if {unless} is absent" if unless else name for name, unless in _saves(new)
        )
        yield breaking(
            f"the gradient now saves {', '.join(saves) or 'nothing'}, which changes the arguments "
            f"of `{old.op.name}`; autograd, JAX and `vjp` still work"
        )
    elif all(arg.name in renamed for arg in old.op.attributes):
        yield from compare_schemas(old.op, new.op, renamed)


def _saves(gradient: Gradient) -> list[tuple[str, str | None]]:
    """Each saved tensor, and the output whose absence it makes up for."""
    unless = {tensor.name: tensor.read_without for tensor in gradient.op.inputs}
    return [(name, unless[name]) for name in gradient.saves]


def _compare_results(old: Gradient, new: Gradient, renamed: Mapping[str, str]) -> Iterator[Change]:
    was, now = (", ".join(output.name for output in side.op.outputs) for side in (old, new))
    if was != now:
        yield breaking(f"`{old.op.name}` returned ({was}) and returns ({now})")
        return
    sources = _sources(new)
    for name, source in _sources(old).items():
        if (now := sources.get(renamed.get(name, name), source)) != source:
            yield breaking(
                f"in `{old.op.name}`, the gradient of `{name}` was {source} and is {now}"
            )


def _sources(gradient: Gradient) -> dict[str, str]:
    """Each input, to the results of the gradient op that may be its gradient."""
    others = {output.name: output.unless_like for output in gradient.op.outputs}
    return {
        name: f"`{source} or {others[source]}`" if others.get(source) else f"`{source}`"
        for name, source in gradient.sources
    }
