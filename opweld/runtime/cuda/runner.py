"""Run a plan: allocate the outputs, pack the parameters, and launch on the caller's stream."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..plan import TensorMap, Unit
from ..planner import Planned
from ..protocol import Framework, Gpu, Grid, Runner, State, Tensor, Tensors
from ..spec import Attributes
from ..straight_line import define, listed
from .parameters import packing_of
from .variant import entry_point, unit_of

_Outputs = tuple[tuple[tuple[int, ...], tuple[int, ...]] | None, ...]
_DTypes = tuple[np.dtype[Any] | None, ...]


class Launches(NamedTuple):
    """A plan with its sizes bound. It is all tuples, so that a family's code can build it."""

    variant: Callable[..., Runner]
    """It holds all that is the same for every size, and takes the other fields."""
    outputs: _Outputs
    """The shape and the strides of each output that is written."""
    grids: tuple[Grid, ...] = ()
    fixed: tuple[bytes, ...] = ()
    scratch_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()
    copies: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The position and the new shape of each input that is copied first."""


class _Call(NamedTuple):
    """Which values change from one call of a variant to the next."""

    inputs: int
    outputs: _DTypes
    floats: tuple[int, ...]
    """The positions of those attributes."""
    draws: bool
    has_scratch: bool
    tensor_maps: tuple[tuple[int, str], ...]
    """Each one's tensor, by its position among the addresses, and that tensor's dtype."""
    copies: bool


def launches_of(planned: Planned, framework: Framework, device: int) -> Launches:
    """This compiles the plan's variant, unless it is loaded or in the cache on disk."""
    op, call, plan, copies = planned
    written = {name: operand for name, operand in call.outputs.items() if name not in plan.omit}
    found = [written.get(name) for name in op.output_names]
    outputs = tuple((output.shape, output.strides) if output else None for output in found)
    dtypes = tuple(output.dtype if output else None for output in found)
    if not plan.launches:
        return Launches(_zeros(framework, device, dtypes), outputs)
    operands, maps = {**call.inputs, **written}, plan.tensor_maps.values()
    changing = _Call(
        len(call.inputs),
        dtypes,
        tuple(op.positions(lambda name, _: name not in call.attributes)),
        call.random,
        bool(plan.scratch_bytes),
        tuple(
            ([*operands].index(tensor_map.tensor), operands[tensor_map.tensor].dtype.name)
            for tensor_map in maps
        ),
        bool(copies),
    )
    format, fixed, sizes = packing_of(planned)
    kernels = (
        unit_of(planned),
        tuple(entry_point(launch.function) for launch in plan.launches),
        sizes,
    )
    return Launches(
        _variant(framework, framework.gpu(device), device, kernels, format, changing),
        outputs,
        tuple((launch.blocks, launch.threads, launch.shared_bytes) for launch in plan.launches),
        fixed,
        plan.scratch_bytes,
        tuple(TensorMap(name, (*a,), (*b,), (*box,), swizzle) for name, a, b, box, swizzle in maps),
        tuple((i, tuple(copies[name])) for i, name in enumerate(op.inputs) if name in copies),
    )


@cache
def _variant(
    framework: Framework,
    gpu: Gpu,
    device: int,
    kernels: tuple[Unit, tuple[str, ...], tuple[int, ...]],
    format: str,
    call: _Call,
) -> Callable[..., Runner]:
    written = [i for i, dtype in enumerate(call.outputs) if dtype is not None]
    addresses = [*(f"input{i}" for i in range(call.inputs)), *(f"address{i}" for i in written)]
    values = [*addresses, *(f"attributes[{i}]" for i in call.floats)]
    values += ["state.seed", "state.offset", "state.pointer"] if call.draws else []
    values += ["address(scratch)"] if call.has_scratch else []
    values += [
        f"encode(maps[{i}], {dtype!r}, {addresses[tensor]})"
        for i, (tensor, dtype) in enumerate(call.tensor_maps)
    ]
    fields = [f"fixed{i}, {value}" for i, value in enumerate(values)] + [f"fixed{len(values)}"]
    outputs = [f"output{i}" if i in written else "None" for i in range(len(call.outputs))]
    run = [
        f"if current_device() != {device}:",
        f"    with framework.on_device({device}):",
        "        return variant(outputs, grids, fixed, scratch_bytes, maps, copies)(",
        "            tensors, addresses, attributes, state)",
    ]
    if call.copies:
        run.append("addresses = framework.describe(tensors := copied(tensors, copies), [])")
    run.append(f"{listed(addresses[: call.inputs])} = addresses")
    run += [
        f"address{i} = address(output{i} := empty(shape{i}, strides{i}, dtype{i}))" for i in written
    ]
    if call.has_scratch:  # Freeing it on return is safe: it is reused only later on this stream.
        run.append("scratch = empty((scratch_bytes,), (1,), byte)")
    run += [
        f"launch(pack({', '.join(fields)}), grids, stream({device}))",
        f"return [{', '.join(outputs)}]",
    ]
    body = [
        *(f"shape{i}, strides{i} = outputs[{i}]" for i in written),
        f"{listed(f'fixed{i}' for i in range(len(fields)))} = fixed",
        "def run(tensors, addresses, attributes, state):",
        *(f"    {line}" for line in run),
        "return run",
    ]
    return define(
        "variant",
        "outputs, grids, fixed, scratch_bytes, maps, copies",
        body,
        **{
            name: getattr(framework, name)
            for name in ("address", "current_device", "empty", "stream")
        },
        **{
            f"dtype{i}": framework.dtype(output)
            for i, output in enumerate(call.outputs)
            if output is not None
        },
        byte=framework.dtype(np.dtype(np.uint8)),
        copied=partial(_copied, framework),
        encode=gpu.tensor_map,
        framework=framework,
        launch=gpu.load(*kernels),
        pack=struct.Struct(format).pack,
    )


def _copied(
    framework: Framework, tensors: Tensors, copies: tuple[tuple[int, tuple[int, ...]], ...]
) -> Tensors:
    found = [*tensors]
    for i, shape in copies:
        found[i] = framework.copy(framework.broadcast(framework.detach(found[i]), shape), "C")
    return found


@cache
def _zeros(framework: Framework, device: int, dtypes: _DTypes) -> Callable[..., Runner]:
    """The variant of a plan that launches nothing."""

    def variant(outputs: _Outputs, *_: object) -> Runner:
        def run(tensors: Tensors, _: object, attributes: Attributes, state: State) -> list[Tensor]:
            with framework.on_device(device):
                return [
                    framework.zeros(*output, framework.dtype(dtype))
                    if output and dtype is not None
                    else None
                    for output, dtype in zip(outputs, dtypes, strict=True)
                ]

        return run

    return variant
