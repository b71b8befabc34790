"""Write a graph's reverse pass as straight-line code.

A cotangent is owned if the trace shows that it shares memory with nothing else. Only then may a
product add into it, and only then may `vjp` hand it out with no copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

from ..protocol import EagerPrimitives, Framework, Tensor, Tensors, section
from ..spec import Mask
from ..straight_line import define, listed
from ..unrolling import grad_name
from .graph import ABSENT, Step, as_bits
from .replay import Program

_SAVED_INPUTS = {"fan_out": (0, 1), "take": (1,)}


@dataclass(slots=True)
class SavedReplay:
    """The `Pullback` of a composite."""

    program: Program
    parameters: Sequence[Any]
    needs: int
    """A bit for each input whose gradient the forward has saved for."""
    notes: Sequence[Any]

    def exposed(self) -> Sequence[bool]:
        topology, slots = self.program.topology, []
        for step, note in zip(topology.steps, self.notes, strict=True):
            tensors = (*step.inputs[:-1], *step.outputs) if step.kind == "op" else step.inputs
            slots += [-1 if at is None else tensors[at] for at in saved_places(step, note)]
        return [slot in topology.exposed for slot in slots]

    def backward(
        self,
        framework: Framework,
        saved: list[Tensor],
        cotangents: Tensors,
        needs: Mask,
        exclusive: bool = False,
    ) -> Tensors:
        given = tuple([cotangent is not None for cotangent in cotangents])
        reverse = _reverse_pass(self.program, self.needs, needs, given, exclusive)
        return reverse(framework, self.parameters, self.notes, saved, cotangents)


def saved_places(step: Step, note: Any) -> Sequence[int | None]:
    """Where each tensor that a step has saved lies among its inputs, and then an op's outputs."""
    if note is None:
        return ()
    if step.kind in ("op", "linear_loss"):
        places: Sequence[int | None] = note.saving.saved if step.kind == "op" else note.places
        return places
    return _SAVED_INPUTS.get(step.kind, ())


@lru_cache(maxsize=1024)
def _reverse_pass(
    program: Program, saved_for: int, needs: Mask, given: Mask, exclusive: bool
) -> Callable[..., Tensors]:
    topology = program.topology
    writer, was_needed = _Writer(topology.needed(as_bits(needs))), topology.needed(saved_for)
    for i, slot in enumerate(topology.results):
        if given[i]:
            writer.add(slot, f"cotangents[{i}]", owned=False)
    for i, step in reversed([*enumerate(topology.steps)]):
        if any(was_needed[slot] for slot in step.inputs):
            writer.pull_back(i, step)
    gradients = [
        "None"
        if owned is None
        else f"framework.copy(g{slot})"
        if exclusive and not owned
        else f"g{slot}"
        for slot, owned in (
            (slot, writer.owned.get(slot)) for slot in topology.arguments[: len(needs)]
        )
    ]
    body = ["arrays = framework.primitives", *writer.lines, f"return {listed(gradients)}"]
    helpers = {helper.__name__: helper for helper in (_product_gradients, _joined, _parts)}
    return define("reverse", "framework, parameters, notes, saved, cotangents", body, **helpers)


class _Writer:
    def __init__(self, needed: Sequence[bool]) -> None:
        self._needed = needed
        self.lines: list[str] = []
        self.owned: dict[int, bool] = {}
        """Each slot that has a cotangent, to whether that is owned."""

    def add(self, slot: int, cotangent: str, owned: bool = True) -> None:
        if self._needed[slot]:
            if slot in self.owned:
                cotangent, owned = f"arrays.add(g{slot}, {cotangent})", True
            self.lines.append(f"g{slot} = {cotangent}")
            self.owned[slot] = owned

    def pull_back(self, i: int, step: Step) -> None:
        """Each step takes its saved tensors off the end of the list, which frees them after it."""
        arriving = [f"g{slot}" if slot in self.owned else "None" for slot in step.outputs]
        given = [cotangent for cotangent in arriving if cotangent != "None"]
        noted = {"op": f"len(notes[{i}].saving.saved)", "linear_loss": f"len(notes[{i}].places)"}
        count = noted.get(step.kind) or len(_SAVED_INPUTS.get(step.kind, ()))
        if count:
            self.lines.append(f"start = len(saved) - {count}")
        if given:
            self._gradients(i, step, arriving)
        self.lines += ["del saved[start:]"] if count else []
        self.lines += [f"del {name}" for name in given]

    def _gradients(self, i: int, step: Step, arriving: list[str]) -> None:
        first, owned = step.inputs[0], self.owned.get(step.outputs[0], False)
        needs = tuple(self._needed[slot] for slot in step.inputs)
        match step.kind:
            case "op":
                call = f"backward(framework, saved[start:], {listed(arriving)}, {needs[:-1]})"
                self.lines.append(f"found = notes[{i}].{call}")
                for position, is_own in _own_gradients(step, arriving).items():
                    self.add(step.inputs[position], f"found[{position}]", is_own)
                self.lines.append("del found")
            case "fan_out":
                earlier = f"g{first}" if self.owned.get(first) else None
                arguments = f"saved[start:], {listed(arriving)}, {needs}, {earlier}"
                shape = f"parameters[{i}][1], notes[{i}]"
                self.lines.append(f"found = _product_gradients(arrays, {arguments}, {shape})")
                if earlier:
                    del self.owned[first]
                for position, slot in enumerate(step.inputs):
                    self.add(slot, f"found[{position}]")
                self.lines.append("del found")
            case "linear_loss":
                call = f"backward(framework, saved[start:], {arriving[0]}, {needs})"
                self.lines.append(f"found = notes[{i}].{call}")
                for position, slot in enumerate(step.inputs):
                    self.add(slot, f"found[{position}]", owned=position < 3)
                self.lines.append("del found")
            case "take":
                self.add(first, f"arrays.add_rows({arriving[0]}, saved[start], *parameters[{i}])")
            case "reshape" | "permute" | "cast":
                call = f"arrays.{step.kind}({arriving[0]}, parameters[{i}][1])"
                self.add(first, call, owned or step.kind == "cast")
            case "split":
                self.add(first, f"_joined(arrays, {listed(arriving)}, *parameters[{i}])")
            case "concatenate":
                self.lines.append(f"found = _parts({arriving[0]}, *parameters[{i}])")
                for position, slot in enumerate(step.inputs):
                    self.add(slot, f"found[{position}]", owned)
            case "all_reduce_gradient":
                self.add(first, f"arrays.all_reduce({arriving[0]}, notes[{i}])")
            case _:
                self.add(first, arriving[0], owned)


def _own_gradients(step: Step, arriving: Sequence[str]) -> dict[int, bool]:
    """Each input of an op that gets a gradient, to whether the op writes one for it alone."""
    op = step.op
    if op is None or op.gradient is None:
        return {}
    present = {name for name, slot in zip(op.inputs, step.inputs, strict=False) if slot != ABSENT}
    missing = {grad_name(n) for n, g in zip(op.output_names, arriving, strict=True) if g == "None"}
    writers = op.gradient.op.gradient_of
    return {
        position: all(present & {*writers.get(source, ())} == {name} for source in sources)
        or name in op.gradient.terms
        for position, name in enumerate(op.inputs)
        if (sources := {*op.gradient.sources.get(name, ())} - missing)
    }


def _joined(arrays: EagerPrimitives, parts: Tensors, axis: int) -> Tensor:
    like = next(part for part in parts if part is not None)
    filled = [arrays.zeros(like.shape, like) if part is None else part for part in parts]
    return arrays.concatenate(filled, axis)


def _parts(whole: Tensor, axis: int, sizes: Sequence[int]) -> Tensors:
    return [section(whole, axis, *span) for span in pairwise(accumulate(sizes, initial=0))]


def _product_gradients(
    arrays: EagerPrimitives,
    saved: Tensors,
    cotangents: Tensors,
    needs: Mask,
    earlier: Tensor,
    shape: tuple[int, ...],
    weight_strides: Sequence[int],
) -> Tensors:
    """The gradients of x, of the weight and of the bias. That of x includes `earlier`.

    The parts' cotangents are never joined: each adds to the first, and fills a slice of the others.
    """
    (x, weight), is_whole = saved, len(cotangents) == 1
    parts = [
        (i, arrays.rows(cotangent))
        for i, cotangent in enumerate(cotangents)
        if cotangent is not None
    ]
    like = parts[0][1]
    depth, width = shape[-1], like.shape[1]
    total = width * len(cotangents)
    allocate = arrays.empty if len(parts) == len(cotangents) else arrays.zeros
    x_grad = weight_grad = bias_grad = None
    if needs[0]:
        adds = earlier is not None and arrays.is_contiguous(earlier)
        rows, transposed = arrays.rows(earlier) if adds else None, weight.T
        for i, grad in parts:
            factor = transposed if is_whole else transposed[i * width : (i + 1) * width]
            if rows is None:
                rows = arrays.multiply(grad, factor)
            else:
                arrays.multiply_into(rows, grad, factor, accumulate=True)
        x_grad = earlier if adds else arrays.reshape(rows, shape)
        if earlier is not None and not adds:
            x_grad = arrays.add(earlier, x_grad)
    if needs[1]:
        # It is laid out like the weight, so that undoing a transposition gives C order.
        by_columns, transposed = weight_strides[0] < weight_strides[1], arrays.rows(x).T
        if is_whole and not by_columns:
            weight_grad = arrays.multiply(transposed, like)
        else:
            size = (total, depth) if by_columns else (depth, total)
            weight_grad = allocate(size, like).T if by_columns else allocate(size, like)
            for i, grad in parts:
                arrays.multiply_into(weight_grad[:, i * width : (i + 1) * width], transposed, grad)
    if needs[2]:
        bias_grad = allocate((total,), like)
        for i, grad in parts:
            arrays.sum_rows_into(bias_grad[i * width : (i + 1) * width], grad)
    return x_grad, weight_grad, bias_grad
