"""Gradients for frameworks that have no autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .binding import bind
from .dtype_names import FLOAT_NAMES
from .tape import Tape


def vjp(
    op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """Call `op`, and return its result together with a pullback.

    `pullback(*output_grads)` takes a gradient for each output in the result, or None for one that
    has none, and returns a dict from input name to gradient. It may be called many times. It
    reads the arrays that the op saved, so do not write to the inputs or outputs before then. Two
    entries may be one array, or the gradient that was passed in.
    """
    declared, tensors, attributes, generator, _ = bind(op, args, kwargs)
    if declared.gradient is None:
        raise TypeError(f"{declared.name}: its declaration has no `backward`")
    adapter = declared.adapter_for(tensors)
    tape = Tape(declared, adapter, attributes)
    outputs, saved = tape.forward(tensors, generator)
    names = declared.outputs._fields
    shown = [
        name
        for name, each, public in zip(names, outputs, declared.public, strict=True)
        if public and each is not None
    ]
    needs = [
        name
        for name, each in zip(declared.inputs, tensors, strict=True)
        if each is not None and adapter.meta(each).dtype.name in FLOAT_NAMES
    ]

    def pullback(*output_grads: Any) -> dict[str, Any]:
        if len(output_grads) > len(shown) or all(grad is None for grad in output_grads):
            raise TypeError(
                f"{declared.name}: the pullback takes the gradients of {shown}, "
                f"at least one not None; got {len(output_grads)} arguments"
            )
        given = dict(zip(shown, output_grads, strict=False))
        return tape.backward(saved, [given.get(name) for name in names], needs)

    return declared.result(outputs), pullback
