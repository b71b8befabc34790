"""What the declaration says of an op, and the wiring of its gradient that follows from that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from .abi import Struct
from .bodies import by_name, resolve
from .meta import Meta
from .straight_line import define, listed
from .unrolling import Unrolled, declared_name, grad_name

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


class Place(NamedTuple):
    """Where a tensor has a size or a shape."""

    symbol: str
    after: int | None
    """How many axes follow it. None if the tensor starts with it, whatever follows."""
    broadcasts: bool = False


@dataclass(frozen=True)
class Gradient(Generic[_Op]):
    op: _Op
    saves: tuple[str, ...]
    sources: Mapping[str, tuple[str, ...]]
    """Each differentiable input's gradient is the first of these tensors of `op` that exists."""
    terms: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    """Or it is a sum, of the first that exists at each position of the lists that share it."""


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
    aliases: tuple[str, ...] = ()
    attributes: Mapping[str, AttributeType] = field(default_factory=dict)
    structural: tuple[str, ...] = ()
    """The attributes that a plan depends on."""
    dtypes: Mapping[str, tuple[DType, ...]] = field(default_factory=dict)
    """Each dtype symbol's choices."""
    shapes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """See `Call.shapes`."""
    independent: tuple[Mapping[str, Place], ...] = ()
    """For each size or shape along which results are independent, the tensors that have it."""
    optional: tuple[str, ...] = ()
    conditional: tuple[str, ...] = ()
    """The tensors that have a `when`."""
    intermediate: tuple[str, ...] = ()
    inplace: Mapping[str, str] = field(default_factory=dict)
    """Each input that is written to, and its output."""
    constant: tuple[str, ...] = ()
    """Those outputs that no gradient passes through, such as a running average."""
    writer: OpSpec | None = None
    """If there is one, this op gives that one's results as new arrays, and writes to no input."""
    lists: tuple[str, ...] = ()
    positionwise: bool = False
    """Its body takes one position of the lists."""
    unrolled: Unrolled | None = None
    """If there is one, this op takes the tensors of the lists one by one."""
    layouts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The outputs that are not in C order. See `plan.memory_order`."""
    returns_all: bool = False
    """The result has None in place of an absent output."""
    random: bool = False
    autocast: str = "lower"
    flops: Callable[..., int] | None = None
    struct: Struct = Struct("", "", (), (), ())  # noqa: RUF009
    kernel: str | Mapping[str, str] = ""
    """A plan function's path, or several by name, the preferred first."""
    reference: str = ""
    body: str = ""
    """A composite's function, which takes the place of the three above and of a gradient."""
    is_formula: bool = False
    twin: str = ""
    """The name of an op, or the path of a function, that gives its higher derivatives."""
    shape_only: Mapping[str, str | None] = field(default_factory=dict)
    """Inputs whose data is not read, each to the input whose absence makes it read after all."""
    gradient_of: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    gradient: Gradient[OpSpec] | None = None

    def __post_init__(self) -> None:
        names = self.unrolled.names(self.outputs._fields) if self.unrolled else self.outputs._fields
        self.output_names: tuple[str, ...] = names
        saves = self.gradient.saves if self.gradient else ()
        places = {name: i for tensors in (self.inputs, names) for i, name in enumerate(tensors)}
        self.aliased = tuple((places[a], places[b]) for a, b in self.inplace.items())
        """The positions of each pair in `inplace`."""
        self.writes = bool(self.inplace) and self.writer is None
        self.everything: Mask = (True,) * len(names)
        self.public: Mask = tuple(name not in self.intermediate for name in names)
        self.kept: Mask = tuple(name in saves or name not in self.intermediate for name in names)
        """The outputs that a differentiated call writes."""
        self.undecided = [n for n in names if n in self.optional and n not in self.gradient_of]
        """The outputs whose presence only the body knows."""
        unread = (*self.optional, *self.shape_only)
        self.anchor = next((i for i, name in enumerate(self.inputs) if name not in unread), 0)
        """An input that is always an array, and so tells the framework."""
        self.integers = self.positions(lambda _, type: type == AttributeType("int"))
        """The attributes that may change from call to call as sizes do."""
        self.groups = self.positions(lambda _, type: type.kind == "group")
        self.is_smooth = bool(self.gradient and (self.is_formula or self.twin))
        """It has forward-mode and higher derivatives."""
        self.wiring = Wiring(self, self.gradient) if self.gradient else None

    def __repr__(self) -> str:
        return f"<{'pure ' * bool(self.writer)}op {self.name}>"

    @property
    def declared(self) -> Any:
        """The op with its lists whole."""
        return self.unrolled.op if self.unrolled else self

    @property
    def generated_folder(self) -> Path:
        return Path(import_module(self.package or "").__path__[0])

    @cached_property
    def twin_takes_saved(self) -> bool:
        function = "." in self.twin and resolve(self.name, self.package, self.twin)
        names = inspect.signature(function).parameters.keys() if function else set[str]()
        return "saved" in names - {*self.declared.inputs, *self.attributes}

    def positions(self, test: Callable[[str, AttributeType], bool]) -> list[int]:
        """Those of the attributes that pass the test."""
        return [i for i, attribute in enumerate(self.attributes.items()) if test(*attribute)]

    def arguments(self, tensors: Sequence[Any], attributes: Attributes) -> dict[str, Any]:
        """By their declared names."""
        named = dict(zip(self.attributes, attributes, strict=True))
        if self.unrolled:
            return self.unrolled.nest(self.declared.inputs, tensors) | named
        return dict(zip(self.inputs, tensors, strict=True)) | named

    def named(self, outputs: Sequence[Any]) -> Any:
        """The named tuple of every output."""
        if self.unrolled:
            return self.outputs(**self.unrolled.nest(self.outputs._fields, outputs))
        return self.outputs(*outputs)

    def returned(self, source: str, result: Any) -> Mapping[str, Any]:
        """The outputs that the function at `source` has returned, by name."""
        found = by_name(self.name, source, result, self.outputs._fields)
        return self.unrolled.flat(found, source) if self.unrolled else found

    def with_integers(self, attributes: Attributes, integers: Sequence[int]) -> Attributes:
        changed = dict(zip(self.integers, integers, strict=True))
        return tuple(changed.get(i, attribute) for i, attribute in enumerate(attributes))

    def wanted(self, needs: Sequence[str] | None) -> Mask:
        """The outputs of a gradient op that give the gradients of the inputs in `needs`."""
        if needs is None:
            return self.everything
        names = {declared_name(name) if name in self.inputs else name for name in needs}
        if isinstance(needs, str) or not names <= self.declared.inputs.keys():
            raise ValueError(f"{self.name}: `needs` must be a list of input names, got {needs!r}")
        owners = self.gradient_of.values()
        return tuple(not names.isdisjoint(map(declared_name, inputs)) for inputs in owners)

    def reads(self, name: str, tensors: Sequence[Any]) -> bool:
        """Whether this call reads an input's data."""
        if name not in self.shape_only:
            return True
        unless = self.shape_only[name]
        return unless is not None and tensors[[*self.inputs].index(unless)] is None


@cache
def selector(positions: tuple[int, ...]) -> Callable[[Sequence[Any]], Any]:
    """The quickest function that gives these items of a tuple, as a tuple."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Saving(NamedTuple):
    """What the forward calls of one signature keep for their gradient."""

    saved: tuple[int, ...]
    """The positions of the saved tensors among the forward's inputs and then its outputs."""
    select: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    """It takes those positions."""
    metas: tuple[Meta | None, ...]
    """None, and a `Meta` for each input that the gradient needs only the shape of."""
    gather: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    """From `(*cotangents, *saved, *metas)` to the gradient op's inputs."""
    lent: tuple[int, ...] = ()
    """The positions of the inputs that have those `metas`."""
    has_inputs: bool = True
    """The gradient is a function of the saved inputs alone, and can be differentiated by those."""
    outputs: Sequence[Meta | None] = ()
    """Of an op with lists."""


NOTHING_SAVED = Saving((), selector(()), (), selector(()))


class Wiring:
    """How an op's tensors reach its gradient op, and how the gradients come back, by position."""

    def __init__(self, op: OpSpec, gradient: Gradient[OpSpec]) -> None:
        self._op, self._gradient = op, gradient
        self._cotangents = [*map(grad_name, op.output_names)]
        self.routes = cache(self._routes)

    def saving(self, values: Sequence[Any]) -> Saving:
        """`values` are the inputs and then the outputs of a forward call."""
        grad_op, names = self._gradient.op, [*self._op.inputs, *self._op.output_names]
        known = {
            name: value for name, value in zip(names, values, strict=True) if value is not None
        }
        operands = [*map(known.get, grad_op.inputs)]
        saved = [name for name in grad_op.inputs if name in known and grad_op.reads(name, operands)]
        lent = [name for name in grad_op.inputs if name in known and name not in saved]
        is_derived = self._op.is_formula and grad_op.is_formula
        has_inputs = is_derived or not lent or self._op.inputs.keys() >= {*saved}
        if not has_inputs and self._op.twin and not self._op.twin_takes_saved:
            saved, has_inputs = saved + lent, True
        order = [*self._cotangents, *saved, None, *lent]
        places = {name: i for i, name in enumerate(order)}
        positions = tuple(map(names.index, saved))
        return Saving(
            positions,
            selector(positions),
            (None, *(Meta(known[name].shape, known[name].dtype) for name in lent)),
            selector(tuple(places.get(name, places[None]) for name in grad_op.inputs)),
            tuple(map(names.index, lent)),
            has_inputs,
        )

    def _routes(self, needs: Mask) -> tuple[Mask, Callable[[Sequence[Any], Sequence[Any]], Any]]:
        """The gradient op's outputs that are wanted, for the inputs that need a gradient.

        Also a function from those outputs and the cotangents to each input's gradient or None.
        Two of those may be one array.
        """
        grad_op, sources, terms = self._gradient.op, self._gradient.sources, self._gradient.terms
        needed = [name for name, is_needed in zip(self._op.inputs, needs, strict=True) if is_needed]
        code = {name: f"cotangents[{i}]" for i, name in enumerate(self._cotangents)}
        code |= {name: f"results[{i}]" for i, name in enumerate(grad_op.output_names)}
        gradients = []
        for name in self._op.inputs:
            own = sources.get(name, ()) if name in needed and name not in terms else ()
            *rare, usual = [code[source] for source in own] or ["None"]
            gradients.append(
                "".join(f"{source} if {source} is not None else " for source in rare) + usual
            )
        route = define("gradients", "results, cotangents", [f"return {listed(gradients)}"])
        return grad_op.wanted(needed), route
