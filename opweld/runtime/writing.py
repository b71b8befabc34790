"""Write results into a call's own inputs, once it is certain that those may be written to."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .protocol import Framework, Runner, State, Tensor, Tensors
from .spec import Attributes, OpSpec

_MAX_WORK = 1_000_000
"""How hard NumPy tries to show that two interleaved arrays have no element in common."""
_ANY_ADDRESS = 1 << 60


class _Extent(NamedTuple):
    """The bytes that an array covers, wherever it starts."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def bounds(self) -> tuple[int, int]:
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(step, 0) for step in steps), sum(max(s, 0) for s in steps) + self.itemsize

    def may_repeat(self) -> bool:
        """It does not if each axis steps over all that the axes with shorter strides cover."""
        covered = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return True
            covered += (size - 1) * stride
        return False


class Targets:
    """The inputs that calls with these shapes and strides write to."""

    def __init__(self, op: OpSpec, framework: Framework, tensors: Tensors) -> None:
        self._op, self._framework = op, framework
        self._pairs = [(i, o) for i, o in op.aliased if tensors[i] is not None]
        self._written = {i for i, _ in self._pairs}
        self._addresses: list[int] = []
        self._extents: dict[int, _Extent] = {}
        self._spans = []
        for i, tensor in enumerate(tensors):
            if not (framework.owns(tensor) and (memory := framework.memory(tensor))):
                continue
            extent = self._extents[i] = _Extent(*memory[1:], tensor.dtype.itemsize)
            if 0 not in extent.shape:
                if i in self._written and extent.may_repeat():
                    raise refusal(op, i, "its strides let its elements overlap each other")
                self._spans.append((len(self._addresses), *extent.bounds(), i))
            self._addresses.append(memory[0])
        self._passed: Sequence[int] = ()

    def check(self, tensors: Tensors, addresses: Sequence[int] = ()) -> None:
        """By default the addresses are those of the tensors that this was made for."""
        for i in self._written:
            if reason := self._framework.forbids_writing(tensors[i]):
                raise refusal(self._op, i, reason)
        if (addresses := addresses or self._addresses) == self._passed:
            return
        reaching: list[tuple[int, int, int]] = []
        spans = ((addresses[at], low, high, i) for at, low, high, i in self._spans)
        for start, end, address, i in sorted((a + lo, a + hi, a, i) for a, lo, hi, i in spans):
            reaching = [span for span in reaching if span[0] > start]
            for _, other_address, other in reaching:
                if not self._written.isdisjoint((i, other)):
                    self._check_apart(other, i, address - other_address)
            reaching.append((end, address, i))
        self._passed = addresses

    def _check_apart(self, first: int, second: int, offset: int) -> None:
        if _may_share(self._extents[first], self._extents[second], offset):
            target, other = (first, second) if first in self._written else (second, first)
            raise refusal(self._op, target, f"it shares memory with `{[*self._op.inputs][other]}`")

    def write_back(self, tensors: Tensors, outputs: list[Tensor]) -> list[Tensor]:
        """Each result that a body has left elsewhere is copied into its input."""
        for i, o in self._pairs:
            if outputs[o] is not tensors[i]:
                self._framework.assign(tensors[i], outputs[o])
                outputs[o] = tensors[i]
        self._framework.mark_written([tensors[i] for i in self._written])
        return outputs


def refusal(op: OpSpec, target: int, reason: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"{op.name}: cannot write `{[*op.inputs][target]}` in place: {reason}")


def refuse_tracked(op: OpSpec, framework: Framework, tensors: Tensors) -> None:
    """For `raw` and `vjp`, which work outside the framework's autograd."""
    for i, _ in op.aliased if op.writes else ():
        if framework.owns(tensors[i]) and framework.is_tracked(tensors[i]):
            reason = "it requires a gradient, and autograd does not see this call. Detach it"
            raise refusal(op, i, reason, RuntimeError)


def in_place(op: OpSpec, framework: Framework, run: Runner) -> Runner:
    """The runner of one signature, which fixes the strides if its arrays have addresses."""
    known = None

    def writing(
        tensors: Tensors, addresses: Sequence[int], attributes: Attributes, state: State
    ) -> list[Tensor]:
        nonlocal known
        targets = known = known if known and addresses else Targets(op, framework, tensors)
        targets.check(tensors, addresses)
        return targets.write_back(tensors, run(tensors, addresses, attributes, state))

    return writing


@lru_cache(maxsize=1024)
def _may_share(first: _Extent, second: _Extent, offset: int) -> bool:
    """NumPy works it out from addresses and strides alone, and reads no element."""

    def array(extent: _Extent, address: int) -> np.ndarray:
        layout = {
            "shape": extent.shape,
            "strides": extent.strides,
            "typestr": f"V{extent.itemsize}",
        }
        interface = {**layout, "data": (address, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    arrays = array(first, _ANY_ADDRESS), array(second, _ANY_ADDRESS + offset)
    return np.may_share_memory(*arrays, max_work=_MAX_WORK)  # type: ignore[arg-type]
