"""The JAX primitive that every op is staged as, and its rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from ...meta import Meta
from ...op import Op
from ...plan import memory_order
from ...unrolling import declared_name
from . import cpu, gpu, linear, partitioning
from .batching import batch
from .staged import Staged, from_memory, to_memory

BODIES: dict[str, Callable[..., Sequence[Any]]] = {"cpu": cpu.run, "cuda": gpu.launch}

_primitive = Primitive("opweld")
_primitive.multiple_results = True


def stage(
    op: Op,
    tensors: Sequence[Any],
    attributes: Sequence[Any],
    state: Any,
    wanted: tuple[bool, ...],
    layouts: Mapping[str, tuple[int, ...]] | None = None,
    again: Callable[..., list[Any]] | None = None,
) -> list[Any]:
    """Every output, with None for those not wanted. The attributes are already checked.

    An input in `layouts` is handed over in that memory order.
    """
    metas = tuple(
        tensor if isinstance(tensor, Meta | None) else _meta(tensor.shape, tensor.dtype)
        for tensor in tensors
    )
    arrays = {
        name: tensor
        for name, tensor in zip(op.inputs, tensors, strict=True)
        if not isinstance(tensor, Meta | None)
    }
    orders = tuple(
        (name, memory_order(array.ndim, (layouts or {}).get(name, ())))
        for name, array in arrays.items()
    )
    attributes = tuple(attributes)
    staged = _shared(
        Staged(op, metas, orders, attributes, repr(attributes), state is not None, wanted, again)
    )
    if not staged.results:
        return [None] * len(wanted)
    operands = [to_memory(arrays[name], order) for name, order in orders]
    buffers = _primitive.bind(*operands, *([] if state is None else [state]), call=staged)
    found = {
        name: from_memory(buffer, order)
        for (name, order), buffer in zip(staged.results.items(), buffers, strict=True)
    }
    return [found.get(name) for name in op.output_names]


def varying_alike(values: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark each array as differing over every axis that any of them does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(values)
    varying = [None if isinstance(value, Meta | None) else varying_axes(value) for value in values]
    union = frozenset().union(*filter(None, varying))
    return [
        value if axes in (None, union) else jax.lax.pcast(value, tuple(union - axes), to="varying")
        for value, axes in zip(values, varying, strict=True)
    ]


def varying_axes(array: Any) -> Any:
    return jax.typeof(array).manual_axis_type.varying


_meta = lru_cache(maxsize=1024)(Meta)


@lru_cache(maxsize=4096)
def _shared(staged: Staged) -> Staged:
    """The first of equal calls, so that InferMeta runs once for them."""
    return staged


def _types(*operands: Any, call: Staged) -> list[Any]:
    for name, meta in call.checked.outputs.items():
        if jax.dtypes.canonicalize_dtype(meta.dtype) != meta.dtype:
            raise TypeError(
                f"{call.op.name}: `{name}` has dtype {meta.dtype}, which needs `jax_enable_x64`"
            )
    # The results lie on the operands' mesh, and vary over the same axes of it.
    like = next((operand for operand in operands if not operand.sharding.mesh.empty), operands[0])
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(shape=meta.shape, dtype=meta.dtype, weak_type=False, sharding=whole)
        for meta in call.result_metas
    ]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: Staged) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export:
        raise NotImplementedError(
            f"{call.op.name}: `jax.export` cannot serialise the Python callback that runs an op"
        )
    platforms = context.platforms or module.platforms
    if len(platforms) != 1 or platforms[0] not in BODIES:
        raise NotImplementedError(
            f"{call.op.name}: can be compiled for a CPU or a CUDA GPU, "
            f"not for {' and '.join(platforms)}"
        )
    if partitioning.applies(context, call):
        return partitioning.lower(BODIES[platforms[0]], context, operands, call)
    return mlir.lower_fun(partial(BODIES[platforms[0]], call))(context, *operands)


def _bind(operands: Sequence[Any], call: Staged) -> Any:
    return _primitive.bind(*operands, call=_shared(call))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Staged) -> Any:
    op = call.op

    def again(operands: list[Any]) -> list[Any]:
        assert call.again is not None
        pairs = zip(call.orders, operands, strict=False)
        arrays = {name: from_memory(operand, order) for (name, order), operand in pairs}
        tensors, state = (
            [*map(arrays.get, op.inputs, call.metas)],
            operands[-1] if call.draws else None,
        )
        outputs = call.again(op, call.attributes, call.wanted, tensors, state)
        found = dict(zip(op.output_names, outputs, strict=True))
        return [to_memory(found[name], order) for name, order in call.results.items()]

    if call.again:
        return linear.push_forward(again, primals, linear.without_zeros(tangents))
    if op.gradient is None and not op.gradient_of:
        raise NotImplementedError(f"{op.name}: its declaration has no `backward`")
    raise NotImplementedError(f"{op.name}: JAX cannot differentiate `raw` or `opweld.vjp`")


def _drop_unused(used: list[bool], *more: Any) -> tuple[list[bool], Any]:
    """Write no gradient that is not read, and no intermediates if none is."""
    equation = more[-1]  # From JAX 0.12, the live inputs come before it.
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    op, read = call.op, set(compress(call.results, used))
    if op.gradient_of:
        lists = {*map(declared_name, read)}
        wanted = tuple(declared_name(name) in lists for name in op.output_names)
    else:  # Under `jax.checkpoint`, the first pass reads none.
        wanted = op.public if read.isdisjoint(op.intermediate) else call.wanted
    smaller = _shared(replace(call, wanted=wanted))
    outvars = compress(equation.outvars, (name in smaller.results for name in call.results))
    return [True] * len(equation.invars), equation.replace(
        outvars=list(outvars), params={"call": smaller}
    )


_primitive.def_impl(partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_types)
mlir.register_lowering(_primitive, _lower)
partitioning.ask_for_mesh(_primitive)
batching.primitive_batchers[_primitive] = partial(batch, _bind)
ad.primitive_jvps[_primitive] = _jvp
partial_eval.dce_rules[_primitive] = _drop_unused
