"""Along its independent axes, a call can be cut over devices, and many calls joined into one.

Each plan that is made here is put to InferMeta, so the op's own rules have the last word.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .bodies import on_demand
from .checking import Checked, infer
from .meta import Meta
from .rules import cdiv
from .spec import Attributes, Mask, OpSpec, Place

Shape = tuple[int, ...]
Metas = Sequence[Meta | None]
Axis = Mapping[str, int]
"""Where an independent axis lies in each tensor. Any other input is shared along it, and any other
output, which is then such an input's gradient, is a sum over it."""


def independent_axes(op: OpSpec, checked: Checked) -> list[Axis]:
    shapes, found = _shapes(checked), list[Axis]()
    for group in op.independent:
        spans = _spans(group, checked)
        for back in range(max(map(len, spans.values()), default=0), 0, -1):
            axis = {name: span[-back] for name, span in spans.items() if len(span) >= back}
            sizes = {name: shapes[name][at] for name, at in axis.items()}
            is_single = all(size == 1 for size in sizes.values())
            found.append({name: at for name, at in axis.items() if is_single or sizes[name] != 1})
    return found


def _shapes(checked: Checked) -> dict[str, Shape]:
    return {name: meta.shape for name, meta in (checked.inputs | checked.outputs).items()}


def _spans(group: Mapping[str, Place], checked: Checked) -> dict[str, range]:
    spans = {}
    for name, shape in _shapes(checked).items():
        if place := group.get(name):
            value = checked.symbols[place.symbol]
            length = len(value) if isinstance(value, tuple) else 1
            end = length if place.after is None else max(len(shape) - place.after, 0)
            spans[name] = range(max(end - length, 0), end)
    return spans


def _accepted(
    op: OpSpec, metas: Metas, shapes: Mapping[str, Shape], attributes: Attributes, wanted: Mask
) -> Checked | None:
    """The call with these shapes for its inputs, if that is a valid one."""
    named = zip(op.inputs, metas, strict=True)
    try:
        return infer(
            op, [m and Meta(shapes[name], m.dtype) for name, m in named], attributes, wanted
        )
    except ValueError:
        return None


# Sharding


class MeshAxis(NamedTuple):
    devices: int
    sharded: Sequence[tuple[str, int]]
    """The inputs that are cut over it now, each with its axis."""


def cuts(
    op: OpSpec,
    metas: Metas,
    attributes: Attributes,
    wanted: Mask,
    mesh: Sequence[MeshAxis],
    may_be_uneven: bool = False,
) -> list[Axis]:
    """For each axis of the mesh, the first of its cuts that the op can keep. Otherwise none."""
    checked = infer(op, metas, attributes, wanted)
    axes, shapes, chosen = independent_axes(op, checked), _shapes(checked), []

    def cut(axis: Axis, devices: int) -> dict[str, Shape] | None:
        sizes = {shapes[name][at] for name, at in axis.items()}
        is_even = not any(size % devices for size in sizes)
        if not (is_even or (may_be_uneven and len(sizes) == 1 and axis not in chosen)):
            return None
        # The first device has the most, and the last the least.
        for device in (devices - 1, 0):
            local = dict(shapes)
            for name, at in axis.items():
                size, most = shapes[name][at], cdiv(shapes[name][at], devices)
                own = min(most, max(size - device * most, 0))
                local[name] = (*shapes[name][:at], own, *shapes[name][at + 1 :])
            found = _accepted(op, metas, local, attributes, wanted)
            if found is None or _shapes(found) != local:
                return None
        return local

    for devices, sharded in mesh:
        offered = (axis for name, at in sharded for axis in axes if axis.get(name) == at)
        kept = ((axis, local) for axis in offered if (local := cut(axis, devices)))
        axis, shapes = next(kept, ({}, shapes))
        chosen.append(axis)
    return chosen


# Batching


class Joined(NamedTuple):
    """How the samples of one tensor lie in the call that takes them all."""

    axis: int
    apart: Shape
    """Its shape with the samples along `axis`. The axes beside it may be padding, or broadcast."""
    shape: Shape


def joining(
    op: Any,
    metas: Metas,
    attributes: Attributes,
    wanted: Mask,
    mapped: Sequence[str],
    count: int,
    may_generate: bool = True,
) -> tuple[Any, dict[str, Joined]] | None:
    """The op that takes all the samples, and its plan from `joined`.

    Where samples have their own weights, or gradients of those, it is another form of a formula.
    """
    if (plan := joined(op, metas, attributes, wanted, mapped, count)) is not None:
        return op, plan
    if may_generate and op.is_formula and op.independent and (other := on_demand().per_sample(op)):
        plan = joined(other, metas, attributes, wanted, mapped, count)
        return None if plan is None else (other, plan)
    return None


def joined(
    op: OpSpec,
    metas: Metas,
    attributes: Attributes,
    wanted: Mask,
    mapped: Sequence[str],
    count: int,
) -> dict[str, Joined] | None:
    """For `count` calls that differ in the `mapped` inputs: each tensor that one call for all of
    them has anew. None if there is no such call."""
    checked = infer(op, metas, attributes, wanted)
    shapes = _shapes(checked)
    for found, grows in _joinings(op, checked, mapped, count):
        if not found.keys() >= {*mapped, *checked.outputs}:
            continue
        expected = shapes | {name: tensor.shape for name, tensor in found.items()}
        whole = _accepted(op, metas, expected, attributes, wanted)
        is_each_apart = all(
            math.prod(expected[name]) == count * math.prod(shapes[name]) for name in checked.outputs
        )
        if whole and is_each_apart and _shapes(whole) == expected:
            before, after = (len(independent_axes(op, call)) for call in (checked, whole))
            if after == before + grows:
                return found
    return None


def _joinings(
    op: OpSpec, checked: Checked, mapped: Sequence[str], count: int
) -> Iterator[tuple[dict[str, Joined], bool]]:
    """Along a new axis, which copies nothing, and failing that along one that is there."""
    shapes = _shapes(checked)
    summed = {name for output in checked.outputs for name in op.gradient_of.get(output, ())}
    for group in op.independent:
        spans = _spans(group, checked)
        longest, found = max(map(len, spans.values()), default=0), {}
        for name, span in spans.items():
            place, shape = group[name], shapes[name]
            may_stay = (
                place.broadcasts and name in checked.inputs and name not in (*mapped, *summed)
            )
            if isinstance(checked.symbols[place.symbol], tuple) and not may_stay:
                missing = longest - len(span) + max((place.after or 0) - len(shape), 0)
                new = (*shape[: span.start], count, *(1,) * missing, *shape[span.start :])
                found[name] = Joined(span.start, new, new)
        yield found, True
    for axis in independent_axes(op, checked):
        found = {}
        for name, at in axis.items():
            before, size, after = shapes[name][:at], shapes[name][at], shapes[name][at + 1 :]
            found[name] = Joined(
                at, (*before, count, size, *after), (*before, count * size, *after)
            )
        yield found, False
