"""Lay out an op's parameter struct, once, for both its C++ and its Python side."""

from __future__ import annotations

from dataclasses import dataclass

from ...runtime.abi import SLOT_BYTES, Slot
from ..ir.ops import Attribute, Op, Tensor
from ..source.names import camel_case, cpp_name

_NUMBER_TYPES = {"float": "double", "int": "opweld::Index"}


@dataclass(frozen=True)
class Member:
    name: str
    slot: Slot
    cpp_type: str
    comment: str

    @property
    def cpp_name(self) -> str:
        return cpp_name(self.name)


@dataclass(frozen=True)
class Struct:
    """Run-time values are members. Flags and enums are constants of the compiled variant."""

    name: str
    members: tuple[Member, ...]
    sizes: tuple[Member, ...]
    constants: tuple[Attribute, ...]
    random: bool

    @property
    def bytes(self) -> int:
        slots: list[Slot] = [member.slot for member in (*self.members, *self.sizes)]
        slots += ["rng", "frame"] if self.random else ["frame"]
        return sum(SLOT_BYTES[slot] for slot in slots)


def struct_of(op: Op, forward: Op) -> Struct:
    members = [
        _tensor(each, "input") for each in op.inputs if not each.shape_only or each.read_without
    ]
    members += [_tensor(each, "output") for each in op.outputs]
    scalars = [each for each in op.attributes if not each.is_list]
    for each in scalars:
        if each.kind in _NUMBER_TYPES:
            slot: Slot = "float" if each.kind == "float" else "int"
            cpp_type = _NUMBER_TYPES[each.kind]
            if each.optional:
                slot = "optional_float" if slot == "float" else "optional_int"
                cpp_type = f"opweld::Optional<{cpp_type}>"
            members.append(Member(each.name, slot, cpp_type, each.type_text))
    bound = [dim for tensor in forward.inputs for dim in tensor.dims if dim.binds]
    sizes = {dim.size.text: "the product of its axes" if dim.variadic else "" for dim in bound}
    sizes |= {name: value.text for name, value in op.lets}
    return Struct(
        f"{camel_case(op.name)}Params",
        tuple(members),
        tuple(Member(name, "size", "opweld::Size", comment) for name, comment in sizes.items()),
        tuple(each for each in scalars if each.kind in ("bool", "enum")),
        bool(op.random),
    )


def _tensor(tensor: Tensor, slot: Slot) -> Member:
    return Member(tensor.name, slot, f"typename Variant::{cpp_name(tensor.name)}", tensor.type_text)
