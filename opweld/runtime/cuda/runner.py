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
from . import tables
from .parameters import packing_of
from .variant import entry_point, unit_of

_Outputs = tuple[tuple[tuple[int, ...], tuple[int, ...]] | None, ...]
_DTypes = tuple[np.dtype[Any] | None, ...]
_Aliases = tuple[tuple[int, int], ...]
"""The position of each output that is an input's memory, and that input's."""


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
    aliases: _Aliases


def launches_of(planned: Planned, framework: Framework, device: int) -> Launches:
    """This compiles the plan's variant, unless it is loaded or in the cache on disk."""
    op, call, plan, copies, positions = planned
    written = {name: operand for name, operand in call.outputs.items() if name not in plan.omit}
    found = [written.get(name) for name in op.output_names]
    outputs = tuple((output.shape, output.strides) if output else None for output in found)
    dtypes = tuple(output.dtype if output else None for output in found)
    places = {name: i for names in (op.inputs, op.output_names) for i, name in enumerate(names)}
    shared = planned.aliases.items() if framework.is_mutable else ()
    aliases = tuple((places[output], places[name]) for name, output in shared)
    copied = tuple((places[name], tuple(shape)) for name, shape in copies.items())
    if not plan.launches:
        return Launches(_zeros(framework, device, dtypes, aliases), outputs)
    if positions:
        run = _by_tables(planned, framework, device, dict(aliases), copied)
        return Launches(lambda *_: run, outputs)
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
        aliases,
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
        copied,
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
    arrays = {i: f"empty(shape{i}, strides{i}, dtype{i})" for i in written}
    arrays |= {i: f"tensors[{source}]" for i, source in call.aliases}
    run += [f"address{i} = address(output{i} := {array})" for i, array in arrays.items()]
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


def _by_tables(
    planned: Planned,
    framework: Framework,
    device: int,
    aliases: dict[int, int],
    copies: tuple[tuple[int, tuple[int, ...]], ...],
) -> Runner:
    """The runner of a formula over lists."""
    op, call, plan = planned[:3]
    floats = op.positions(lambda name, _: name not in call.attributes)
    names = [*call.inputs, *call.outputs, *([*op.attributes][i] for i in floats)]
    names += [tables.SEED, tables.OFFSET, tables.POINTER, tables.SCRATCH]
    batches = []
    for one, words, sizes in tables.batches(planned):
        entry_points = [entry_point(launch.function) for launch in one.plan.launches]
        launcher = framework.gpu(device).load(unit_of(one), entry_points, sizes)
        grids = [(x.blocks, x.threads, x.shared_bytes) for x in one.plan.launches]
        batches.append((launcher, tables.Packer(words, names), grids))
    idle, empty, zeros, own = planned.unwritten, framework.empty, framework.zeros, framework.dtype
    written = [
        (i, aliases.get(i), zeros if name in idle else empty, x.shape, x.strides, own(x.dtype))
        for i, name in enumerate(op.output_names)
        if (x := call.outputs.get(name))
    ]
    pack = struct.Struct(f"<{len(call.inputs) + len(written)}Q{len(floats)}d4Q").pack
    byte = own(np.dtype(np.uint8))

    def run(tensors: Tensors, addresses: Any, attributes: Attributes, state: State) -> list[Tensor]:
        with framework.on_device(device):
            if copies:
                addresses = framework.describe(tensors := _copied(framework, tensors, copies), [])
            outputs: list[Tensor] = [None] * len(op.output_names)
            for i, source, allocate, shape, strides, dtype in written:
                outputs[i] = allocate(shape, strides, dtype) if source is None else tensors[source]
            scratch = empty((plan.scratch_bytes,), (1,), byte) if plan.scratch_bytes else None
            values = pack(
                *addresses,
                *[framework.address(output) for output in outputs if output is not None],
                *[attributes[i] for i in floats],
                *((state.seed, state.offset, state.pointer) if call.random else (0, 0, 0)),
                0 if scratch is None else framework.address(scratch),
            )
            words, stream = np.frombuffer(values, np.uint64), framework.stream(device)
            for launcher, packer, grids in batches:
                launcher(packer(words), grids, stream)
        return outputs

    return run


def _copied(
    framework: Framework, tensors: Tensors, copies: tuple[tuple[int, tuple[int, ...]], ...]
) -> Tensors:
    found = [*tensors]
    for i, shape in copies:
        found[i] = framework.copy(framework.broadcast(framework.detach(found[i]), shape), "C")
    return found


@cache
def _zeros(
    framework: Framework, device: int, dtypes: _DTypes, aliases: _Aliases
) -> Callable[..., Runner]:
    """The variant of a plan that launches nothing. What it writes in place stays as it is."""
    sources = dict(aliases)

    def variant(outputs: _Outputs, *_: object) -> Runner:
        def run(tensors: Tensors, _: object, attributes: Attributes, state: State) -> list[Tensor]:
            with framework.on_device(device):
                return [
                    tensors[sources[i]]
                    if i in sources
                    else framework.zeros(*output, framework.dtype(dtype))
                    if output and dtype is not None
                    else None
                    for i, (output, dtype) in enumerate(zip(outputs, dtypes, strict=True))
                ]

        return run

    return variant
