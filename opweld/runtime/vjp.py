"""Gradients for frameworks that have no autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .binding import bind
from .checking import check_arrays
from .dtype_names import FLOAT_NAMES
from .protocol import EagerPrimitives, Framework, Tensor, Tensors, section
from .rules import Checker
from .unrolling import declared_name, grad_name
from .writing import Targets


def vjp(
    op: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """Call `op`, and return its result together with a pullback.

    `pullback(*output_grads, needs=None)` takes a gradient for each output in the result, or None
    for one that has none, and returns a dict from input name to gradient. `needs` lists the inputs
    whose gradients are wanted; by default, all. A list's gradient is a list. It may be called
    many times. It keeps copies of the inputs and outputs that it reads, and every gradient that it
    gives has memory of its own.
    """
    return differentiate(op, args, kwargs, copies=True)


def differentiate(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], copies: bool
) -> tuple[Any, Callable[..., dict[str, Any]]]:
    """`vjp`. A caller that writes to no array, such as a benchmark, may go without `copies`."""
    op, tensors, attributes, generator, _ = bind(function, args, kwargs)
    framework = op.framework(tensors)
    if not (op.body or op.gradient):
        raise TypeError(f"{op.name}: its declaration has no `backward`")
    with framework.scope(op, op.inputs, tensors) as tensors:
        if op.body and not isinstance(framework.primitives, EagerPrimitives):
            raise TypeError(
                f"{op.name}: opweld.vjp cannot record {framework.array_name}; "
                "use its framework's own differentiation"
            )
        for name, group in (([*op.attributes][i], attributes[i]) for i in op.groups):
            if group is not None:
                got = type(group).__name__
                raise TypeError(f"{op.name}: `{name}` must be None under opweld.vjp, got {got}")
        present = [
            (name, tensor)
            for name, tensor in zip(op.inputs, tensors, strict=True)
            if tensor is not None
        ]
        inputs = check_arrays(op.name, framework, present)
        differentiable = [
            name
            for name, meta in inputs.items()
            if meta.dtype.name in FLOAT_NAMES and (not op.gradient or name in op.gradient.sources)
        ]
        all_needs = tuple(name in differentiable for name in op.inputs)
        operands = op.operands(framework, tensors)
        targets = Targets(op, framework, operands) if op.writes and framework.is_mutable else None
        if targets:
            targets.check(operands)
        outputs, saved, call = op.pure.forward(
            framework, operands, attributes, generator, all_needs
        )
        if copies:
            saved = [
                _snapshot(framework, tensor) if exposed and tensor is not None else tensor
                for tensor, exposed in zip(saved, call.exposed(), strict=True)
            ]
        if targets:
            outputs = targets.write_back(operands, outputs)
    like = None if outputs else next(x for x in operands if framework.owns(x))
    shown = {
        name: (framework.meta(output), framework.place(output))
        for name, output, public in zip(op.output_names, outputs, op.public, strict=True)
        if public and output is not None
    }
    whole = op.named(outputs)._asdict()
    returned = [name for name in whole if name not in op.declared.intermediate]
    returned = [name for name in returned if op.returns_all or whole[name] is not None]
    offered = [*dict.fromkeys(map(declared_name, differentiable))]
    if op.unrolled and not op.unrolled.length:
        empty = [name for name in op.declared.inputs if name in op.lists]
        offered += [name for name in empty if name not in op.unrolled.absent]

    def pullback(*output_grads: Any, needs: Sequence[str] | None = None) -> dict[str, Any]:
        if len(output_grads) > len(returned) or all(grad is None for grad in output_grads):
            raise TypeError(
                f"{op.name}: the pullback takes the gradients of {returned}, "
                f"at least one not None; got {len(output_grads)} arguments"
            )
        if needs is None:
            needs = offered
        elif not isinstance(needs, list | tuple) or any(name not in offered for name in needs):
            raise ValueError(
                f"{op.name}: `needs` must be a list of the inputs that have a gradient in "
                f"this call, {offered}; got {needs!r}"
            )
        # Arithmetic on a NumPy array with no axes, such as a loss, gives a scalar.
        given = op.returned("the caller", dict(zip(returned, output_grads, strict=False)))
        given = {
            k: np.asarray(v) if isinstance(v, np.generic) else v
            for k, v in given.items()
            if v is not None
        }
        for name in given.keys() - shown.keys():
            raise TypeError(f"{op.name}: `{name}` is absent from this call, so it has no gradient")
        with framework.scope(op, [*map(grad_name, given)], [*given.values()]) as views:
            for name, grad in zip(given, views, strict=True):
                _check_cotangent(op.name, framework, name, grad, *shown[name])
                given[name] = framework.detach(grad)
            entries = [name for name in differentiable if declared_name(name) in needs]
            wanted = tuple(name in entries for name in op.inputs)
            carried = {k: v for k, v in given.items() if shown[k][0].dtype.name in FLOAT_NAMES}
            cotangents = [*map(carried.get, op.output_names)]
            found: Tensors = [None] * len(wanted)
            if carried:
                found = call.backward(framework, [*saved], cotangents, wanted, exclusive=copies)
            gradients = dict(zip(op.inputs, found, strict=True))
            for name in entries:
                if gradients[name] is None:  # No output that got a gradient depends on this input.
                    arrays = framework.primitives
                    zeros = arrays.zeros(inputs[name].shape, next(iter(given.values()), like))
                    gradients[name] = arrays.cast(zeros, inputs[name].dtype)
        nested = op.arguments([*gradients.values()], attributes)
        return {name: nested[name] for name in needs}

    return op.result(outputs), pullback


def _check_cotangent(
    op: str, framework: Framework, output: str, grad: Tensor, meta: Any, place: str
) -> None:
    name = grad_name(output)
    Checker(op).like(name, check_arrays(op, framework, [(name, grad)])[name], output, meta)
    if (here := framework.place(grad)) != place:
        raise ValueError(f"{op}: `{name}` must be on {place}, like `{output}`, got {here}")


def _snapshot(framework: Framework, tensor: Tensor) -> Tensor:
    """A copy that repeats its elements wherever the tensor does, as a broadcast mask may."""
    distinct = tensor
    for axis, stride in enumerate(framework.strides(tensor)):
        if stride == 0 and tensor.shape[axis] > 1:
            distinct = section(distinct, axis, 0, 1)
    copy = framework.copy(distinct)
    return copy if distinct is tensor else framework.broadcast(copy, tensor.shape)
