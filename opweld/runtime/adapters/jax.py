"""JAX arrays and tracers. A call is staged as one primitive, which XLA runs later."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.backend import get_default_device

from ..meta import Meta
from ..plan import Operand, dense
from ..planner import Runner
from . import jax_keys
from .base import Adapter, foreign_key
from .jax_gradients import differentiate
from .jax_primitive import stage, varying_alike

if TYPE_CHECKING:
    from ..op import Op


class JaxAdapter(Adapter):
    array_type = jax.Array
    array_name = "a JAX array"

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        key += [jax.typeof(each) if self.owns(each) else foreign_key(each) for each in tensors]
        return []

    def runner(
        self,
        op: Op,
        tensors: Sequence[Any],
        attributes: Sequence[Any],
        draws: bool,
        wanted: tuple[bool, ...],
    ) -> Runner:
        self.check_types(op, tensors)

        def run(
            tensors: Sequence[Any], _: list[int], attributes: Sequence[Any], state: Any
        ) -> list[Any]:
            *tensors, state = varying_alike([*tensors, state])
            return stage(op, tensors, attributes, state, wanted)

        return run

    def check_types(self, op: Op, tensors: Sequence[Any]) -> None:
        """All that InferMeta does not check."""
        first = next(name for name, each in zip(op.inputs, tensors, strict=True) if self.owns(each))
        for name, each in zip(op.inputs, tensors, strict=True):
            if each is None or (isinstance(each, Meta) and not op.reads(name, tensors)):
                continue
            if not self.owns(each):
                kind = type(each)
                raise TypeError(
                    f"{op.name}: `{name}` must be {self.array_name}, like `{first}`, "
                    f"got {kind.__module__}.{kind.__name__}"
                )
            try:
                self.meta(each)
            except TypeError as error:
                raise TypeError(f"{op.name}: `{name}`: {error}") from None
            if any(axes is not None for axes in jax.typeof(each).sharding.spec):
                raise ValueError(
                    f"{op.name}: `{name}` is sharded over an explicit mesh axis "
                    f"({jax.typeof(each)}). Call the op inside `jax.shard_map`"
                )

    # Gradients

    def tracks_gradient(self, tensors: Sequence[Any]) -> bool:
        """Any trace may be differentiated later."""
        return any(isinstance(each, jax.core.Tracer) for each in tensors)

    def differentiate(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        if op.gradient is None:
            return op.run(self, tensors, attributes, generator, op.public)[0]
        attributes, draws = op.check_attributes(*attributes)
        self.check_types(op, tensors)
        if generator is not None:
            self.check_generator(op, generator)
        state = self.random_state(op, generator, tensors) if draws else None
        # Outside the gradient's rule, so that JAX sums a shared weight's gradient over devices.
        *tensors, state = varying_alike([*tensors, state])
        return differentiate(op, tensors, attributes, state)

    # Randomness

    def check_generator(self, op: Op, generator: object) -> None:
        jax_keys.check(op.name, generator)

    def random_state(self, op: Op, generator: Any, tensors: Sequence[Any]) -> Any:
        self.check_generator(op, generator)
        return jax_keys.words_of(generator)

    # For `explain`. A call's device is chosen only when it is lowered.

    def device(self, tensor: Any) -> int | None:
        traced = isinstance(tensor, jax.core.Tracer)
        place = get_default_device() if traced else tensor.addressable_shards[0].device
        if place.platform not in ("cpu", "gpu", "cuda"):
            raise TypeError(f"expected an array on a CPU or a GPU, got one on {place}")
        return None if place.platform == "cpu" else place.local_hardware_id

    def operand(self, tensor: Any) -> Operand:
        return dense(Meta(tensor.shape, tensor.dtype))


ADAPTER = JaxAdapter()
