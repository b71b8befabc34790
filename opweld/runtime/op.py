"""An op at run time: check a call, find its plan, run it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any

from . import adapters, dynamo
from .abi import Struct
from .adapters import Adapter
from .meta import Meta
from .planner import Runner

MAX_PLANS = 1024
"""For each op. The oldest plan makes room; its compiled variant stays loaded."""


@dataclass(frozen=True)
class Gradient:
    op: Op
    saves: tuple[str, ...]
    sources: Mapping[str, tuple[str, ...]]
    """Each differentiable input's gradient is the first of these tensors of `op` that exists."""

    def of(self, name: str, found: Mapping[str, Any]) -> Any:
        """The gradient of the input `name`, among the gradient op's tensors by name."""
        candidates = (found.get(source) for source in self.sources[name])
        return next((each for each in candidates if each is not None), None)


@dataclass(eq=False, kw_only=True)
class Op:
    """The generated description of an op, and the path that every call takes."""

    name: str
    package: str | None
    inputs: tuple[str, ...]
    outputs: Any
    """The named tuple class."""
    check_attributes: Callable[..., tuple[tuple[Any, ...], bool]]
    infer_meta: Callable[..., Any]
    struct: Struct
    kernel: str | Mapping[str, str]
    """A plan function's path, or several by name, the preferred first."""
    reference: str
    library: str = ""
    types: Mapping[str, str] = field(default_factory=dict)
    """Each argument and output, to its declared type with no shape or default: `acc(T)`, `int[]`,
    or `float?` for an attribute that may be None."""
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each dtype symbol's choices."""
    flops: Callable[..., int] | None = None
    autocast: str = "lower"
    layouts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The outputs that are not in C order. See `plan.memory_order`."""
    attributes: tuple[str, ...] = ()
    structural: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    intermediate: tuple[str, ...] = ()
    shape_only: Mapping[str, str | None] = field(default_factory=dict)
    """Inputs whose data is not read, each to the input whose absence makes it read after all."""
    gradient_of: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    gradient: Gradient | None = None

    def __post_init__(self) -> None:
        names = self.outputs._fields
        self.public = tuple(name not in self.intermediate for name in names)
        self.everything = (True,) * len(names)
        saves = self.gradient.saves if self.gradient else ()
        self.kept = tuple(name in saves or name not in self.intermediate for name in names)
        """The outputs that a differentiated call writes."""
        self.undecided = tuple(
            name for name in names if name in self.optional and name not in self.gradient_of
        )
        """The outputs whose presence only the body knows."""
        self._anchor = next(
            (
                i
                for i, name in enumerate(self.inputs)
                if name not in self.optional and name not in self.shape_only
            ),
            0,
        )
        positions = [self.attributes.index(name) for name in self.structural]
        self._structure: Callable[[Any], Any] = itemgetter(*positions) if positions else len
        self._only_output = self.public.index(True) if sum(self.public) == 1 else None
        self._plans: dict[tuple[Any, ...], Runner] = {}
        self._planning = threading.Lock()

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def generated_folder(self) -> Path:
        return Path(import_module(self.package or "").__path__[0])

    def call(
        self, tensors: tuple[Any, ...], attributes: tuple[Any, ...], generator: Any = None
    ) -> Any:
        """The public function."""
        # First, and by an import statement: Dynamo can trace that even on a process's first call.
        if dynamo.dynamo_is_loaded() and dynamo.is_compiling():
            from .adapters.torch_dynamo import record

            return record(self, tensors, attributes, generator)
        first = tensors[self._anchor]
        adapter = adapters.BY_TYPE.get(type(first)) or self.adapter_for(tensors)
        if handler := adapter.handler(first, tensors):
            return self.result(handler(self, tensors, attributes, generator))
        outputs = self.run(adapter, tensors, attributes, generator, self.public)[0]
        return self.result(outputs) if self._only_output is None else outputs[self._only_output]

    def raw(
        self,
        tensors: tuple[Any, ...],
        attributes: tuple[Any, ...],
        generator: Any = None,
        needs: Sequence[str] | None = None,
    ) -> Any:
        """The function in `raw`."""
        if dynamo.dynamo_is_loaded() and dynamo.is_compiling():
            from .adapters.torch_dynamo import raw

            return raw(self, tensors, attributes, generator, needs)
        adapter = self.adapter_for(tensors)
        tensors = self.without_unread_data(adapter, tensors)
        return self.outputs(
            *self.run(adapter, tensors, attributes, generator, self.wanted(needs))[0]
        )

    def run(
        self,
        adapter: Adapter,
        tensors: Sequence[Any],
        attributes: Sequence[Any],
        generator: Any,
        wanted: tuple[bool, ...],
    ) -> tuple[list[Any], Any]:
        """Every output, with None for those not wanted; and the random state that was used."""
        attributes, draws = self.check_attributes(*attributes)
        key = [adapter, wanted, draws, self._structure(attributes)]
        addresses = adapter.describe(tensors, key)
        runner = self._plans.get(signature := tuple(key))
        if runner is None:
            runner = adapter.runner(self, tensors, attributes, draws, wanted)
            with self._planning:
                if len(self._plans) >= MAX_PLANS:
                    del self._plans[next(iter(self._plans))]
                self._plans[signature] = runner
        state = None
        if draws:  # Only now, so that a call that is refused consumes nothing.
            state = adapter.random_state(self, generator, tensors)
        elif generator is not None:
            adapter.check_generator(self, generator)
        return runner(tensors, addresses, attributes, state), state

    def result(self, outputs: Sequence[Any]) -> Any:
        """What the caller sees: the public outputs that exist, and one alone not in a tuple."""
        if self._only_output is not None:
            return outputs[self._only_output]
        shown = [
            each
            for each, public in zip(outputs, self.public, strict=True)
            if public and each is not None
        ]
        return shown[0] if len(shown) == 1 else tuple(shown)

    def adapter_for(self, tensors: Sequence[Any]) -> Adapter:
        given = [
            (name, each)
            for name, each in zip(self.inputs, tensors, strict=True)
            if not isinstance(each, Meta | None)
        ]
        name, tensor = given[0] if given else (self.inputs[self._anchor], tensors[self._anchor])
        return adapters.find(self.name, name, tensor)

    def wanted(self, needs: Sequence[str] | None) -> tuple[bool, ...]:
        """The outputs of a gradient op that give the gradients of the inputs in `needs`."""
        if needs is None:
            return self.everything
        if isinstance(needs, str) or any(name not in self.inputs for name in needs):
            raise ValueError(f"{self.name}: `needs` must be a list of input names, got {needs!r}")
        return tuple(any(name in needs for name in owners) for owners in self.gradient_of.values())

    def reads(self, name: str, tensors: Sequence[Any]) -> bool:
        """Whether this call reads an input's data."""
        if name not in self.shape_only:
            return True
        unless = self.shape_only[name]
        return unless is not None and tensors[self.inputs.index(unless)] is None

    def without_unread_data(self, adapter: Adapter, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """The tensors, with a `Meta` for each that only lends its shape."""
        return tuple(
            adapter.meta(each) if adapter.owns(each) and not self.reads(name, tensors) else each
            for name, each in zip(self.inputs, tensors, strict=True)
        )
