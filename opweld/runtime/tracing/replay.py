"""Write a graph as straight-line code: to run it, and to run it for a gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from ..linear_loss import SavedLoss
from ..protocol import Tensors
from ..spec import OpSpec
from ..straight_line import define, listed
from .graph import ABSENT, Step, Topology


@lru_cache(maxsize=1024)
def program(topology: Topology) -> Program:
    return Program(topology)


class Program:
    """The code for the graphs that differ only in their steps' parameters."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.has_ops = any(step.op for step in topology.steps)
        self.run = self._define(None)
        """From a framework, the parameters and the arguments, to every output. Each step runs as
        the caller could have run it, so the framework's autograd can follow."""
        self.saving = cache(self._define)
        """The same outside autograd, for a mask of the inputs that need a gradient. It also gives
        the saved tensors, and for each step what else its gradient needs."""

    def _define(self, needs: int | None) -> Callable[..., Any]:
        steps, results, arguments, _, _ = self.topology
        needed = self.topology.needed(needs or 0)
        body = ["arrays = framework.primitives", f"{listed(map(value, arguments))} = arguments"]
        if needs is not None:
            body.append(f"saved, notes = [], [None] * {len(steps)}")
        for i, step in enumerate(steps):
            is_saving = any(needed[slot] for slot in step.inputs)
            body += _saving(i, step, needed) if is_saving else [_plain(i, step)]
            if step.kind == "op" and step.op and step.op.undecided:
                body.append(f"check_outputs(op{i}, {step.outputs}, {_outputs(step, read=True)})")
            body += [f"del {value(slot)}" for slot in step.dead]
        body.append(
            f"return [*{listed(map(value, results))}]{'' if needs is None else ', saved, notes'}"
        )
        ops = {f"op{i}": step.op for i, step in enumerate(steps)}
        helpers = {"check_outputs": _check_outputs, "SavedLoss": SavedLoss}
        return define("replay", "framework, parameters, arguments", body, **ops, **helpers)


def plain_step(step: Step, framework: Any, parameters: Any, inputs: Sequence[Any]) -> Tensors:
    """The outputs of one step, which runs as in `Program.run`."""
    count = len(step.inputs)
    slots = tuple(range(1, 1 + count + len(step.outputs)))
    own = Step(step.kind, slots[:count], slots[count:], step.op)
    alone = Topology((own,), own.outputs, range(1, 1 + count), (0,) * (1 + len(slots)), frozenset())
    return program(alone).run(framework, [parameters], inputs)


def value(slot: int) -> str:
    return "None" if slot == ABSENT else f"v{slot}"


def _outputs(step: Step, read: bool = False) -> str:
    return listed("_" if slot == ABSENT and not read else value(slot) for slot in step.outputs)


def _plain(i: int, step: Step) -> str:
    inputs, first = [*map(value, step.inputs)], f"parameters[{i}][0]"
    outputs, x, parts = _outputs(step), "".join(inputs[:1]), len(step.outputs)
    match step.kind:
        case "op":
            return (
                f"{outputs} = op{i}.dispatch({listed(inputs[:-1])}, parameters[{i}], {inputs[-1]})"
            )
        case "fan_out":
            return f"{outputs} = arrays.fan_out({', '.join(inputs)}, {first}, {parts})"
        case "split":
            return f"{outputs} = arrays.split({x}, {parts}, {first})"
        case "constant":
            call = first
        case "concatenate":
            call = f"arrays.concatenate({listed(inputs)}, {first})"
        case "linear_loss":
            call = f"arrays.linear_loss({first}, {listed(inputs)})"
        case "copy":
            call = f"framework.copy({x}, 'C')"
        case "fold":
            call = f"arrays.fold({x}, {first}, {inputs[1]})"
        case "take" | "all_reduce" | "all_reduce_gradient":
            call = f"arrays.{step.kind}({', '.join(inputs)})"
        case _:
            call = f"arrays.{step.kind}({', '.join(inputs)}, {first})"
    return f"{value(step.outputs[0])} = {call}"


def _saving(i: int, step: Step, needed: Sequence[bool]) -> Iterator[str]:
    inputs = [*map(value, step.inputs)]
    match step.kind:
        case "op":
            arguments = f"framework, {listed(inputs[:-1])}, parameters[{i}], {inputs[-1]}, ()"
            yield f"{_outputs(step)}, kept, notes[{i}] = op{i}.forward({arguments})"
            yield "saved += kept"
            return
        case "linear_loss":
            needs = tuple(needed[slot] for slot in step.inputs)
            arguments = f"parameters[{i}][0], framework, {listed(inputs)}, {needs}"
            yield f"{value(step.outputs[0])}, kept, notes[{i}] = SavedLoss.forward({arguments})"
            yield "saved += kept"
            return
        case "take":
            yield f"saved.append({inputs[1]})"
            yield f"notes[{i}] = ()"
        case "refuse_gradient":
            yield f"raise ValueError(parameters[{i}][0])"
        case "fan_out":  # Each factor is read only for the other's gradient.
            x, weight, _ = inputs
            for_x, for_weight, _ = (needed[slot] for slot in step.inputs)
            yield f"saved += {x if for_weight else None}, {weight if for_x else None}"
            yield f"notes[{i}] = framework.strides({weight})"
        case "all_reduce_gradient":
            yield f"notes[{i}] = {inputs[1]}"
    yield _plain(i, step)


def _check_outputs(op: OpSpec, slots: tuple[int, ...], outputs: Tensors) -> None:
    """The trace took every output that InferMeta gives to exist."""
    for name, slot, output in zip(op.output_names, slots, outputs, strict=True):
        if slot != ABSENT and output is None:
            raise ValueError(
                f"{op.name}: its body left out the optional output `{name}`, but a composite must "
                "know a call's outputs before it runs. Declare when it exists, under `when`"
            )
