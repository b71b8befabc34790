"""An op's signature in the dispatcher's schema language, and its arguments in that order."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...meta import Meta
from ...op import Op
from ...spec import AttributeType, OpSpec

_TYPES = {
    "bool": "bool",
    "int": "SymInt",
    "float": "float",
    "str": "str",
    "enum": "str",
    "dtype": "ScalarType",
    "group": "str",
}
_REQUIRED = inspect.Parameter.empty


class Operands(NamedTuple):
    """One call, sorted as the runtime takes it."""

    op: Op
    """The one that takes the tensors of any lists one by one."""
    tensors: Sequence[Any]
    attributes: Sequence[Any]
    state: torch.Tensor | None = None
    wanted: Sequence[bool] | None = None
    """Which outputs of a gradient op to compute. By default, all."""


class _Argument(NamedTuple):
    type: str
    default: Any = _REQUIRED


def can_be_mutable(op: OpSpec) -> bool:
    """Functionalisation takes an op that writes only if each of its other results is a tensor."""
    others = {*op.output_names} - {*op.inplace.values(), *op.intermediate}
    return others.isdisjoint((*op.optional, *op.conditional, *op.lists))


class Schema:
    """The op's own arguments, in their declared order and all positional, and then what it adds.

    An input that only lends its shape becomes `<name>_shape` and `<name>_dtype`, so that a graph
    does not keep it alive. A random op ends in `random_state`, and a gradient op in `output_mask`.
    An absent list is an empty one.
    """

    def __init__(self, op: Op) -> None:
        self._op = op
        parameters = inspect.signature(op.infer_meta).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._arguments: dict[str, _Argument] = {}
        self._lent: dict[str, tuple[str, str]] = {}
        for name, default in self._defaults.items():
            if name in op.attributes:
                self._arguments[name] = _attribute(op.attributes[name], default)
            elif name in op.inputs:
                self._add_input(name, default)
        self._state = self._add("random_state", "Tensor?") if op.random else None
        self._mask = self._add("output_mask", "bool[]?") if op.gradient_of else None
        self.names = tuple(self._arguments)

    def _add_input(self, name: str, default: Any) -> None:
        op, kind = self._op, "Tensor"
        if op.writes and name in op.inplace:
            kind += f"(a{[*op.inplace].index(name)}!)"
        if name in op.lists:
            self._arguments[name] = _Argument(f"{kind}[]")
            return
        if op.shape_only.get(name, name):
            if name in op.optional or name in op.shape_only or default is None:
                self._arguments[name] = _Argument(f"{kind}?", None)
            else:
                self._arguments[name] = _Argument(kind)
        if name in op.shape_only:
            shape = self._add(f"{name}_shape", "SymInt[]?")
            self._lent[name] = shape, self._add(f"{name}_dtype", "ScalarType?")

    def _add(self, name: str, kind: str) -> str:
        op = self._op
        while name in (*op.inputs, *op.attributes, *op.output_names, *self._arguments):
            name += "_"
        self._arguments[name] = _Argument(kind, None)
        return name

    def text(self, name: str, outputs: Sequence[str]) -> str:
        arguments: list[str] = []
        trailing = True  # Only the last arguments may have defaults.
        for argument, (kind, default) in reversed(self._arguments.items()):
            trailing = trailing and default is not _REQUIRED
            arguments.insert(
                0, f"{kind} {argument}={default!r}" if trailing else f"{kind} {argument}"
            )
        maybe = (*self._op.optional, *self._op.conditional)
        returns = [
            "Tensor[]" if output in self._op.lists else "Tensor?" if output in maybe else "Tensor"
            for output in outputs
        ]
        return f"{name}({', '.join(arguments)}) -> ({', '.join(returns)})"

    def pack(self, call: Operands) -> list[Any]:
        op = self._op
        values: dict[str | None, Any] = {self._state: call.state, self._mask: call.wanted}
        kinds = (declared.kind for declared in op.attributes.values())
        attributes = [*map(_to_torch, call.attributes, kinds)]
        values.update(call.op.arguments(call.tensors, attributes).items())
        for name in op.inputs:
            if isinstance(tensor := values.pop(name), Meta):
                shape, dtype = self._lent[name]
                values |= {shape: tensor.shape, dtype: _to_torch(tensor.dtype)}
            elif name in op.lists:
                values[name] = [_as_tensor(item, call.tensors) for item in tensor or ()]
            else:
                values[name] = tensor
        return [values.get(name) for name in self.names]

    def complete(self, args: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out the last arguments where they equal their defaults."""
        return [*args, *(self._arguments[name].default for name in self.names[len(args) :])]

    def unpack(self, args: Sequence[Any]) -> Operands:
        values: dict[str | None, Any] = dict(zip(self.names, self.complete(args), strict=True))
        for name, (shape, dtype) in self._lent.items():
            if values[shape] is not None:
                if values[dtype] is None:
                    raise TypeError(f"{self._op.name}: `{shape}` needs `{dtype}`")
                values[name] = Meta(values[shape], values[dtype])
        op = self._op
        for name in (name for name in op.lists if name in op.inputs and not values[name]):
            values[name] = None if name in (*op.optional, *op.conditional) else []
        attributes = [
            self._defaults[name] if values[name] is None else values[name] for name in op.attributes
        ]
        op, tensors = op.flatten([values.get(name) for name in op.inputs], attributes)
        if op.lists:
            tensors = [
                Meta(x.shape, x.dtype) if x is not None and not op.reads(name, tensors) else x
                for name, x in zip(op.inputs, tensors, strict=True)
            ]
        return Operands(op, tensors, attributes, values.get(self._state), values.get(self._mask))


def _as_tensor(entry: Any, tensors: Sequence[Any]) -> torch.Tensor:
    """In a list, a tensor of one element lends its shape in place of a `Meta`."""
    if not isinstance(entry, Meta):
        return entry
    like = next(tensor for tensor in tensors if isinstance(tensor, torch.Tensor))
    return like.new_zeros((), dtype=_to_torch(entry.dtype)).expand(entry.shape)


def _attribute(declared: AttributeType, default: Any) -> _Argument:
    kind, is_list, optional = declared
    type_name = f"{_TYPES[kind]}[]" if is_list else _TYPES[kind]
    if default is _REQUIRED:
        return _Argument(type_name)
    is_simple = kind in ("bool", "int", "enum", "float") and not (is_list or optional)
    if is_simple and (kind != "float" or math.isfinite(default)):
        return _Argument(type_name, default)
    # A schema cannot spell every default, such as -inf. None then stands for it.
    return _Argument(f"{type_name}?", None)


def _to_torch(value: Any, kind: str = "dtype") -> Any:
    if isinstance(value, tuple | list):
        return [_to_torch(item, kind) for item in value]
    is_named = kind == "dtype" and isinstance(value, np.dtype | str)
    return getattr(torch, str(value)) if is_named else value
