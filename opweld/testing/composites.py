"""One call of a composite under test. Its body on NumPy arrays stands in for a reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ..runtime.composite import Composite
from ..runtime.frameworks.numpy.framework import FRAMEWORK as NUMPY
from ..runtime.meta import DTypeLike
from ..runtime.op import Op
from ..runtime.unrolling import declared_name, grad_name
from ..runtime.vjp import vjp
from .cases import Case, Tensors, with_copies
from .faults import Fault, blamed_on
from .planning import inner_calls
from .tensors import is_float, tensor

_PROBES = 4
_PLAIN_ERRORS = 8
_UNITS = 4


def case_of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Case:
    is_composite = getattr(getattr(function, "op", None), "body", "")
    return (CompositeCase if is_composite else Case)(function, arguments)


class CompositeCase(Case):
    op: Composite

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        super().__init__(function, arguments)
        self._exact: DTypeLike = np.float64
        """None if the op, or one that it calls, refuses float64."""
        try:
            wide = _cast(self.inputs, np.float64)
            calls = inner_calls(self.op, [*map(wide.get, self.op.inputs)], self.attributes)
        except Exception:  # `reference` reports whatever is wrong in the call's own dtypes.
            self._exact = None
            return
        if all(call.op.gradient for call in calls):
            self.needs = [name for name, tensor in self.inputs.items() if is_float(tensor)]

    def reference(
        self, op: Op, known: Tensors, precision: DTypeLike = None, unrounded: bool = False
    ) -> Tensors:
        inputs = _cast(known, precision and self._exact)
        with blamed_on("composite", op):
            tensors = [inputs.get(name) for name in op.inputs]
            results = op.pure.run(NUMPY, tensors, self.attributes, self.state, op.everything)
        pairs = zip(op.output_names, results, strict=True)
        return {name: result for name, result in pairs if result is not None}

    def takes_grad(self, output: str) -> bool:
        return output not in self.op.intermediate

    def exact_gradients(self, inputs: Tensors, outputs: Tensors, grads: Tensors) -> Tensors:
        found = self._differentiate(inputs, outputs, grads)
        return {name: found[grad_name(name)] for name in self.needs}

    def hold_results(self, upload: Callable[[Any], Any], download: Callable[[Any], Any]) -> None:
        """Every step rounds, so the bound comes from the CPU's own error in the same dtypes."""
        outputs = self.reference(self.op, self.inputs)
        grads = next(self.output_grads(outputs), {})
        exact = self._differentiate(
            _cast(self.inputs, self._exact), outputs, _cast(grads, self._exact)
        )
        plain_error = dict.fromkeys(exact, 0.0)
        for probe in range(_PROBES):
            nudged = {name: _nudged(tensor, probe) for name, tensor in self.inputs.items()}
            for name, array in self._differentiate(nudged, outputs, grads).items():
                plain_error[name] = max(plain_error[name], _largest(_wide(array) - exact[name]))
        inputs, grads = (
            {name: upload(np.array(array, order="C")) for name, array in arrays.items()}
            for arrays in (self.inputs, grads)
        )
        results = [self._differentiate(inputs, outputs, given) for given in ({}, grads)]
        for name, result in ((k, download(v)) for found in results for k, v in found.items()):
            unit = float(ml_dtypes.finfo(result.dtype).eps) if result.dtype.kind not in "biu" else 0
            allowed = _PLAIN_ERRORS * plain_error[name] + _UNITS * unit * _largest(exact[name])
            finite = np.isfinite(_wide(exact[name].astype(result.dtype)))
            error = np.abs(_wide(result) - _wide(exact[name]))[finite].max(initial=0)
            if not error <= allowed:
                raise Fault(
                    "kernel",
                    f"with kernels, `{name}` of `{self.op.name}` is off by {error:.2g}, "
                    f"where the CPU's own error allows {allowed:.2g}",
                )

    def _differentiate(self, inputs: Tensors, outputs: Tensors, grads: Tensors) -> Tensors:
        """The public outputs, and with any `grads`, `<input>_grad` for each input in `needs`."""
        op, found = self.op, {}
        arguments = op.arguments([*map(with_copies(op, inputs).get, op.inputs)], self.attributes)
        arguments |= {"generator": self.state} if self.state else {}
        names = dict.fromkeys(map(declared_name, op.output_names if op.returns_all else outputs))
        shown = [name for name in names if name not in op.declared.intermediate]
        with blamed_on("composite", op):
            if grads:
                result, pullback = vjp(self.function, **arguments)
                cotangents = op.named([grads.get(grad_name(name)) for name in op.output_names])
                given = pullback(*(getattr(cotangents, name) for name in shown))
                given = op.unrolled.flat(given, "vjp") if op.unrolled else given
                found = {grad_name(name): given[name] for name in self.needs}
            else:
                result = self.function(**arguments)
        results = dict(zip(shown, result if len(shown) > 1 else [result], strict=True))
        return found | {k: v for k, v in op.returned(op.body, results).items() if v is not None}


def _cast(tensors: Tensors, precision: DTypeLike) -> Tensors:
    if precision is None:
        return tensors
    return {
        name: tensor.astype(precision) if is_float(tensor) else tensor
        for name, tensor in tensors.items()
    }


def _nudged(array: Any, seed: int) -> Any:
    """Off by about one rounding."""
    if not is_float(array):
        return array
    noise = float(ml_dtypes.finfo(array.dtype).eps) * tensor(array.shape, np.float64, seed=seed)
    return np.asarray(_wide(array) * (1 + noise), array.dtype)


def _wide(array: Any) -> Any:
    return np.asarray(array, np.float64)


def _largest(array: Any) -> float:
    sizes = np.abs(_wide(array))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))
