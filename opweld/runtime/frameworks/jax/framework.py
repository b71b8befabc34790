"""What the runtime needs of JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.backend import get_default_device

from ...checking import check_inputs
from ...cuda import driver
from ...meta import Meta
from ...op import Op
from ...plan import Operand, dense
from ...protocol import Framework, Gpu, Handler, Layout, Runner, State, Tensors, foreign_layout
from ...spec import Attributes, Mask, OpSpec
from . import explicit, keys
from .gradients import differentiate
from .primitives import JaxPrimitives
from .staging import stage, varying_alike


class JaxFramework(Framework):
    array_type = jax.Array
    array_name = "a JAX array"
    primitives = JaxPrimitives()
    is_mutable = False

    def place(self, tensor: jax.Array) -> str:
        """JAX moves arrays, or refuses to, by rules of its own."""
        return "a JAX device"

    def handler(self, tensors: Tensors) -> Handler | None:
        if any(map(explicit.is_sharded, tensors)):
            return self._shard
        return self._differentiate if any(self.needs_gradient(tensors)) else None

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        for tensor in tensors:
            is_array = self.owns(tensor)
            key.append(
                (tensor.shape, (), tensor.dtype, 0, jax.typeof(tensor).sharding)
                if is_array
                else foreign_layout(tensor)
            )
        return []

    def is_symbolic(self, tensors: Tensors) -> bool:
        return any(
            type(n) is not int for tensor in tensors if self.owns(tensor) for n in tensor.shape
        )

    def runner(self, op: OpSpec, tensors: Tensors, wanted: Mask) -> Runner:
        assert isinstance(op, Op)
        self._check(op, tensors)

        def run(tensors: Tensors, _: object, attributes: Attributes, state: State) -> list[Any]:
            *arrays, state = varying_alike([*tensors, state])
            return stage(op, arrays, attributes, state, wanted)

        return run

    def _check(self, op: OpSpec, tensors: Tensors) -> None:
        """All that InferMeta does not check."""
        check_inputs(op, self, tensors)
        for name, tensor in zip(op.inputs, tensors, strict=True):
            if explicit.is_sharded(tensor):
                raise ValueError(
                    f"{op.name}: `{name}` is sharded over an explicit mesh axis "
                    f"({jax.typeof(tensor)}). Call the op's own function, or use `jax.shard_map`"
                )

    def needs_gradient(self, tensors: Tensors) -> Mask:
        """Any trace may be differentiated later."""
        return tuple(isinstance(tensor, jax.core.Tracer) for tensor in tensors)

    def _shard(self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any) -> Tensors:
        if op.body:  # Its products are JAX's own, and each of its inner ops comes here.
            return op.run(self, tensors, attributes, generator, op.public)
        return explicit.call(self, op, tensors, attributes, generator)

    def _differentiate(
        self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
    ) -> Tensors:
        if op.gradient is None:
            return op.run(self, tensors, attributes, generator, op.public)
        attributes, draws = op.check_attributes(*attributes)
        self._check(op, tensors)
        if generator is not None:
            self.check_generator(op, generator)
        state = self.random_state(op, generator, tensors) if draws else None
        # This is outside the gradient's rule, so that JAX sums a shared weight's over devices.
        *arrays, state = varying_alike([*tensors, state])
        return differentiate(op, arrays, attributes, state)

    def strides(self, tensor: jax.Array) -> Sequence[int]:
        return ()

    def copy(self, tensor: jax.Array, order: str = "K") -> jax.Array:
        """Nothing can write to a JAX array, so it is its own copy."""
        return tensor

    def check_generator(self, op: OpSpec, generator: object) -> None:
        keys.check(op.name, generator)

    def random_state(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        self.check_generator(op, generator)
        return keys.words_of(generator)

    # These serve `explain`. A call's device is chosen only when it is lowered.

    def device(self, tensor: jax.Array) -> int | None:
        traced = isinstance(tensor, jax.core.Tracer)
        place = get_default_device() if traced else tensor.addressable_shards[0].device
        if place.platform not in ("cpu", "gpu", "cuda"):
            raise TypeError(f"expected an array on a CPU or a GPU, got one on {place}")
        return None if place.platform == "cpu" else place.local_hardware_id

    def gpu(self, index: int) -> Gpu:
        return driver.gpu(index)

    def operand(self, layout: Layout) -> Operand:
        return dense(Meta(layout[0], layout[2]))


FRAMEWORK = JaxFramework()
