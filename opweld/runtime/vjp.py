"""Gradients for frameworks that have no autograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .binding import bind
from .composite import Composite
from .dtype_names import FLOAT_NAMES
from .op import Op
from .primitives.eager import EagerPrimitives
from .recording import Recording
from .rules import Checker
from .tape import Tape

_Backward = Callable[[Mapping[str, Any], Sequence[str]], dict[str, Any]]
"""From gradients by output name, and the inputs that need one, to theirs."""


def vjp(
    op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """Call `op`, and return its result together with a pullback.

    `pullback(*output_grads, needs=None)` takes a gradient for each output in the result, or None
    for one that has none, and returns a dict from input name to gradient. `needs` lists the inputs
    whose gradients are wanted; by default, all. It may be called many times. It reads the arrays
    that the op saved, so do not write to the inputs or outputs before then. Two entries may be one
    array, or the gradient that was passed in.
    """
    declared, tensors, attributes, generator, _ = bind(op, args, kwargs)
    if isinstance(declared, Composite):
        outputs, backward = _record(declared, tensors, attributes, generator)
        sources: Sequence[str] = declared.inputs
    elif declared.gradient:
        outputs, backward = _tape(declared, tensors, attributes, generator)
        sources = list(declared.gradient.sources)
    else:
        raise TypeError(f"{declared.name}: its declaration has no `backward`")
    shown = [
        name
        for name, each, public in zip(
            declared.outputs._fields, outputs, declared.public, strict=True
        )
        if public and each is not None
    ]
    meta = declared.adapter_for(tensors).meta
    differentiable = [
        name
        for name, each in zip(declared.inputs, tensors, strict=True)
        if each is not None and name in sources and meta(each).dtype.name in FLOAT_NAMES
    ]

    def pullback(*output_grads: Any, needs: Sequence[str] | None = None) -> dict[str, Any]:
        if len(output_grads) > len(shown) or all(grad is None for grad in output_grads):
            raise TypeError(
                f"{declared.name}: the pullback takes the gradients of {shown}, "
                f"at least one not None; got {len(output_grads)} arguments"
            )
        if needs is None:
            needs = differentiable
        elif not isinstance(needs, list | tuple) or any(n not in differentiable for n in needs):
            raise ValueError(
                f"{declared.name}: `needs` must be a list of the inputs that have a gradient in "
                f"this call, {differentiable}; got {needs!r}"
            )
        given = zip(shown, output_grads, strict=False)
        return backward({name: grad for name, grad in given if grad is not None}, needs)

    return declared.result(outputs), pullback


def _tape(
    op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
) -> tuple[list[Any], _Backward]:
    tape = Tape(op, op.adapter_for(tensors), attributes)
    outputs, saved = tape.forward(tensors, generator)
    return outputs, lambda grads, needs: tape.backward(
        saved, [grads.get(name) for name in op.outputs._fields], needs
    )


def _record(
    op: Composite, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
) -> tuple[list[Any], _Backward]:
    arrays = op.primitives_for(tensors)
    if not isinstance(arrays, EagerPrimitives):
        raise TypeError(
            f"{op.name}: opweld.vjp cannot record {arrays.adapter.array_name}; "
            "use its framework's own differentiation"
        )
    given, tensors = tensors, arrays.adapter.views(op, op.inputs, tensors)
    op.check(arrays, tensors, op.check_attributes(*attributes)[0])
    recording = Recording(arrays)
    inputs = {
        name: recording.input(name, each)
        for name, each in zip(op.inputs, tensors, strict=True)
        if each is not None
    }
    results = op.evaluate([inputs.get(name) for name in op.inputs], attributes, generator)
    arrays.adapter.release(given)
    outputs = {
        name: (each.node, arrays.meta(each.array), arrays.place(each.array))
        for name, each in zip(op.outputs._fields, results, strict=True)
        if each is not None
    }

    def backward(grads: Mapping[str, Any], needs: Sequence[str]) -> dict[str, Any]:
        lent, names = [*grads.values()], [f"{name}_grad" for name in grads]
        grads = dict(zip(grads, arrays.adapter.views(op, names, lent), strict=True))
        for name, grad in grads.items():
            _, meta, place = outputs[name]
            if not arrays.owns(grad):
                raise TypeError(
                    f"{op.name}: `{name}_grad` must be {arrays.adapter.array_name}, like `{name}`, "
                    f"got {type(grad).__module__}.{type(grad).__name__}"
                )
            if (here := arrays.place(grad)) != place:
                raise ValueError(
                    f"{op.name}: `{name}_grad` must be on {place}, like `{name}`, got {here}"
                )
            Checker(op.name).like(f"{name}_grad", arrays.meta(grad), name, meta)
        found = recording.gradients([(outputs[k][0], v) for k, v in grads.items()], needs)
        arrays.adapter.release([*given, *lent])
        return {
            name: found[each.node] if each.node in found else arrays.zeros(each.shape, each.array)
            for name, each in inputs.items()
            if name in needs
        }

    return [None if each is None else each.array for each in results], backward
