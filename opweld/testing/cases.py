"""One call under test, and its references run at any precision."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..runtime.abi import AUTO, BACKEND
from ..runtime.binding import bind
from ..runtime.checking import check_inputs, infer
from ..runtime.cpu import reference_runner
from ..runtime.frameworks.numpy.framework import FRAMEWORK as NUMPY
from ..runtime.meta import DTypeLike, Meta
from ..runtime.op import Op
from ..runtime.random import RandomState
from ..runtime.unrolling import declared_name, grad_name
from .faults import blamed_on
from .tensors import is_coarse, is_float, layout_of, tensor

STATE = RandomState(seed=0x5EED_0123_4567_89AB, offset=(3 << 32) + 1)
_GRADIENT_SEED = 1 << 20

Tensors = dict[str, Any]
"""NumPy arrays by name. One that is absent has no entry."""


class Case:
    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self.function = function
        self.arguments = dict(arguments)
        self.op, tensors, attributes, generator, _ = bind(function, (), dict(arguments))
        self.attributes, draws = self.op.check_attributes(*attributes)
        state = generator if isinstance(generator, RandomState) else STATE
        self.state = state if draws else None
        self.inputs: Tensors = _present(self.op.inputs, tensors)
        on_cpu = self._attributes_with(AUTO)
        metas = check_inputs(self.op, NUMPY, tensors, readable=True)
        checked = infer(self.op, metas, on_cpu, self.op.everything)
        self.metas = {name: NUMPY.meta(tensor) for name, tensor in self.inputs.items()}
        """What InferMeta says of every tensor, the gradient op's too."""
        self.metas |= checked.outputs
        self._checked = {self.op.name: checked}
        self.needs: list[str] = []
        """The inputs that get a gradient."""
        if gradient := self.op.gradient:
            self.needs = [name for name in gradient.sources if is_float(self.inputs.get(name))]
            known = self.metas | {
                grad_name(name): output for name, output in checked.outputs.items()
            }
            metas = [known.get(name) for name in gradient.op.inputs]
            wanted = gradient.op.everything
            checked = self._checked[gradient.op.name] = infer(gradient.op, metas, on_cpu, wanted)
            self.metas = known | checked.outputs

    @property
    def kernel_names(self) -> list[str]:
        """The op's named kernels, if the call leaves the choice among them open."""
        is_open = self.attributes == self._attributes_with(AUTO)
        return list(self.op.kernel) if is_open and not isinstance(self.op.kernel, str) else []

    def on_kernel(self, name: str) -> Case:
        other = copy.copy(self)
        other.arguments = self.arguments | {BACKEND: name}
        other.attributes = self._attributes_with(name)
        return other

    def _attributes_with(self, backend: str) -> tuple[Any, ...]:
        if isinstance(self.op.kernel, str):
            return self.attributes
        pairs = zip(self.op.attributes, self.attributes, strict=True)
        return tuple(backend if name == BACKEND else value for name, value in pairs)

    def operands(self, op: Op, known: Tensors) -> list[Any]:
        """The inputs of `op`, with a `Meta` for each whose data it was not promised."""
        return op.operands(NUMPY, [known.get(name) for name in op.inputs])

    def reference(
        self, op: Op, known: Tensors, precision: DTypeLike = None, unrounded: bool = False
    ) -> Tensors:
        """Run the reference of the op or of its gradient op.

        With a `precision`, every float has that dtype, even one that the op does not accept. With
        `unrounded`, so has each integer or FP8 output.
        """
        checked = self._checked[op.name]
        inputs, outputs = checked.inputs, checked.outputs
        if precision is not None:
            known = {k: v.astype(precision) if is_float(v) else v for k, v in known.items()}
            inputs = {k: Meta(v.shape, precision) if is_float(v) else v for k, v in inputs.items()}
            outputs = {
                k: Meta(v.shape, precision) if is_float(v) or (unrounded and is_coarse(v)) else v
                for k, v in outputs.items()
            }
        if not outputs:  # Every gradient is passed through.
            return {}
        with blamed_on("reference", op):
            run = reference_runner(op, NUMPY, checked._replace(inputs=inputs, outputs=outputs))
            operands = self.operands(op, with_copies(op, known))
            results = run(operands, [], self.attributes, self.state)
        return _present(op.output_names, results)

    def exact_gradients(self, inputs: Tensors, outputs: Tensors, grads: Tensors) -> Tensors:
        """The gradient of each input in `needs`, in float64."""
        gradient = self.op.gradient
        assert gradient is not None
        known = {**inputs, **outputs, **grads}
        known |= self.reference(gradient.op, known, np.float64)
        terms = {name: gradient.terms.get(name, [gradient.sources[name]]) for name in self.needs}
        return {
            name: sum(
                (next((known[n] for n in names if n in known), 0) for names in choices),
                np.zeros(inputs[name].shape),
            )
            for name, choices in terms.items()
        }

    def takes_grad(self, output: str) -> bool:
        gradient = self.op.gradient
        return gradient is not None and grad_name(output) in gradient.op.inputs

    def output_grads(self, outputs: Tensors) -> Iterator[Tensors]:
        """Random gradients, laid out like the first input: of every output, then of each alone."""
        if not self.needs:
            return
        layout = layout_of(next(iter(self.inputs.values())))
        grads = {
            grad_name(name): tensor(
                output.shape, output.dtype, seed=_GRADIENT_SEED + i, layout=layout
            )
            for i, (name, output) in enumerate(outputs.items())
            if self.takes_grad(name) and is_float(output)
        }
        if grads:
            yield grads
        if len(wholes := dict.fromkeys(map(declared_name, grads))) > 1:
            for whole in wholes:
                yield {name: grad for name, grad in grads.items() if declared_name(name) == whole}

    def is_finite(self) -> bool:
        outputs = self.reference(self.op, self.inputs, np.float64)
        return all(np.isfinite(output).all() for output in outputs.values())


def with_copies(op: Op, known: Tensors) -> Tensors:
    """With a copy of each input that the op writes to."""
    return {name: x.copy() if name in op.inplace else x for name, x in known.items()}


def _present(names: Any, values: Any) -> Tensors:
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}
