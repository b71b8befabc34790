"""Let XLA cut a staged call along its independent axes, where it picks the shardings itself.

XLA asks for each device's program only while it compiles, which is after JAX has listed the
program's callbacks. So a relay takes a place in that list first, and the device's program, once
there is one, is given that same place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import dispatch
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from ... import axes
from .explicit import mesh_axes, ordered_sizes, spec_of
from .staged import Staged

Body = Callable[..., Sequence[Any]]

_local = Primitive("opweld_on_device")
_local.multiple_results = True


class _Relay:
    """One lowering may serve several calls, which XLA may cut differently."""

    def __init__(self, module: Any) -> None:
        self.index = len(module.host_callbacks)
        self.by_shapes: dict[tuple[Any, ...], Any] = {}
        module.add_host_callback(self)

    def __call__(self, context: Any, *buffers: Any) -> Any:
        return self.by_shapes[tuple(tuple(buffer.shape) for buffer in buffers)](context, *buffers)


def ask_for_mesh(primitive: Primitive) -> None:
    """JAX shows its mesh only to the lowerings of the primitives in this private set."""
    getattr(dispatch, "prim_requires_devices_during_lowering", set[Any]()).add(primitive)


def applies(context: mlir.LoweringRuleContext, call: Staged) -> bool:
    """A mask would depend on the cut, which XLA need not make alike for a call and its gradient."""
    mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)
    if mesh is None or mesh.size < 2 or call.draws:
        return False
    return bool(axes.independent_axes(call.op, call.checked))


def lower(body: Body, context: mlir.LoweringRuleContext, operands: Any, call: Staged) -> Any:
    """`body(call, *arrays)` runs a call on one device."""
    relay, op = _Relay(context.module_context), call.op

    def partition(mesh: Any, given: Sequence[Any], results: Any) -> Any:
        specs = {
            name: [
                dict(zip(order, array.sharding.spec, strict=False)).get(at) for at in sorted(order)
            ]
            for (name, order), array in zip(call.orders, given, strict=True)
        }
        sizes = ordered_sizes(mesh, specs)
        found = axes.cuts(op, call.metas, call.attributes, call.wanted, mesh_axes(sizes, specs))
        cuts = dict(zip(sizes, found, strict=True))

        def on_device(*arrays: Any) -> Any:
            shapes = {
                name: tuple(array.shape[order.index(at)] for at in sorted(order))
                for (name, order), array in zip(call.orders, arrays, strict=True)
            }
            for name, meta in call.checked.inputs.items():  # Some have no data.
                spec = spec_of(name, range(meta.ndim), cuts)
                shapes.setdefault(name, NamedSharding(mesh, spec).shard_shape(meta.shape))
            outputs = _local.bind(*arrays, call=call.resized(shapes), relay=relay, body=body)
            summed = (
                [key for key, axis in cuts.items() if axis and name not in axis]
                for name in call.results
            )
            return tuple(
                jax.lax.psum(x, tuple(over)) for x, over in zip(outputs, summed, strict=True)
            )

        inputs, outputs = (
            tuple(NamedSharding(mesh, spec_of(name, order, cuts)) for name, order in tensors)
            for tensors in (call.orders, call.results.items())
        )
        return mesh, on_device, outputs, inputs

    def uncut(*arrays: Any) -> Any:
        return tuple(_local.bind(*arrays, call=call, relay=relay, body=body))

    function: Any = custom_partitioning(uncut)
    function.def_partition(partition, sharding_rule=_rule(call))
    return mlir.lower_fun(function)(context, *operands)


def _rule(call: Staged) -> SdyShardingRule:
    """How shardings spread through the call. Query heads are key heads times one more factor."""
    metas = call.checked.inputs | call.checked.outputs
    tensors = [*call.orders, *call.results.items()]
    factors: dict[tuple[str, int], Any] = {}
    sizes, summed = {}, []
    for index, axis in enumerate(axes.independent_axes(call.op, call.checked)):
        lengths = {
            name: metas[name].shape[at] for name, at in axis.items() if name in dict(tensors)
        }
        if (least := min(lengths.values(), default=0)) < 2:
            continue
        summed += [f"a{index}"] if axis.keys().isdisjoint(call.results) else []
        for name, length in lengths.items():
            factors[name, axis[name]] = f"a{index}"
            if length != least:
                sizes[more := f"a{index}_{length // least}"] = length // least
                factors[name, axis[name]] = CompoundFactor(f"a{index}", more)
    whole = {
        (name, at): f"w{i}_{at}"
        for i, (name, order) in enumerate(tensors)
        for at in order
        if (name, at) not in factors
    }
    mappings = [
        ArrayMapping(*((factors | whole)[name, at] for at in order)) for name, order in tensors
    ]
    inputs = len(call.orders)
    return SdyShardingRule(
        tuple(mappings[:inputs]),
        tuple(mappings[inputs:]),
        reduction_factors=tuple(summed),
        need_replication_factors=tuple(whole.values()),
        **sizes,
    )


def _lower_local(context: Any, *operands: Any, call: Staged, relay: _Relay, body: Body) -> Any:
    callbacks = context.module_context.host_callbacks
    callbacks[:] = [None] * relay.index
    program = jax.make_jaxpr(partial(body, call))(*context.avals_in)
    results = mlir.lower_fun(jaxpr_as_fun(program))(context, *operands)
    for step in program.eqns:
        if "callback" in step.params:
            shapes = tuple(buffer.aval.shape for buffer in (*step.invars, *step.outvars))
            relay.by_shapes[shapes] = callbacks[relay.index]
    return results


_local.def_abstract_eval(
    lambda *_, call, **__: [jax.core.ShapedArray(m.shape, m.dtype) for m in call.result_metas]
)
mlir.register_lowering(_local, _lower_local)
