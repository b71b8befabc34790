"""Run a graph's steps on real arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..op import Op
from ..protocol import Framework, Tensor, Tensors
from .graph import ABSENT, Graph, Step


class Replay:
    """Each step runs as the caller could have run it, so a framework's autograd can follow."""

    def __init__(self, graph: Graph, framework: Framework) -> None:
        self.graph, self.framework = graph, framework

    def run(self, arguments: Sequence[Any]) -> list[Tensor]:
        """From the inputs, the groups and the random state, to every output."""
        values = [None, *arguments, *self.graph.initial]
        for step in self.graph.steps:
            results = self.apply(step, [values[slot] for slot in step.inputs])
            for i, slot in enumerate(step.outputs):
                values[slot] = results[i]
            for slot in (ABSENT, *step.dead):
                values[slot] = None
            del results
        return [values[slot] for slot in self.graph.results]

    def apply(self, step: Step, inputs: list[Any]) -> Tensors:
        arrays, x = self.framework.primitives, inputs[0]
        match step.kind:
            case "op":
                op, attributes = step.parameters
                return checked(op, step, op.dispatch(inputs[:-1], attributes, inputs[-1]))
            case "reshape":
                return (arrays.reshape(x, step.parameters[0]),)
            case "permute":
                return (arrays.permute(x, step.parameters[0]),)
            case "fan_out":
                return arrays.fan_out(
                    x, inputs[1], inputs[2], step.parameters[0], len(step.outputs)
                )
            case "fold":
                return (arrays.fold(x, step.parameters[0], inputs[1]),)
            case "cast":
                return (arrays.cast(x, step.parameters[0]),)
            case "split":
                return arrays.split(x, len(step.outputs), step.parameters[0])
            case "concatenate":
                return (arrays.concatenate(inputs, step.parameters[0]),)
            case "copy":
                return (self.framework.copy(x, "C"),)
            case "all_reduce":
                return (arrays.all_reduce(x, inputs[1]),)
            case "all_reduce_gradient":
                return (arrays.all_reduce_gradient(x, inputs[1]),)
            case "refuse_gradient":
                return (arrays.refuse_gradient(x, inputs[1], step.parameters[0]),)


def checked(op: Op, step: Step, outputs: Tensors) -> Tensors:
    """The trace took every output that InferMeta gives to exist."""
    for name in op.undecided:
        if step.outputs[i := op.output_names.index(name)] != ABSENT and outputs[i] is None:
            raise ValueError(
                f"{op.name}: its body left out the optional output `{name}`, but a composite must "
                "know a call's outputs before it runs. Declare when it exists, under `when`"
            )
    return outputs
