"""An op whose body is a Python function over other ops and `opweld.primitives`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import dynamo, planner, primitives
from .abi import Struct
from .bodies import by_name, resolve
from .meta import Meta
from .op import MAX_PLANS, Op
from .primitives import Primitives
from .primitives.base import RandomSource


class ResultError(ValueError):
    """A body's result is not what its declaration says."""

    def __init__(self, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.output = output


@dataclass
class Verdict:
    """On calls of one signature, which InferMeta accepts."""

    outputs: dict[str, Meta]
    held: bool = False
    """Whether the body's results have been seen to match."""


@dataclass(eq=False, kw_only=True, repr=False)
class Composite(Op):
    """It is described as any op is, but has no kernel, reference or gradient op of its own."""

    body: str
    takes_rng: bool = False
    struct: Struct = field(default=Struct("", "", (), ()), init=False)
    kernel: str | Mapping[str, str] = field(default="", init=False)
    reference: str = field(default="", init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.groups = {
            name: i for i, name in enumerate(self.attributes) if self.types[name] == "group?"
        }
        self._keyed = [
            i
            for i, name in enumerate(self.attributes)
            if name in self.structural and name not in self.groups
        ]
        self._function: Callable[..., Any] | None = None
        self._verdicts: dict[tuple[Any, ...], Verdict] = {}

    def call(
        self, tensors: tuple[Any, ...], attributes: tuple[Any, ...], generator: Any = None
    ) -> Any:
        if dynamo.dynamo_is_loaded() and dynamo.is_compiling():
            return super().call(tensors, attributes, generator)
        arrays = self.primitives_for(tensors)
        return self.result(arrays.evaluate(self, tensors, attributes, generator))

    def raw(
        self,
        tensors: tuple[Any, ...],
        attributes: tuple[Any, ...],
        generator: Any = None,
        needs: Sequence[str] | None = None,
    ) -> Any:
        if dynamo.dynamo_is_loaded() and dynamo.is_compiling():
            return super().raw(tensors, attributes, generator, needs)
        arrays = self.primitives_for(tensors)
        detached = [arrays.detach(each) if arrays.owns(each) else each for each in tensors]
        return self.outputs(*self.evaluate(detached, attributes, generator))

    def primitives_for(self, tensors: Sequence[Any]) -> Primitives:
        return primitives.find(self.name, self.inputs[self._anchor], tensors[self._anchor])

    def evaluate(
        self, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> list[Any]:
        """Check the call, and run the body. Gives every output, or None for an absent one."""
        arrays = self.primitives_for(tensors)
        attributes, draws = self.check_attributes(*attributes)
        groups = self._groups_of(arrays, attributes)
        given, tensors = tensors, arrays.adapter.views(self, self.inputs, tensors)
        verdict = self.check(arrays, tensors, attributes)
        arguments = dict(
            zip((*self.inputs, *self.attributes), (*tensors, *attributes), strict=True)
        )
        if self.takes_rng:
            state = None
            if draws:  # Only now, so that a call that is refused consumes nothing.
                state = arrays.random_state(self, generator, tensors, groups)
            elif generator is not None:
                arrays.check_generator(self, generator)
            arguments["rng"] = RandomSource(arrays, state)
        if self._function is None:
            self._function = resolve(self.name, self.package, self.body)
        results = self._by_name(self._function(**arguments))
        arrays.adapter.release(given)
        if not verdict.held:
            for name in self.outputs._fields:
                self._hold(arrays, name, results.get(name), verdict.outputs.get(name))
            verdict.held = True
        return [results.get(name) for name in self.outputs._fields]

    def _groups_of(self, arrays: Primitives, attributes: Sequence[Any]) -> list[Any]:
        groups = []
        for name, i in self.groups.items():
            if attributes[i] is not None:
                arrays.check_group(self.name, name, attributes[i])
                groups.append(attributes[i])
        return groups

    def check(
        self, arrays: Primitives, tensors: Sequence[Any], attributes: Sequence[Any]
    ) -> Verdict:
        """Hold a call, whose attributes are cast, to its declaration: once for each signature."""
        signature = self._signature(arrays, tensors, attributes)
        verdict = self._verdicts.get(signature)
        if verdict is None:
            verdict = Verdict(self._infer(arrays, tensors, attributes))
            if signature:
                if len(self._verdicts) >= MAX_PLANS:
                    self._verdicts.clear()
                self._verdicts[signature] = verdict
        return verdict

    def _infer(
        self, arrays: Primitives, tensors: Sequence[Any], attributes: Sequence[Any]
    ) -> dict[str, Meta]:
        metas: list[Meta | None] = []
        first = self.inputs[self._anchor]
        places = {}
        for name, tensor in zip(self.inputs, tensors, strict=True):
            if tensor is None:
                metas.append(None)
                continue
            if not arrays.owns(tensor):
                kind = type(tensor)
                raise TypeError(
                    f"{self.name}: `{name}` must be {arrays.adapter.array_name}, like `{first}`, "
                    f"got {kind.__module__}.{kind.__name__}"
                )
            try:
                places[name] = arrays.place(tensor)
                metas.append(arrays.meta(tensor))
            except TypeError as error:
                raise TypeError(f"{self.name}: `{name}`: {error}") from None
        for name, place in places.items():
            if place != places[first]:
                raise ValueError(
                    f"{self.name}: `{name}` must be on {places[first]}, like `{first}`, got {place}"
                )
        return planner.infer(self, metas, attributes, self.everything).outputs

    def _signature(
        self, arrays: Primitives, tensors: Sequence[Any], attributes: Sequence[Any]
    ) -> tuple[Any, ...]:
        """All that `check` depends on. It is empty, and never kept, if that cannot be hashed."""
        key = [attributes[i] for i in self._keyed]
        key += [attributes[i] is None for i in self.groups.values()]
        for each in tensors:
            if each is None:
                key.append(None)
            elif arrays.owns(each) and (signature := arrays.signature(each)) is not None:
                key += (type(each), signature)
            else:
                return ()
        return tuple(key)

    def _by_name(self, result: Any) -> Mapping[str, Any]:
        try:
            return by_name(self.name, self.body, result, self.outputs._fields)
        except ValueError as error:
            raise ResultError(str(error)) from None

    def _hold(self, arrays: Primitives, name: str, value: Any, meta: Meta | None) -> None:
        if value is None and (meta is None or name in self.optional):
            return
        if arrays.owns(value):
            if (got := arrays.meta(value)) == meta:
                return
            gave = f"{got.dtype}{list(got.shape)}"
        else:
            gave = "nothing" if value is None else f"a {type(value).__name__}"
        declared = f"as {meta.dtype}{list(meta.shape)}" if meta else "to be absent from this call"
        raise ResultError(
            f"{self.name}: `{self.body}` gave {gave} for `{name}`, which is declared {declared}",
            name,
        )
