"""Run a composite's body on tracers, which have only a shape and a dtype, and record its steps.

Tracers are a framework like any other, so an op's call and a primitive need no case for them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import registry
from ..bodies import resolve
from ..checking import check_inputs, infer
from ..dtype_names import FLOAT_NAMES
from ..linear_loss import LinearLoss
from ..meta import Meta, Size
from ..protocol import Framework, Handler, Primitives, Tensors
from ..random import RandomState
from ..spec import Attributes, OpSpec
from ..unrolling import declared_name
from .graph import ABSENT, Kind, Step, Topology
from .replay import Program, program

_VIEWS = ("reshape", "permute", "split", "all_reduce_gradient", "refuse_gradient")
_NO_TRUTH = (
    "a composite's body cannot compare an array or take its truth; "
    "test for an absent one with `is None`"
)


class TracedCall(NamedTuple):
    program: Program
    parameters: tuple[tuple[Any, ...], ...]
    """For each step, an op's attributes or a primitive's other arguments."""
    inputs: tuple[tuple[Any, ...] | None, ...] = ()
    """The shape and the dtype of each."""


class ResultError(ValueError):
    """A body's result is not what its declaration says."""

    def __init__(self, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True, eq=False)
class _Value:
    trace: _Trace
    slot: int


@dataclass(frozen=True, eq=False)
class _Group(_Value):
    rank: Any
    size: int


@dataclass(frozen=True, eq=False)
class Tracer(_Value):
    """It has what a body may read of an array: `shape`, `ndim` and `dtype`."""

    shape: tuple[Size, ...]
    dtype: np.dtype[Any]
    memory: tuple[tuple[int, int], ...]
    """The slot that owns its memory, and then each part of a split on the way to this view."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("a composite's body cannot read data: use ops and opweld.primitives")

    def __bool__(self) -> bool:
        raise TypeError(_NO_TRUTH)

    def __eq__(self, other: object) -> bool:
        raise TypeError(_NO_TRUTH)

    __hash__ = object.__hash__


@dataclass
class RandomSource:
    """The `rng` of a composite's body: its call's state, and how often that has been drawn from."""

    state: _Value | None
    """None if the call draws nothing."""
    draws: int = 0


def trace(
    op: OpSpec,
    metas: Sequence[Meta | None],
    attributes: Attributes,
    primitives: Primitives | None = None,
    epilogues: frozenset[tuple[str, int]] = frozenset(),
    needs: int = 0,
) -> TracedCall:
    """The graph of a call, with inner composites inlined. It raises what the call would.

    `needs` has a bit for each input that needs a gradient. With no `primitives`, any group has one
    rank.
    """
    tracing = _Trace(primitives, epilogues, needs)
    slots = [tracing.new_slot(1 << i if _is_float(meta) else 0) for i, meta in enumerate(metas)]
    inputs = [
        Tracer(tracing, slot, meta.shape, meta.dtype, ((slot, 0),)) if meta else None
        for slot, meta in zip(slots, metas, strict=True)
    ]
    attributes = [*attributes]
    for i in op.groups:
        attributes[i] = tracing.group(attributes[i], tracing.new_slot())
    state = _Value(tracing, tracing.new_slot())
    first = len(tracing.sources)
    held = [tensor for tensor in inputs if tensor is not None]
    results = []
    targets = {o: tracer for i, o in op.aliased if (tracer := inputs[i]) is not None}
    tracing.is_pure = bool(needs or op.writer)
    tracing.protected = {
        tracer.memory[0]: name
        for name, tracer in zip(op.inputs, inputs, strict=True)
        if tracer is not None and name not in op.inplace
    }
    for i, output in enumerate(tracing.inline(op, inputs, attributes, state)):
        if output is not None:
            is_in_place = (
                not tracing.is_pure and i in targets and tracing.is_same(output, targets[i])
            )
            if not is_in_place and any(_may_overlap(output, other) for other in held):
                output = tracing.record("copy", [output], [Meta(output.shape, output.dtype)])[0]
            held.append(output)
        results.append(tracing.slot_of(output))
    graph = tracing.graph(results, first, {tracer.memory[0] for tracer in held})
    return graph._replace(inputs=tuple((x.shape, x.dtype) if x else None for x in metas))


def _is_float(meta: Meta | None) -> bool:
    return meta is not None and meta.dtype.name in FLOAT_NAMES


def _may_overlap(a: Tracer, b: Tracer) -> bool:
    """Only arrays with different owners, or in different parts of one split, are known not to."""
    if a.memory[0] != b.memory[0]:
        return False
    fork = next(
        (pair for pair in zip(a.memory, b.memory, strict=False) if pair[0] != pair[1]), None
    )
    return fork is None or fork[0][0] != fork[1][0]


class _Trace:
    def __init__(
        self, primitives: Primitives | None, epilogues: frozenset[tuple[str, int]], needs: int
    ) -> None:
        self.primitives, self.epilogues, self.needs = primitives, epilogues, needs
        self.sources = [0]
        self._steps: list[Step] = []
        self._parameters: list[tuple[Any, ...]] = []
        self._owners: dict[int, tuple[int, int]] = {}
        self._depth = 0
        """How many composites' bodies are running."""
        self.is_pure = False
        """Inner ops write to copies, as they must if a gradient may read the old values."""
        self.protected: Mapping[tuple[int, int], str] = {}
        """The memory of each input that the composite does not declare in place."""
        self._overwritten: dict[tuple[int, int], list[tuple[Tracer, int, str]]] = {}
        """For each array that was written to, the first slot after that, and the op's name."""
        self._origins: dict[int, int] = {}
        """The slot of each result of a write, to that of the array before any write."""

    def new_slot(self, sources: int = 0) -> int:
        self.sources.append(sources)
        return len(self.sources) - 1

    def slot_of(self, value: object) -> int:
        if value is None:
            return ABSENT
        if not isinstance(value, _Value):
            self._add(Step("constant", (), (slot := self.new_slot(),)), (value,))
            return slot
        if value.trace is not self:
            raise ValueError("a composite's body cannot keep an array from one call for another")
        if isinstance(value, Tracer):
            self._check_current(value)
        return value.slot

    def is_same(self, a: Tracer, b: Tracer) -> bool:
        """Whether they are one array, at different times."""
        return self._origins.get(a.slot, a.slot) == self._origins.get(b.slot, b.slot)

    def _check_current(self, value: Tracer) -> None:
        """Under JAX it would still have its old values, and under the others its new ones."""
        for target, after, op in self._overwritten.get(value.memory[0], ()):
            if value.slot < after and _may_overlap(value, target):
                raise ValueError(
                    f"a composite's body cannot use an array that `{op}` has written to, or a "
                    "view of it from before: use what that op returned"
                )

    def _check_targets(self, op: OpSpec, tensors: Tensors) -> None:
        named = {name: x for name, x in zip(op.inputs, tensors, strict=True) if x is not None}
        for name in (name for name in op.inplace if name in named):
            if own := self.protected.get(named[name].memory[0]):
                raise ValueError(
                    f"{op.name}: it writes `{name}` in place, and is given the composite's "
                    f"`{own}`, which that does not list under `inplace`"
                )
            for other, tensor in named.items():
                if other != name and _may_overlap(named[name], tensor):
                    raise ValueError(
                        f"{op.name}: cannot write `{name}` in place: it may share memory with "
                        f"`{other}`"
                    )

    def _mark_overwritten(self, target: Tracer, first: int, op: OpSpec) -> None:
        self._overwritten.setdefault(target.memory[0], []).append((target, first, op.name))

    def _record_op(
        self, op: Any, inputs: list[Any], metas: Sequence[Meta | None], attributes: Attributes
    ) -> list[Any]:
        first = len(self.sources)
        outputs = self.record("op", inputs, metas, *attributes, op=op.pure if self.is_pure else op)
        for i, o in op.aliased:
            if (target := inputs[i]) is not None:
                self._mark_overwritten(target, first, op)
                if not self.is_pure:
                    outputs[o] = replace(outputs[o], memory=target.memory)
                    self._owners[outputs[o].slot] = target.memory[0]
                    self._origins[outputs[o].slot] = self._origins.get(target.slot, target.slot)
        return outputs

    def _add(self, step: Step, parameters: tuple[Any, ...]) -> None:
        self._steps.append(step)
        self._parameters.append(parameters)

    def group(self, group: object, slot: int) -> _Group | None:
        if group is None:
            return None
        if self.primitives is None:
            return _Group(self, slot, 0, 1)
        return _Group(self, slot, self.primitives.rank(group), self.primitives.size(group))

    def record(
        self,
        kind: Kind,
        inputs: Sequence[Any],
        metas: Sequence[Meta | None],
        *parameters: Any,
        op: OpSpec | None = None,
    ) -> list[Any]:
        slots, sources = tuple(map(self.slot_of, inputs)), 0
        for slot in slots:
            sources |= self.sources[slot]
        outputs: list[Tracer | None] = []
        for part, meta in enumerate(metas):
            if meta is None:
                outputs.append(None)
                continue
            slot = self.new_slot(sources if _is_float(meta) else 0)
            memory = inputs[0].memory if kind in _VIEWS else ((slot, 0),)
            if kind == "split":
                memory += ((len(self._steps), part),)
            self._owners[slot] = memory[0]
            outputs.append(Tracer(self, slot, meta.shape, meta.dtype, memory))
        self._add(Step(kind, slots, tuple(map(self.slot_of, outputs)), op), parameters)
        return outputs

    def fold(self, state: object, index: int, group: object) -> _Value:
        inputs, folded = (self.slot_of(state), self.slot_of(group)), _Value(self, self.new_slot())
        self._add(Step("fold", inputs, (folded.slot,)), (index,))
        return folded

    def inline(
        self,
        op: OpSpec,
        tensors: Tensors,
        attributes: Attributes,
        generator: Any,
    ) -> list[Any]:
        """Check a call, and record it: an op as one step, and a composite as its body's steps."""
        attributes, draws = op.check_attributes(*attributes)
        metas = check_inputs(op, FRAMEWORK, tensors)
        declared = infer(op, metas, attributes, op.everything if op.body else op.public).outputs
        if draws and type(generator) not in (_Value, RandomState):
            raise ValueError(
                f"{op.name}: it draws, but not from the composite's generator. Pass it "
                "`generator=primitives.draw(rng)`, and make the composite's `random` cover the call"
            )
        self._check_targets(op, tensors)
        if not op.body:
            inputs = [*tensors, generator if draws else None]
            return self._record_op(op, inputs, [*map(declared.get, op.output_names)], attributes)
        arguments = op.arguments(tensors, attributes)
        if op.random:
            arguments["rng"] = RandomSource(
                _Value(self, self.slot_of(generator)) if draws else None
            )
        first, self._depth = len(self.sources), self._depth + 1
        returned = resolve(op.name, op.package, op.body)(**arguments)
        self._depth -= 1
        try:
            results = op.returned(op.body, returned)
        except ValueError as error:
            raise ResultError(str(error)) from None
        _check_results(op, results, declared)
        outputs = [*map(results.get, op.output_names)]
        for i, o in op.aliased if self._depth else ():
            if tensors[i] is not outputs[o]:
                self._mark_overwritten(tensors[i], first, op)
        return outputs

    def graph(self, results: list[int], first: int, exposed: set[tuple[int, int]]) -> TracedCall:
        steps, live = [], {ABSENT, *results}
        for step in reversed(self._steps):
            touched = {*step.inputs, *step.outputs}
            steps.append(step._replace(dead=tuple(sorted(touched - live))))
            live |= touched
        slots = range(len(self.sources))
        shared = frozenset(slot for slot in slots if self._owners.get(slot, (slot, 0)) in exposed)
        topology = Topology(
            (*reversed(steps),), (*results,), range(1, first), (*self.sources,), shared
        )
        return TracedCall(program(topology), tuple(self._parameters))


def _check_results(op: OpSpec, results: Mapping[str, Any], declared: Mapping[str, Meta]) -> None:
    for name in op.output_names:
        value, meta = results.get(name), declared.get(name)
        if isinstance(value, Tracer):
            if Meta(value.shape, value.dtype) == meta:
                continue
            gave = f"{value.dtype}{list(value.shape)}"
        elif value is None and (meta is None or name in op.optional):
            continue
        else:
            gave = "nothing" if value is None else f"a {type(value).__name__}"
        wanted = f"as {meta.dtype}{list(meta.shape)}" if meta else "to be absent from this call"
        message = f"{op.name}: `{op.body}` gave {gave} for `{name}`, which is declared {wanted}"
        raise ResultError(message, declared_name(name))


class _TracerPrimitives(Primitives):
    def epilogues(self, tensors: Tensors) -> frozenset[tuple[str, int]]:
        return tensors[0].trace.epilogues

    def linear(self, x: Tracer, weight: Tracer, bias: Tracer | None, activation: str) -> Tracer:
        return self.fan_out(x, weight, bias, activation, 1)[0]

    def fan_out(
        self, x: Tracer, weight: Tracer, bias: Tracer | None, activation: str, parts: int
    ) -> Tensors:
        part = Meta((*x.shape[:-1], weight.shape[1] // parts), x.dtype)
        return x.trace.record("fan_out", [x, weight, bias], [part] * parts, activation, x.shape)

    def cast(self, x: Tracer, dtype: np.dtype[Any]) -> Tracer:
        return x.trace.record("cast", [x], [Meta(x.shape, dtype)], dtype, x.dtype)[0]

    def reshape(self, x: Tracer, shape: tuple[Size, ...]) -> Tracer:
        meta = Meta(shape, x.dtype)
        return x.trace.record("reshape", [x], [meta], meta.shape, x.shape)[0]

    def permute(self, x: Tracer, axes: tuple[int, ...]) -> Tracer:
        meta = Meta([x.shape[axis] for axis in axes], x.dtype)
        inverse = tuple(map(axes.index, range(len(axes))))
        return x.trace.record("permute", [x], [meta], axes, inverse)[0]

    def split(self, x: Tracer, parts: int, axis: int) -> Tensors:
        part = Meta((*x.shape[:axis], x.shape[axis] // parts, *x.shape[axis + 1 :]), x.dtype)
        return x.trace.record("split", [x], [part] * parts, axis)

    def concatenate(self, arrays: Tensors, axis: int) -> Tracer:
        first, sizes = arrays[0], tuple(array.shape[axis] for array in arrays)
        meta = Meta((*first.shape[:axis], sum(sizes), *first.shape[axis + 1 :]), first.dtype)
        return first.trace.record("concatenate", arrays, [meta], axis, sizes)[0]

    def arange(self, like: Tracer, count: Size) -> Tracer:
        return like.trace.record("arange", [like], [Meta((count,), np.int32)], count)[0]

    def take(self, table: Tracer, indices: Tracer) -> Tracer:
        meta = Meta((*indices.shape, table.shape[1]), table.dtype)
        return table.trace.record("take", [table, indices], [meta], table.shape[0])[0]

    def linear_loss(self, loss: LinearLoss, tensors: Tensors) -> Tracer:
        result = loss.result(tensors)
        return tensors[0].trace.record("linear_loss", tensors, [result], loss, op=loss.op)[0]

    def check_group(self, op: str, name: str, group: object) -> None:
        if not isinstance(group, _Group):
            raise TypeError(f"{op}: `{name}` must be one of the composite's groups, or None")

    def rank(self, group: _Group) -> Any:
        return group.rank

    def size(self, group: _Group) -> int:
        return group.size

    def all_reduce(self, x: Tracer, group: _Group) -> Tracer:
        return self._collective("all_reduce", x, group)

    def all_reduce_gradient(self, x: Tracer, group: _Group) -> Tracer:
        return self._collective("all_reduce_gradient", x, group)

    def refuse_gradient(self, x: Tracer, group: _Group, reason: str) -> Tracer:
        return self._collective("refuse_gradient", x, group, reason)

    def _collective(self, kind: Kind, x: Tracer, group: _Group, *parameters: str) -> Tracer:
        return x.trace.record(kind, [x, group], [Meta(x.shape, x.dtype)], *parameters)[0]


class _TracerFramework(Framework):
    array_type = Tracer
    array_name = "an array that comes from the composite's inputs"
    primitives = _TracerPrimitives()

    def device(self, tensor: Tracer) -> None:
        """The real arrays have been checked."""

    def handler(self, tensors: Tensors) -> Handler:
        return next(tensor for tensor in tensors if isinstance(tensor, Tracer)).trace.inline

    def scope(self, op: OpSpec, names: object, tensors: Tensors) -> Any:
        raise TypeError("a composite's body must call an op's public function, not `raw` or `vjp`")

    def needs_gradient(self, tensors: Tensors) -> tuple[bool, ...]:
        return tuple(
            tensor is not None and bool(tensor.trace.sources[tensor.slot] & tensor.trace.needs)
            for tensor in tensors
        )


FRAMEWORK = registry.BY_TYPE[Tracer] = _TracerFramework()
