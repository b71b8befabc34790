"""Hold a call to its declaration: the kind and the device of its arrays, and then InferMeta."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .dtype_names import FLOAT_NAMES
from .meta import Meta
from .protocol import Framework, Tensor, Tensors, type_name
from .rules import Scope
from .spec import Attributes, Mask, OpSpec


class Checked(NamedTuple):
    """A call that has passed InferMeta."""

    outputs: dict[str, Meta]
    symbols: dict[str, Any]
    inputs: dict[str, Meta]
    positions: Sequence[dict[str, Any]] = ()
    """The symbols at each position of its lists."""

    def at(self, op: OpSpec, position: int) -> Checked:
        """One position, as a call to the op that was declared."""
        assert op.unrolled is not None
        outputs = op.unrolled.at_position(self.outputs, op.declared.output_names, position)
        inputs = op.unrolled.at_position(self.inputs, op.declared.inputs, position)
        return Checked(outputs, self.positions[position], inputs)


def check_arrays(
    op: str, framework: Framework, arrays: Iterable[tuple[str, Tensor]], readable: bool = False
) -> dict[str, Meta]:
    """They must be the framework's and on one device. If asked, their data must be readable."""
    metas: dict[str, Meta] = {}
    first = first_place = ""
    for name, array in arrays:
        if not framework.owns(array):
            like = f", like `{first}`" if first else ""
            raise TypeError(
                f"{op}: `{name}` must be {framework.array_name}{like}, got {type_name(array)}"
            )
        try:
            if readable:
                framework.device(array)
            place, metas[name] = framework.place(array), framework.meta(array)
        except TypeError as error:
            raise TypeError(f"{op}: `{name}`: {error}") from None
        first, first_place = first or name, first_place or place
        if place != first_place:
            raise ValueError(
                f"{op}: `{name}` must be on {first_place}, like `{first}`, got {place}"
            )
    return metas


def check_inputs(
    op: OpSpec, framework: Framework, tensors: Tensors, readable: bool = False
) -> list[Meta | None]:
    """`check_arrays` for an op's inputs, of which one whose data is not read may be a `Meta`."""
    given = dict(zip(op.inputs, tensors, strict=True))
    arrays = (
        (name, tensor)
        for name, tensor in given.items()
        if tensor is not None and (not isinstance(tensor, Meta) or op.reads(name, tensors))
    )
    return [*(given | check_arrays(op.name, framework, arrays, readable)).values()]


def infer(
    op: OpSpec,
    metas: Sequence[Meta | None],
    attributes: Attributes,
    wanted: Mask,
    scope: Scope | None = None,
) -> Checked:
    with scope or Scope() as scope:
        inferred = op.infer_meta(**op.arguments(metas, attributes))
    if op.unrolled:
        inferred = [*map(op.returned("infer_meta", inferred).get, op.output_names)]
    for i, o in op.aliased:
        if metas[i] != inferred[o]:
            raise ValueError(
                f"{op.name}: `{op.output_names[o]}` is written into `{[*op.inputs][i]}`, which is "
                f"{metas[i]}, but its `infer_meta` gives {inferred[o]}"
            )
    outputs = {
        name: meta
        for name, meta, keep in zip(op.output_names, inferred, wanted, strict=True)
        # An input may be boolean or float, as a mask is. Only a float has a gradient.
        if keep and meta and (name not in op.gradient_of or meta.dtype.name in FLOAT_NAMES)
    }
    inputs = {name: meta for name, meta in zip(op.inputs, metas, strict=True) if meta}
    return Checked(outputs, scope.symbols, inputs, scope.positions)
