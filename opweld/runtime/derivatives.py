"""What forward mode and higher derivatives are made of: a formula's tangents, or an op's twin.

Write T(x, t) for the tangents and G(x, dy) for the gradient. Second derivatives commute, so the
derivative of G by x, in either mode, is the gradient of T. That closes both under differentiation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from itertools import compress
from typing import Any

from .bodies import by_name, on_demand, resolve
from .op import Op
from .protocol import Framework, State, Tensor, Tensors
from .spec import Attributes
from .unrolling import declared_name


def refusal(op: Op, what: str) -> NotImplementedError:
    if op.is_smooth:
        reason = "its backward entry to save every input, since it saves an output"
        return NotImplementedError(f"{op.name}: `create_graph=True` needs {reason}")
    return NotImplementedError(
        f"{op.name}: {what} derivatives need a formula, or a `twin` in its declaration"
    )


def tangent_call(
    op: Op, framework: Framework, tensors: Tensors, tangents: Tensors
) -> tuple[Op, Tensors]:
    """The op that gives a formula's tangents, and its inputs, which start with `tensors`.

    Its outputs have the names of those whose tangents they are.
    """
    pairs = [*zip(op.inputs, tangents, strict=True)]
    moving = frozenset(declared_name(name) for name, tangent in pairs if tangent is not None)
    further = [
        framework.primitives.zeros(tensor.shape, tensor) if tangent is None else tangent
        for (name, tangent), tensor in zip(pairs, tensors, strict=True)
        if declared_name(name) in moving
    ]
    made = on_demand().tangents_of(op.declared.writer or op.declared, moving)
    return made.unroll(*op.unrolled[1:]) if op.unrolled else made, [*tensors, *further]


def run_twin(
    op: Op,
    tensors: Tensors,
    attributes: Attributes,
    state: State,
    saved: Mapping[str, Tensor] | None = None,
) -> list[Tensor]:
    """Each output, with None for the intermediates. With `saved`, unsaved inputs are zeros."""
    arguments = op.arguments(tensors, attributes)
    if "." not in op.twin:
        twin: Op = getattr(import_module(f"{op.package}.ops"), op.twin)
        own = [arguments[name] for name in twin.attributes]
        twin, tensors = twin.flatten([arguments[name] for name in twin.inputs], own)
        outputs = zip(twin.output_names, twin.dispatch(tensors, own, state), strict=True)
        found: Mapping[str, Tensor] = dict(compress(outputs, twin.public))
    else:
        arguments |= {"generator": state} if op.random else {}
        arguments |= {"saved": saved} if saved is not None else {}
        names = [*compress(op.declared.output_names, op.declared.public)]
        found = by_name(op.name, op.twin, resolve(op.name, op.package, op.twin)(**arguments), names)
        found = op.unrolled.flat(found, op.twin) if op.unrolled else found
    return [found.get(name) for name in op.output_names]


def scattered(values: Tensors, positions: Sequence[int], count: int) -> list[Any]:
    """The values at those positions, and None at the others."""
    found = dict(zip(positions, values, strict=True))
    return [found.get(i) for i in range(count)]


def of_some(function: Callable[[Any], Any], values: Tensors, positions: Sequence[int]) -> Any:
    """A function of a list, as one of the values at those positions alone."""

    def partly(*own: Tensor) -> Any:
        changed = dict(zip(positions, own, strict=True))
        return function([changed.get(i, value) for i, value in enumerate(values)])

    return partly
