"""From a plan to what the GPU needs: the source of its variant, and its packed parameters."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import arguments
from ..abi import SLOT_BYTES, Member, Struct, pack_row_layout, pack_size
from ..dtype_names import CUDA_TYPES
from ..plan import Call, Operand, Plan, View
from .nvrtc import Unit

_PACKAGE = Path(__file__).parents[2]
_INCLUDE_FOLDERS = (_PACKAGE / "runtime" / "include", _PACKAGE / "kernels" / "include")


def entry_point(function: str) -> str:
    return f"opweld_{function}"


def unit_of(params: Struct, generated: Path, call: Call, plan: Plan) -> Unit:
    """The translation unit that instantiates the plan's functions for this call's variant."""
    facts = [*plan.declarations, f"static constexpr bool kRandom = {str(call.random).lower()};"]
    for member in params.members:
        if member.slot in ("input", "output"):
            facts.append(f"using {member.cpp_name} = {_tensor_type(member, call, plan)};")
    for name, cpp_name, choices in params.constants:
        value = call.attributes[name]
        facts.append(
            f"static constexpr int {cpp_name} = {-1 if value is None else choices.index(value)};"
        )
    lines = [
        f'#include "{params.header}"',
        f'#include "{plan.source.name}"',
        "struct Variant {",
        *(f"  {fact}" for fact in facts),
        "};",
        f"using Params = {params.name}<Variant>;",
        "static_assert(sizeof(Params) == Params::kBytes);",
    ]
    parameters = {"p": "Params"}
    if plan.arguments:
        lines += ["struct Arguments {", *arguments.declare(plan.arguments), "};"]
        parameters["arguments"] = "Arguments"
    if plan.tensor_maps:
        members = (f"  opweld::TensorMap {name};" for name in plan.tensor_maps)
        lines += ["struct TensorMaps {", *members, "};"]
        parameters["maps"] = "TensorMaps"
    signature = ", ".join(f"const __grid_constant__ {b} {a}" for a, b in parameters.items())
    for launch in {launch.function: launch for launch in plan.launches}.values():
        call_with = list(parameters)[: None if launch.takes_maps else 1 + bool(plan.arguments)]
        lines += [
            'extern "C" __global__ void',
            f"__launch_bounds__({launch.threads}, {launch.blocks_per_multiprocessor})",
            f"{entry_point(launch.function)}({signature}) {{",
            f"  {launch.function}({', '.join(call_with)});",
            "}",
        ]
    folders = (plan.source.parent, generated / "include", *_INCLUDE_FOLDERS)
    source = "\n".join(lines) + "\n"
    return Unit(call.op, source, folders, call.device.capability, plan.options, plan.specific)


def _tensor_type(member: Member, call: Call, plan: Plan) -> str:
    operand = (call.inputs if member.slot == "input" else call.outputs).get(member.name)
    if operand is None or member.name in plan.omit:
        return "opweld::NoInput" if member.slot == "input" else "opweld::NoOutput"
    element = CUDA_TYPES[operand.dtype.name]
    if member.slot == "output":
        return f"opweld::Output<{element}>"
    view = plan.views.get(member.name, View("strided", (), 1, flat=True))
    access = f"opweld::Access::k{view.access.title()}"
    return f"opweld::Input<{element}, {access}, {str(view.flat).lower()}>"


class Packer(NamedTuple):
    """Packs a struct from fixed bytes and the values that change from call to call.

    Those are, in order: the addresses of the inputs and the outputs, the plain floats, the random
    state as (seed, offset, address) if the call draws, and the scratch address if there is one.
    """

    format: struct.Struct
    template: list[Any]
    """Fixed bytes at the even positions; the changing values go between them."""


def packer_of(params: Struct, call: Call, plan: Plan) -> Packer:
    fixed = [b""]
    codes = []
    for member in params.members:
        for piece in _pieces(member, call, plan):
            if isinstance(piece, bytes):
                fixed[-1] += piece
            else:
                codes.append(piece)
                fixed.append(b"")
    layout = "".join(
        f"{len(piece)}s{code}" for piece, code in zip(fixed, [*codes, ""], strict=True)
    )
    template: list[Any] = [None] * (2 * len(fixed) - 1)
    template[::2] = fixed
    return Packer(struct.Struct(f"<{layout}"), template)


def _pieces(member: Member, call: Call, plan: Plan) -> Iterator[bytes | str]:
    """A member as fixed bytes, and a `struct` code for each value that changes."""
    name, _, slot = member
    value = call.attributes.get(name)
    match slot:
        case "input" if name in call.inputs:
            yield "Q"
            yield _pack_view(call.inputs[name], plan.views.get(name))
        case "output" if name in call.outputs and name not in plan.omit:
            yield "Q"
        case "float":
            yield "d" if value is None else struct.pack("<d", value)
        case "int":
            yield struct.pack("<q", value)
        case "optional_float" | "optional_int":
            yield struct.pack(
                "<dq" if slot == "optional_float" else "<qq", value or 0, value is not None
            )
        case "size":
            size = call.symbols.get(name, 0)
            yield pack_size(math.prod(size) if isinstance(size, tuple) else size)
        case "rng" if call.random:
            yield from "QQQ"
        case "frame":
            yield "Q" if plan.scratch_bytes else bytes(8)
            yield struct.pack(
                "<4q", plan.rows, plan.width, plan.launches[0].blocks, plan.scratch_bytes
            )
        case _:
            yield bytes(SLOT_BYTES[slot])


def _pack_view(operand: Operand, view: View | None) -> bytes:
    if view is None:
        return bytes(SLOT_BYTES["input"] - 8)
    reach = 1 + sum(
        (size - 1) * max(stride, 0)
        for size, stride in zip(operand.shape, operand.strides, strict=True)
    )
    return pack_row_layout(view.row_axes, reach, view.column_stride)
