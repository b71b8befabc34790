"""One differentiated call: what its forward saved, and how its gradient op is called.

Both `vjp` and PyTorch's autograd are thin layers over this.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import planner

if TYPE_CHECKING:
    from .adapters import Adapter
    from .op import Op


class Tape:
    """It holds no tensors: the caller keeps `saved` in whatever way its framework requires."""

    def __init__(self, op: Op, adapter: Adapter, attributes: Sequence[Any]) -> None:
        self.op = op
        self._adapter = adapter
        self._attributes = tuple(
            tuple(each) if isinstance(each, list) else each for each in attributes
        )

    def forward(self, tensors: Sequence[Any], generator: Any) -> tuple[list[Any], list[Any]]:
        """Run the op. Gives its outputs, and the tensors to save."""
        op, adapter = self.op, self._adapter
        outputs, self._state = op.run(adapter, tensors, self._attributes, generator, op.kept)
        if op.gradient is None:
            return outputs, []
        grad_op = op.gradient.op
        known = dict(zip((*op.inputs, *op.outputs._fields), (*tensors, *outputs), strict=True))
        operands = [known.get(name) for name in grad_op.inputs]
        self._slots: list[Any] = [None] * len(operands)
        self._saved_at = []
        for i, (name, each) in enumerate(zip(grad_op.inputs, operands, strict=True)):
            if each is not None and grad_op.reads(name, operands):
                self._saved_at.append(i)
            elif each is not None:
                self._slots[i] = adapter.meta(each)
        return outputs, [operands[i] for i in self._saved_at]

    def backward(
        self, saved: Sequence[Any], grads: Sequence[Any], needs: Sequence[str]
    ) -> dict[str, Any]:
        """The gradients of the inputs in `needs`, from one gradient or None for each output."""
        op = self.op
        if op.gradient is None:
            raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
        grad_op, sources = op.gradient.op, op.gradient.sources
        operands = self._slots.copy()
        for i, tensor in zip(self._saved_at, saved, strict=True):
            operands[i] = tensor
        found = {}
        for name, grad in zip(op.outputs._fields, grads, strict=True):
            if grad is not None and f"{name}_grad" in grad_op.inputs:
                operands[grad_op.inputs.index(f"{name}_grad")] = found[f"{name}_grad"] = grad
        wanted = grad_op.wanted(needs)
        if any(wanted):
            results, _ = grad_op.run(self._adapter, operands, self._attributes, self._state, wanted)
            found.update(zip(grad_op.outputs._fields, results, strict=True))
        else:  # What only passes through is still held to its output's shape and dtype.
            attributes, _ = grad_op.check_attributes(*self._attributes)
            planner.check(grad_op, self._adapter, operands, attributes, wanted)
        return {name: op.gradient.of(name, found) for name in needs if name in sources}
