"""What `torch.compile` traces in place of a call.

Dynamo records the call as one node, and reads no more of opweld. The compiler's next stage runs
that node on fake tensors, which turns it into casts, a draw and registered ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from ...op import Op
from ...random import RandomState
from . import fingerprint, internals
from .kernels import with_groups

_CONSTANTS = (bool, int, float, str, torch.dtype, type(None))


def record(op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any) -> Any:
    """`op.call`, in the graph if a graph can hold it."""
    named = [_by_name(attribute) for attribute in attributes]
    if not (_are_tensors(tensors) and _are_constants(named)):
        return _foreign(op, tensors, attributes, generator)
    if op.undecided:
        return _undecided(op, tensors, attributes, generator)
    state = None
    if isinstance(generator, RandomState):
        state = generator.seed, generator.offset
    elif generator is not None:
        return _stateful(op, tensors, attributes, generator)
    return call_op(op.package, op.name, tensors, named, state)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_op(
    package: str,
    name: str,
    tensors: Sequence[Any],
    attributes: Sequence[Any],
    state: tuple[Any, Any] | None,
    digest: str = "",
) -> Any:
    """`digest` is only for the compiler's caches, whose keys must cover all that this node does."""
    op = getattr(import_module(f"{package}.ops"), name)
    generator = RandomState(*map(int, state)) if state else None
    tensors, attributes = tuple(tensors), with_groups(op, _pinned(attributes))
    result = op.call(tensors, attributes, generator)
    if (node := internals.current_dynamo_node()) and node.target is call_op:
        node.update_kwarg("digest", fingerprint.digest(op, tensors, attributes, result))
    return result


internals.mark_cacheable(call_op)


def _by_name(value: Any) -> Any:
    if torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup):
        return value.group_name
    return value


def _pinned(value: Any) -> Any:
    """With `dynamic=True` a float may be symbolic. The graph is specialised on its value."""
    if isinstance(value, tuple | list):
        return tuple(map(_pinned, value))
    if isinstance(value, torch.SymBool):
        return bool(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


def _are_tensors(values: Sequence[Any]) -> bool:
    return all(
        _are_tensors(value)
        if isinstance(value, (tuple, list))
        else value is None or isinstance(value, torch.Tensor)
        for value in values
    )


def _are_constants(values: Sequence[Any]) -> bool:
    return all(
        _are_constants(value) if isinstance(value, (tuple, list)) else isinstance(value, _CONSTANTS)
        for value in values
    )


def _outside(reason: str, method: str = "call") -> Any:
    """A call that breaks the graph and runs eagerly. With `fullgraph=True` it raises `reason`."""

    def call(op: Op, tensors: Sequence[Any], attributes: Sequence[Any], *more: Any) -> Any:
        # A NumPy scalar comes out of a graph as an array.
        scalars = (
            attribute[()] if isinstance(attribute, np.ndarray) else attribute
            for attribute in attributes
        )
        return getattr(op, method)(tensors, tuple(scalars), *more)

    return torch.compiler.disable(call, reason=f"opweld: {reason}")


raw = _outside("the functions in `raw` are not traced; use the op itself", "raw")
_foreign = _outside("a graph holds only torch tensors, and attributes that are Python values")
_undecided = _outside("only the op's body knows if an optional output exists; declare it by `when`")
_stateful = _outside("a graph cannot advance `generator`; leave it out, or pass a RandomState")
