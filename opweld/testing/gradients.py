"""Hold the gradient's reference to finite differences of the forward's, in float64.

One random direction tests all of an input's elements at once. A step that crosses a kink, as in
`relu` or `max`, shows itself: the slopes ahead and behind differ by as much as the error that it
causes. Such a probe proves nothing, and another is made at a point nearby.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.tape import Tape
from ..runtime.unrolling import grad_name
from .cases import Case, Tensors
from .faults import Fault
from .tensors import is_float

_STEP = 1e-6
_TOLERANCE = 1e-6
"""Relative to the gradient's norm. A central difference is good to about `_STEP` squared."""
_ROUNDING = 16 * float(np.finfo(np.float64).eps)
_PROBES = 4
_MAX_LOCATED = 300
"""The largest input whose elements are probed one by one, to name one that is wrong."""


class _Slope(NamedTuple):
    value: float
    bend: float
    """How far the slopes ahead and behind differ."""
    noise: float


class _Point:
    """The op and its gradient near the case's inputs: rounded data would sit right on kinks."""

    def __init__(self, case: Case, grads: Tensors, rng: np.random.Generator) -> None:
        self._case = case
        self._inputs = {
            name: np.asarray(tensor.astype(np.float64) * rng.uniform(0.999, 1, tensor.shape))
            if is_float(tensor)
            else tensor
            for name, tensor in case.inputs.items()
        }
        self._tape = Tape()
        self._outputs = self._forward(self._inputs)
        self._finite = {
            name: np.isfinite(output)
            for name, output in self._outputs.items()
            if grad_name(name) in grads
        }
        self.all_finite = all(mask.all() for mask in self._finite.values())
        self._grads = {
            grad_name(name): np.where(finite, grads[grad_name(name)].astype(np.float64), 0)
            for name, finite in self._finite.items()
        }
        self.gradients = case.exact_gradients(self._inputs, self._outputs, self._grads)

    def slope(self, name: str, direction: NDArray[Any]) -> _Slope:
        ahead, behind = (self._rise(name, sign * _STEP * direction) / _STEP for sign in (1, -1))
        size = sum(
            np.linalg.norm(self._grads[grad_name(output)])
            * np.abs(self._outputs[output][finite]).max(initial=1)
            for output, finite in self._finite.items()
        )
        return _Slope((ahead - behind) / 2, abs(ahead + behind), _ROUNDING * size / _STEP)

    def _forward(self, inputs: Tensors) -> Tensors:
        with self._tape.playing():
            return self._case.reference(self._case.op, inputs, np.float64)

    def _rise(self, name: str, step: NDArray[Any]) -> float:
        moved = {**self._inputs, name: np.asarray(self._inputs[name] + step)}
        outputs = self._forward(moved)
        return sum(
            float(
                ((outputs[output] - self._outputs[output]) * self._grads[grad_name(output)])[
                    finite
                ].sum()
            )
            for output, finite in self._finite.items()
        )


def check_gradients(case: Case, grads: Tensors) -> set[str]:
    """Raise a `Fault` for a wrong gradient. Gives the inputs whose gradient was shown right."""
    rng = np.random.default_rng(0)
    pending = {name: 0 for name in case.needs if case.inputs[name].size}
    confirmed = set()
    for probe in range(_PROBES):
        if not pending:
            break
        point = _Point(case, grads, rng)
        for name in list(pending):
            gradient, direction = (
                point.gradients[name],
                rng.standard_normal(case.inputs[name].shape),
            )
            slope, claimed = point.slope(name, direction), float((gradient * direction).sum())
            error = abs(claimed - slope.value)
            if not np.isfinite(claimed):
                pending[name] += point.all_finite and np.isfinite(slope.value)
            elif error <= _TOLERANCE * np.linalg.norm(gradient) + slope.noise:
                confirmed |= {name} if slope.noise else set()
                del pending[name]
                continue
            else:
                pending[name] += error > 4 * slope.bend
            if probe == _PROBES - 1 and pending[name] >= _PROBES // 2:
                detail = _wrong_element(point, name) or (
                    f"in a random direction is {claimed:.8g}, "
                    f"but finite differences give {slope.value:.8g}"
                )
                given = ", ".join(f"`{grad}`" for grad in grads)
                raise Fault("gradient", f"given {given}, the gradient of `{name}` {detail}")
    return confirmed


def _wrong_element(point: _Point, name: str) -> str:
    gradient = point.gradients[name]
    if gradient.size > _MAX_LOCATED:
        return ""
    steps = np.eye(gradient.size).reshape(-1, *gradient.shape)
    slopes = np.reshape([point.slope(name, step).value for step in steps], gradient.shape)
    at = np.unravel_index(np.argmax(np.abs(gradient - slopes)), gradient.shape)
    return (
        f"at {[int(i) for i in at]} is {gradient[at]:.8g}, "
        f"but finite differences give {slopes[at]:.8g}"
    )
