"""Run a plan: allocate the outputs, pack the parameters, and launch on the caller's stream."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..plan import TensorMap, Unit
from ..planner import Planned
from ..protocol import Framework, Gpu, Grid, Launcher, State, Tensor, Tensors
from ..random import DeviceState
from ..spec import Attributes
from .parameters import packing_of
from .variant import entry_point, unit_of

_BYTE = np.dtype(np.uint8)


class Variant(NamedTuple):
    """The part of a plan that holds for all sizes."""

    launch: Launcher
    pack: Callable[..., bytes]
    floats: tuple[int, ...]
    """The positions of the attributes that each call packs."""
    encode: Callable[[TensorMap, str, int], bytes]


class Launches(NamedTuple):
    """A plan with its sizes bound. It is all tuples, so that a family's code can build it."""

    device: int
    outputs: tuple[tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]] | None, ...]
    """The shape, strides and dtype of each output that is written."""
    variant: Variant | None = None
    """None if the outputs are zeros."""
    grids: tuple[Grid, ...] = ()
    fixed: tuple[bytes, ...] = ()
    scratch_bytes: int = 0
    tensor_maps: tuple[tuple[TensorMap, str, int], ...] = ()
    """Each with its tensor's dtype, and that tensor's position among the addresses."""
    copies: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """The position and the new shape of each input that is copied first."""


def launches_of(planned: Planned, gpu: Gpu, device: int) -> Launches:
    """This compiles the plan's variant, unless it is loaded or in the cache on disk."""
    op, call, plan, copies = planned
    written = {name: each for name, each in call.outputs.items() if name not in plan.omit}
    outputs = tuple(
        (each.shape, each.strides, each.dtype) if (each := written.get(name)) else None
        for name in op.output_names
    )
    if not plan.launches:
        return Launches(device, outputs)
    format, fixed, sizes = packing_of(planned)
    entry_points = tuple(entry_point(each.function) for each in plan.launches)
    floats = tuple(op.positions(lambda name, _: name not in call.attributes))
    operands = {**call.inputs, **written}
    return Launches(
        device,
        outputs,
        _variant(gpu, unit_of(planned), entry_points, sizes, format, floats),
        tuple((each.blocks, each.threads, each.shared_bytes) for each in plan.launches),
        fixed,
        plan.scratch_bytes,
        tuple(
            (_as_tuples(each), operands[each.tensor].dtype.name, [*operands].index(each.tensor))
            for each in plan.tensor_maps.values()
        ),
        tuple((i, tuple(copies[name])) for i, name in enumerate(op.inputs) if name in copies),
    )


def _as_tuples(description: TensorMap) -> TensorMap:
    tensor, sizes, strides, box, swizzle = description
    return TensorMap(tensor, tuple(sizes), tuple(strides), tuple(box), swizzle)


@cache
def _variant(
    gpu: Gpu,
    unit: Unit,
    entry_points: tuple[str, ...],
    sizes: tuple[int, ...],
    format: str,
    floats: tuple[int, ...],
) -> Variant:
    launch = gpu.load(unit, entry_points, sizes)
    return Variant(launch, struct.Struct(format).pack, floats, gpu.tensor_map)


class KernelRunner:
    __slots__ = ("_allocators", "_fields", "_framework", "_launches", "_scratch")

    def __init__(self, framework: Framework, launches: Launches) -> None:
        self._framework, self._launches = framework, launches
        allocator, zeroed = framework.allocator, launches.variant is None
        self._allocators = [each and allocator(*each, zeroed) for each in launches.outputs]
        size = launches.scratch_bytes
        self._scratch = allocator((size,), (1,), _BYTE, False) if size else None
        self._fields: list[Any] = [None] * (2 * len(launches.fixed) - 1)
        self._fields[::2] = launches.fixed

    def run(
        self, tensors: Tensors, values: list[Any], attributes: Attributes, state: State
    ) -> list[Tensor]:
        """`values` starts as the addresses of the inputs, and gains all else that changes."""
        framework = self._framework
        device, _, variant, grids, _, _, tensor_maps, copies = self._launches
        if framework.current_device() != device:
            with framework.on_device(device):
                return self.run(tensors, values, attributes, state)
        if copies:
            tensors = [*tensors]
            for i, shape in copies:
                tensors[i] = framework.copy(
                    framework.broadcast(framework.detach(tensors[i]), shape), "C"
                )
            values = framework.describe(tensors, [])
        outputs: list[Tensor] = []
        address = framework.address
        for allocate in self._allocators:
            if allocate:
                outputs.append(output := allocate())
                values.append(address(output))
            else:
                outputs.append(None)
        if variant is None:
            return outputs
        launch, pack, floats, encode = variant
        for i in floats:
            values.append(attributes[i])
        if state is not None:
            on_device = type(state) is DeviceState
            values += (0, 0, state.pointer) if on_device else (state.seed, state.offset, 0)
        if self._scratch:
            # Freeing it on return is safe: the allocator reuses it only later on this stream.
            values.append(address(scratch := self._scratch()))  # noqa: F841
        for description, dtype, i in tensor_maps:
            values.append(encode(description, dtype, values[i]))
        fields = self._fields.copy()
        fields[1::2] = values
        launch(pack(*fields), grids, framework.stream(device))
        return outputs
