"""The source of a plan's variant: the translation unit that instantiates its functions."""

from __future__ import annotations

from collections.abc import Iterator

from .. import arguments
from ..abi import INCLUDE, Member, capacity_for
from ..dtype_names import CUDA_TYPES
from ..plan import Call, Plan, Unit, View
from ..planner import Planned
from .parameters import packing_of


def entry_point(function: str) -> str:
    return f"opweld_{function}"


def unit_of(planned: Planned) -> Unit:
    params, call, plan = planned.op.struct, planned.call, planned.plan
    facts = [*plan.declarations, f"static constexpr bool kRandom = {str(call.random).lower()};"]
    for member in params.members:
        if member.slot in ("input", "output"):
            facts.append(f"using {member.cpp_name} = {_tensor_type(member, call, plan)};")
        elif member.slot in ("input_list", "output_list"):
            facts.append(f"using {member.cpp_name} = {_list_type(member, planned)};")
    for name, cpp_name, choices in params.constants:
        value = call.attributes[name]
        facts.append(
            f"static constexpr int {cpp_name} = {-1 if value is None else choices.index(value)};"
        )
    lines = [
        *(["#define OPWELD_IN_PLACE"] if planned.aliases else []),
        *(["#define OPWELD_TABLE", '#include "opweld/table.cuh"'] if plan.table else []),
        '#include "opweld/launch.cuh"',
        f'#include "{params.header}"',
        *(f'#include "{path.name}"' for path in (plan.source, *plan.headers)),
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
    given = parameters
    if plan.table:
        shape = plan.table.capacity, len(plan.table.columns), len(plan.launches)
        given = {f"first_{a}": b for a, b in parameters.items()}
        given["table"] = f"opweld::Table<{', '.join(map(str, shape))}>"
    signature = ", ".join(f"const __grid_constant__ {b} {a}" for a, b in given.items())
    for i, launch in enumerate({launch.function: launch for launch in plan.launches}.values()):
        call_with = list(parameters)[: None if launch.takes_maps else 1 + bool(plan.arguments)]
        lines += [
            'extern "C" __global__ void',
            f"__launch_bounds__({launch.threads}, {launch.blocks_per_multiprocessor})",
            f"{entry_point(launch.function)}({signature}) {{",
            *(_own_parameters(planned, i) if plan.table else ()),
            *(() if launch.waits_itself else ["  opweld::follow_previous_kernel();"]),
            f"  {launch.function}({', '.join(call_with)});",
            "}",
        ]
    folders = (*params.include, *(path.parent for path in (plan.source, *plan.headers)), INCLUDE)
    source = "\n".join(lines) + "\n"
    return Unit(call.op, source, folders, call.device.capability, plan.options, plan.specific)


def _own_parameters(planned: Planned, launch: int) -> Iterator[str]:
    """The lines that turn the parameters of a table's first position into this block's."""
    plan, words = planned.plan, packing_of(planned).sizes[0] // 8
    assert plan.table is not None
    yield "  Params p = first_p;"
    yield from ["  Arguments arguments = first_arguments;"] if plan.arguments else []
    yield f"  const auto& words = table.words[table.enter({launch}, p.frame)];"
    for i, column in enumerate(plan.table.columns):
        own = {"p": [w for w in column if w < words], "arguments": [w - words for w in column]}
        for name, indices in own.items():
            if listed := ", ".join(str(index) for index in indices if index >= 0):
                yield f"  opweld::set_words<{listed}>({name}, words[{i}]);"


def _list_type(member: Member, planned: Planned) -> str:
    if not ((entries := planned.call.lists.get(member.name)) and planned.op.unrolled):
        return "opweld::NoList"
    element = "const " * (member.slot == "input_list") + CUDA_TYPES[entries[0].dtype.name]
    return f"opweld::List<{element}, {capacity_for(planned.op.unrolled.length)}>"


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
