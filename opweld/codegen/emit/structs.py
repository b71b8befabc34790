"""Lay out an op's parameter struct, once, for both its C++ and its Python side."""

from __future__ import annotations

from dataclasses import dataclass

from ...runtime.abi import SLOT_BYTES, Slot
from ..ir.lists import at_position, shared_part
from ..ir.ops import Attribute, Op, Tensor
from ..source.names import camel_case, cpp_name

_NUMBER_TYPES = {"float": "double", "int": "opweld::Index"}


@dataclass(frozen=True)
class CppMember:
    name: str
    slot: Slot
    cpp_type: str
    comment: str

    @property
    def cpp_name(self) -> str:
        return cpp_name(self.name)


@dataclass(frozen=True)
class CppStruct:
    """Run-time values are members. Flags and enums are constants of the compiled variant."""

    name: str
    members: tuple[CppMember, ...]
    sizes: tuple[CppMember, ...]
    constants: tuple[Attribute, ...]
    random: bool

    @property
    def bytes(self) -> str:
        """Its size, in C++. That of a list depends on the variant."""
        slots: list[Slot] = [member.slot for member in (*self.members, *self.sizes)]
        slots += ["rng", "frame"] if self.random else ["frame"]
        lists = (f"sizeof({m.cpp_type})" for m in self.members if m.slot not in SLOT_BYTES)
        return " + ".join([str(sum(SLOT_BYTES.get(slot, 0) for slot in slots)), *lists])


def struct_of(op: Op, forward: Op) -> CppStruct:
    if op.formula:  # Its kernel sees one position of the lists.
        op, forward = at_position(op), at_position(forward)
    members = [
        _tensor(tensor, "input_list" if tensor.is_list else "input")
        for tensor in op.inputs
        if not tensor.shape_only or tensor.read_without
    ]
    members += [_tensor(out, "output_list" if out.is_list else "output") for out in op.outputs]
    scalars = [attribute for attribute in op.attributes if not attribute.is_list]
    for scalar in scalars:
        if scalar.kind in _NUMBER_TYPES:
            slot: Slot = "float" if scalar.kind == "float" else "int"
            cpp_type = _NUMBER_TYPES[scalar.kind]
            if scalar.optional:
                slot = "optional_float" if slot == "float" else "optional_int"
                cpp_type = f"opweld::Optional<{cpp_type}>"
            members.append(CppMember(scalar.name, slot, cpp_type, scalar.type_text))
    shared = shared_part(forward)
    bound = [dim for tensor in shared.inputs for dim in tensor.dims if dim.binds]
    sizes = {dim.size.text: "the product of its axes" if dim.variadic else "" for dim in bound}
    sizes |= {name: value.text for name, value in shared.lets}
    return CppStruct(
        f"{camel_case(op.name)}Params",
        tuple(members),
        tuple(CppMember(name, "size", "opweld::Size", comment) for name, comment in sizes.items()),
        tuple(scalar for scalar in scalars if scalar.kind in ("bool", "enum")),
        bool(op.random),
    )


def _tensor(tensor: Tensor, slot: Slot) -> CppMember:
    return CppMember(
        tensor.name, slot, f"typename Variant::{cpp_name(tensor.name)}", tensor.type_text
    )
