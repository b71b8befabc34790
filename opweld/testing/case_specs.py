"""A call, described by the choices that the declaration leaves open."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..codegen.ir.ops import Attribute, Expr, Op
from ..runtime.abi import AUTO, BACKEND
from ..runtime.checking import infer
from ..runtime.dtype_names import DTYPE_NAMES, FLOAT8_NAMES, FLOAT_NAMES
from ..runtime.meta import Meta
from .libraries import Subject
from .shapes import Shapes, free_lets
from .tensors import Layout, is_float, tensor
from .values import Range, allowed_ranges


@dataclass(frozen=True)
class CaseSpec:
    subject: Subject
    values: Mapping[str, Any]
    """The attributes, the sizes, and each dtype symbol's choice."""
    absent: frozenset[str] = frozenset()
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    collapsed: Mapping[str, int] = field(default_factory=dict)
    """For an input that broadcasts, a bit for each axis of size 1. Odd drops those in front."""
    positive: bool = False
    seed: int = 0
    further: tuple[Mapping[str, Any], ...] = ()
    """For each position of its lists after the first, the `values` that differ there."""

    def with_value(self, name: str, value: Any) -> CaseSpec:
        return replace(self, values={**self.values, name: value})

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            attribute.name: self.values[attribute.name] for attribute in self.subject.op.attributes
        }

    @cached_property
    def metas(self) -> dict[str, Meta]:
        """The inputs that are present, with the first tensor of each list."""
        shapes = Shapes(self.subject.op, self.subject.free_lets, self.values, self.absent)
        metas = shapes.metas()
        for declared in self.subject.op.inputs:
            if declared.name in metas and (bits := self.collapsed.get(declared.name)):
                axes = [
                    None if broadcasts and bits >> i & 2 else size
                    for i, (size, broadcasts) in enumerate(shapes.axes(declared))
                ]
                while bits & 1 and axes and axes[0] is None:
                    del axes[0]
                shape = [1 if size is None else size for size in axes]
                metas[declared.name] = Meta(shape, metas[declared.name].dtype)
        return metas

    @cached_property
    def ranges(self) -> dict[str, list[Range]]:
        """What the inputs that declare their `values` may hold."""
        shapes = Shapes(self.subject.op, self.subject.free_lets, self.values, self.absent)
        try:
            return {
                declared.name: allowed_ranges(declared, self.metas[declared.name].dtype, shapes)
                for declared in self.subject.op.inputs
                if declared.values and declared.name in self.metas
            }
        except ArithmeticError as error:
            raise ValueError(f"{self.subject.op.name}: `values` has no value: {error}") from None

    def elements(self) -> int:
        """The size of the largest tensor. Raises whatever InferMeta has against the call."""
        op, inputs = self.flat()
        attributes, _ = op.check_attributes(*self.attributes.values())
        checked = infer(op, inputs, attributes, op.everything)
        for spec in self._positions:
            spec._check_values()
            if any(
                spec.ranges[name] != own for name, own in self.ranges.items() if name in op.inputs
            ):
                raise ValueError(f"{op.name}: the `values` of an input differ between positions")
        return max(math.prod(meta.shape) for meta in (checked.inputs | checked.outputs).values())

    def _check_values(self) -> None:
        op = self.subject.op
        for name, ranges in self.ranges.items():
            if not ranges and math.prod(self.metas[name].shape):
                raise ValueError(f"{op.name}: `values` allows nothing for `{name}` in this call")
        for name in (t.name for t in op.inputs if t.is_distinct and t.name in self.metas):
            ranges = self.ranges.get(name) or [(0, self._distribution(name).get("below", 0) - 1)]
            if sum(high - low + 1 for low, high in ranges) < math.prod(self.metas[name].shape):
                raise ValueError(f"{op.name}: `{name}` has too few values to be `distinct`")

    def flat(self) -> tuple[Any, Sequence[Meta | None]]:
        """The op that takes the call's inputs one by one, and those."""
        op = vars(self.subject.function)["op"]
        given: dict[str, Any] = dict(self.metas)
        for name in given.keys() & op.lists:
            given[name] = [spec.metas[name] for spec in self._positions]
        return op.flatten([*map(given.get, op.inputs)], [*self.attributes.values()])

    @cached_property
    def _positions(self) -> list[CaseSpec]:
        others = (
            replace(self, values={**self.values, **changed}, seed=self.seed + 31 * i, further=())
            for i, changed in enumerate(self.further, 1)
        )
        return [self, *others]

    def tensors(self, make: Callable[..., Any]) -> dict[str, Any]:
        """Each input that is present, from its `Meta` and the keywords of `tensor`."""
        lists = self.subject.op.lists
        found = {name: make(meta, **options) for name, meta, options in self._tensors()}
        found |= {name: [found[name]] for name in found.keys() & lists}
        for spec in self._positions[1:]:
            for name, meta, options in spec._tensors():
                if name in lists:
                    found[name].append(make(meta, **options))
        return found

    def arguments(self, *, data: bool = True) -> dict[str, Any]:
        """The call's arguments, with NumPy arrays or else `Meta`s."""
        if data:
            tensors = self.tensors(lambda meta, **more: tensor(meta.shape, meta.dtype, **more))
        else:
            tensors = self.tensors(lambda meta, **_: meta)
        return {**dict.fromkeys(self.absent), **tensors, **self.attributes}

    def code(self) -> str:
        """A program that checks this call."""
        op = self.subject.op
        texts = {name: _format(value) for name, value in self.attributes.items()}
        for name, code in self.tensors(_code).items():
            texts[name] = f"[{', '.join(code)}]" if name in op.lists else code
        return "\n".join(
            [
                "import opweld",
                f"from {self.subject.function.__module__} import {op.name}",
                "",
                "opweld.testing.check_call(",
                f"    {op.name},",
                *(f"    {arg.name}={texts.get(arg.name)}," for arg in op.args),
                ")",
            ]
        )

    def _content(self, name: str) -> dict[str, Any]:
        """The arguments of `tensor` that say what an input holds."""
        declared = next(tensor for tensor in self.subject.op.inputs if tensor.name == name)
        flags = {"is_sorted": declared.is_sorted, "is_distinct": declared.is_distinct}
        return self._distribution(name) | {key: True for key, holds in flags.items() if holds}

    def _distribution(self, name: str) -> dict[str, Any]:
        meta = self.metas[name]
        if self.ranges.get(name):
            return {"within": self.ranges[name]}
        if meta.dtype.kind in "iu":  # These can index any axis of any floating-point input.
            sizes = [
                size for other in filter(is_float, self.metas.values()) for size in other.shape
            ]
            return {"below": max(1, min(sizes, default=4))}
        return {"positive": True} if self.positive and is_float(meta) else {}

    def _tensors(self) -> Iterator[tuple[str, Meta, dict[str, Any]]]:
        for i, (name, meta) in enumerate(self.metas.items()):
            options: dict[str, Any] = {"seed": self.seed + i}
            if (layout := self.layouts.get(name, "contiguous")) != "contiguous":
                options["layout"] = layout
            yield name, meta, options | self._content(name)


def size_symbols(op: Op) -> dict[str, bool]:
    """The sizes that a call chooses, each to whether it stands for any number of axes."""
    dims = [dim for tensor in op.inputs for dim in tensor.dims if dim.binds]
    return {dim.size.text: dim.variadic for dim in dims} | dict.fromkeys(free_lets(op), False)


def width_symbols(op: Op) -> set[str]:
    """The symbols that set the last axis of the inputs that bind them, and no other axis."""
    last = {
        dim.size.text: False for tensor in op.inputs for dim in tensor.dims[:-1] if not dim.variadic
    }
    last |= {
        tensor.dims[-1].size.text: False for tensor in op.inputs if tensor.is_sorted and tensor.dims
    }
    for declared in sorted(op.inputs, key=lambda declared: declared.optional):
        for dim in declared.dims:
            if dim.binds:
                last.setdefault(dim.size.text, dim is declared.dims[-1])
    return {name for name, is_last in last.items() if is_last}


def attribute_values(attribute: Attribute) -> list[Any]:
    """Values to try, the default first. Floats keep the default's sign."""
    default = attribute.default
    sign = -1 if isinstance(default, float) and default < 0 else 1
    by_kind: dict[str, list[Any]] = {
        "bool": [False, True],
        "dtype": list(FLOAT_NAMES),
        "enum": list(attribute.choices),
        "float": [sign * size for size in (0.3, 0.75, 1.5)],
        "group": [],
        "int": [1, 2, 3, 0, -1, -2],
        "str": [] if attribute.has_default and not attribute.is_list else [""],
    }
    others = by_kind[attribute.kind]
    if attribute.name == BACKEND and AUTO in others:
        return [AUTO]  # Any other may refuse the call. `checks` tries each that serves.
    if attribute.is_list:
        others = [tuple(others[start:stop]) for start, stop in ((0, 2), (1, 2), (0, 3))]
    return list(dict.fromkeys([default, *others] if attribute.has_default else others))


def rules_on(attribute: Attribute, op: Op) -> list[Expr]:
    return [each.rule for each in op.requirements if attribute.name in each.rule.names]


def other_dtypes(attribute: Attribute, op: Op) -> list[str]:
    """Beside the floats, those that a rule names, and some that any formula can store."""
    if attribute.kind != "dtype" or attribute.is_list:
        return []
    named = {word for rule in rules_on(attribute, op) for word in rule.words}
    named |= {"int8", *FLOAT8_NAMES} if op.formula else set()
    return [name for name in DTYPE_NAMES if name in named and name not in FLOAT_NAMES]


def _code(meta: Meta, **options: Any) -> str:
    more = "".join(f", {key}={value!r}" for key, value in options.items())
    return f"opweld.testing.tensor({meta.shape}, {meta.dtype.name!r}{more})"


def _format(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format, value))}]"
    return (
        f"float('{value}')"
        if isinstance(value, float) and not math.isfinite(value)
        else repr(value)
    )
