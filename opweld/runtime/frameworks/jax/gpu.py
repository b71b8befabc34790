"""Launch a staged call's kernels on XLA's stream, in buffers that XLA allocates."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ... import dlpack, planner
from ...cuda import driver
from ...cuda.runner import launches_of
from ...meta import Meta
from ...plan import VECTOR_BYTES, Operand, dense
from ...protocol import Framework, Gpu
from ...random import DeviceState
from .staged import Staged, from_memory

COMMAND_BUFFERS = "OPWELD_JAX_COMMAND_BUFFERS"
"""Set to 1, it lets XLA record the launches in its CUDA graphs."""


class _Running(threading.local):
    """What XLA lent to this thread's callback."""

    results: Iterator[int]
    stream: int


class Buffers(Framework):
    """To a runner, an array is an address, and to allocate is to take XLA's next result."""

    is_mutable = False

    def __init__(self) -> None:
        self.running = _Running()
        self.address = int
        self.current_device = lambda: driver.cupy().cuda.runtime.getDevice()
        self.empty = lambda *_: next(self.running.results)
        self.stream = lambda index: self.running.stream

    def zeros(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> int:
        """`launch` gives other zeros in place of this result."""
        return next(self.running.results)

    def gpu(self, index: int) -> Gpu:
        return driver.gpu(index)

    def on_device(self, index: int) -> AbstractContextManager[Any]:
        return driver.cupy().cuda.Device(index)


BUFFERS = Buffers()


def launch(staged: Staged, *operands: Any) -> Sequence[Any]:
    op, attributes = staged.op, staged.attributes
    devices = local_devices()
    card = BUFFERS.gpu(devices[0]).device
    inputs = {name: _operand(staged.checked.inputs[name], order) for name, order in staged.orders}
    planned = planner.plan_for(op, inputs, attributes, staged.draws, staged.checked, card)
    plan, copies = planned.plan, planned.copies
    for name in plan.omit:
        if name in staged.results:
            raise staged.left_out(name)
    aliases, unwritten = staged.aliases(planned.aliases), planned.unwritten
    kept = {result: operands[operand] for operand, result in aliases.items()}
    idle = {
        i: kept[i] if i in kept else jnp.zeros(meta.shape, meta.dtype)
        for i, (name, meta) in enumerate(zip(staged.results, staged.result_metas, strict=True))
        if name in unwritten
    }
    if not plan.launches:
        return [*idle.values()]
    arrays = list(operands)
    for i, (name, order) in enumerate(staged.orders):
        if name in copies:
            arrays[i] = jnp.broadcast_to(from_memory(arrays[i], order), copies[name])
    # Loaded now, and on every device, since JAX reuses a lowering for any of them. A load inside
    # the callback could wait for a collective that waits for another device's callback.
    runners = {}
    for index in devices:
        if BUFFERS.gpu(index).device.capability == card.capability:
            variant, *sizes = launches_of(planned._replace(copies={}), BUFFERS, index)
            runners[index] = variant(*sizes)

    def callback(context: Any, results: Sequence[Any], *buffers: Any) -> None:
        index = results[0].__dlpack_device__()[1]
        if index not in runners:
            raise RuntimeError(
                f"{op.name}: was planned for {card.name}, and cannot run on cuda:{index}. "
                "Show JAX one kind of card, with CUDA_VISIBLE_DEVICES"
            )
        # Not `__cuda_array_interface__`, which has no name for bfloat16.
        addresses = [*map(dlpack.address, buffers)]
        if any(address % VECTOR_BYTES for address in addresses):
            raise RuntimeError(f"{op.name}: XLA passed an input that is not aligned to 16 bytes")
        state = DeviceState(addresses.pop(), None) if staged.draws else None
        BUFFERS.running.results = map(dlpack.address, results)
        BUFFERS.running.stream = context.stream
        runners[index]((), addresses, attributes, state)

    scratch = [Meta((plan.scratch_bytes,), np.uint8)] if plan.scratch_bytes else []
    results = buffer_callback(
        callback,
        [*staged.result_metas, *scratch],
        input_output_aliases=aliases,
        command_buffer_compatible=os.environ.get(COMMAND_BUFFERS) == "1",
    )(*arrays)
    return [idle.get(i, results[i]) for i in range(len(staged.results))]


def local_devices() -> list[int]:
    """CUDA's indices of the GPUs that this process's JAX runs on."""
    return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]


def _operand(meta: Meta, order: tuple[int, ...]) -> Operand:
    return dense(meta, tuple(axis - meta.ndim for axis in order))
