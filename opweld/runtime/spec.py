"""What the declaration says of an op, and the wiring of its gradient that follows from that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from .abi import Struct
from .meta import Meta

_Op = TypeVar("_Op", bound="OpSpec", covariant=True)

Attributes = Sequence[Any]
"""The values of an op's attributes, in their declared order."""
Mask = tuple[bool, ...]
"""A choice among an op's inputs, or among its outputs."""


class DType(NamedTuple):
    """A dtype's name, a dtype symbol, or a `dtype` attribute. With `acc`, its accumulator's."""

    name: str
    acc: bool = False


class AttributeType(NamedTuple):
    kind: str
    is_list: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Gradient(Generic[_Op]):
    op: _Op
    saves: tuple[str, ...]
    sources: Mapping[str, tuple[str, ...]]
    """Each differentiable input's gradient is the first of these tensors of `op` that exists."""


@dataclass(eq=False, kw_only=True, repr=False)
class OpSpec:
    name: str
    library: str
    package: str | None
    inputs: Mapping[str, DType]
    outputs: Any
    """The named tuple class."""
    check_attributes: Callable[..., tuple[tuple[Any, ...], bool]]
    infer_meta: Callable[..., Any]
    attributes: Mapping[str, AttributeType] = field(default_factory=dict)
    structural: tuple[str, ...] = ()
    """The attributes that a plan depends on."""
    dtypes: Mapping[str, tuple[DType, ...]] = field(default_factory=dict)
    """Each dtype symbol's choices."""
    optional: tuple[str, ...] = ()
    conditional: tuple[str, ...] = ()
    """The tensors that have a `when`."""
    intermediate: tuple[str, ...] = ()
    layouts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The outputs that are not in C order. See `plan.memory_order`."""
    random: bool = False
    autocast: str = "lower"
    flops: Callable[..., int] | None = None
    struct: Struct = Struct("", "", (), (), ())  # noqa: RUF009
    kernel: str | Mapping[str, str] = ""
    """A plan function's path, or several by name, the preferred first."""
    reference: str = ""
    body: str = ""
    """A composite's function, which takes the place of the three above and of a gradient."""
    shape_only: Mapping[str, str | None] = field(default_factory=dict)
    """Inputs whose data is not read, each to the input whose absence makes it read after all."""
    gradient_of: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    gradient: Gradient[OpSpec] | None = None

    def __post_init__(self) -> None:
        self.output_names: tuple[str, ...] = self.outputs._fields
        names, saves = self.output_names, self.gradient.saves if self.gradient else ()
        self.everything: Mask = (True,) * len(names)
        self.public: Mask = tuple(name not in self.intermediate for name in names)
        self.kept: Mask = tuple(name in saves or name not in self.intermediate for name in names)
        """The outputs that a differentiated call writes."""
        self.undecided = [n for n in names if n in self.optional and n not in self.gradient_of]
        """The outputs whose presence only the body knows."""
        self.integers = self.positions(lambda _, type: type == AttributeType("int"))
        """The attributes that may change from call to call as sizes do."""
        self.groups = self.positions(lambda _, type: type.kind == "group")
        self.wiring = Wiring(self, self.gradient) if self.gradient else None

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def generated_folder(self) -> Path:
        return Path(import_module(self.package or "").__path__[0])

    def positions(self, test: Callable[[str, AttributeType], bool]) -> list[int]:
        """Those of the attributes that pass the test."""
        return [i for i, each in enumerate(self.attributes.items()) if test(*each)]

    def arguments(self, tensors: Sequence[Any], attributes: Attributes) -> dict[str, Any]:
        return dict(zip((*self.inputs, *self.attributes), (*tensors, *attributes), strict=True))

    def with_integers(self, attributes: Attributes, integers: Sequence[int]) -> Attributes:
        changed = dict(zip(self.integers, integers, strict=True))
        return tuple(changed.get(i, each) for i, each in enumerate(attributes))

    def wanted(self, needs: Sequence[str] | None) -> Mask:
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
        return unless is not None and tensors[[*self.inputs].index(unless)] is None


class Saving(NamedTuple):
    """What the forward calls of one signature keep for their gradient."""

    saved: tuple[int, ...]
    """The positions of the saved tensors among the forward's inputs and then its outputs."""
    targets: tuple[int, ...]
    """Their positions among the gradient op's inputs."""
    operands: tuple[Meta | None, ...]
    """The gradient op's inputs, with a `Meta` for each that is needed only for its shape."""


class Wiring:
    """How an op's tensors reach its gradient op, and how the gradients come back, by position."""

    def __init__(self, op: OpSpec, gradient: Gradient[OpSpec]) -> None:
        self._inputs, self._grad_op = op.inputs, gradient.op
        values = [*op.inputs, *op.output_names]
        operands = [*gradient.op.inputs]
        cotangents = [f"{name}_grad" for name in op.output_names]
        results = [*gradient.op.output_names, *cotangents]
        self._values = [values.index(name) if name in values else None for name in operands]
        self._cotangents = [
            (i, operands.index(name))
            for i, name in enumerate(cotangents)
            if name in operands and name not in values
        ]
        self._sources = [
            [results.index(source) for source in gradient.sources.get(name, ())]
            for name in op.inputs
        ]
        self._wanted: dict[Mask, Mask] = {}

    def saving(self, values: Sequence[Any]) -> Saving:
        """`values` are the inputs and then the outputs of a forward call."""
        operands = [None if i is None else values[i] for i in self._values]
        saved, metas = {}, []
        for target, (name, each) in enumerate(zip(self._grad_op.inputs, operands, strict=True)):
            is_read = each is not None and self._grad_op.reads(name, operands)
            metas.append(None if is_read or each is None else Meta(each.shape, each.dtype))
            if is_read:
                saved[target] = self._values[target] or 0
        return Saving(tuple(saved.values()), tuple(saved), tuple(metas))

    def operands(
        self, saving: Saving, saved: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Any]:
        """The gradient op's inputs, from one cotangent or None for each output."""
        operands: list[Any] = [*saving.operands]
        for i, target in enumerate(saving.targets):
            operands[target] = saved[i]
        for i, target in self._cotangents:
            operands[target] = cotangents[i]
        return operands

    def wanted(self, needs: Mask) -> Mask:
        """The gradient op's outputs, from the inputs that need a gradient."""
        if (wanted := self._wanted.get(needs)) is None:
            names = [name for name, needed in zip(self._inputs, needs, strict=True) if needed]
            wanted = self._wanted[needs] = self._grad_op.wanted(names)
        return wanted

    def gradients(
        self, results: Sequence[Any], cotangents: Sequence[Any], needs: Mask
    ) -> list[Any]:
        """Each input's gradient or None, from the gradient op's outputs. Two may be one array."""
        found = (*results, *cotangents)
        gradients: list[Any] = [None] * len(needs)
        for i, sources in enumerate(self._sources):
            if needs[i]:
                for source in sources:
                    if found[source] is not None:
                        gradients[i] = found[source]
                        break
        return gradients
