"""A test for one signature, which takes half as long as describing a call and looking it up."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...plan import VECTOR_BYTES
from ...protocol import Guard, Tensors
from ...straight_line import define, listed
from . import internals
from .modes import PLAIN_TYPES


def guard_for(tensors: Tensors) -> Guard | None:
    """It passes tensors that are laid out as these are, under no tracer or mode."""
    if internals.dispatch_mode_count() or internals.is_functorch_active():
        return None
    scope: dict[str, Any] = {
        "deterministic": internals.is_deterministic(),
        "dispatch_mode_count": internals.dispatch_mode_count,
        "is_deterministic": internals.is_deterministic,
        "is_jit_tracing": internals.is_jit_tracing,
        "plain": PLAIN_TYPES,
    }
    tests, pointers, addresses = ["is_deterministic() is deterministic"], [], []
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            tests.append(f"t{i} is c{i}")
            scope[f"c{i}"] = tensor
            continue
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta or not tensor.data_ptr():
            return None
        scope |= {
            f"shape{i}": tensor.shape,
            f"strides{i}": tensor.stride(),
            f"dtype{i}": tensor.dtype,
        }
        tests += [
            f"type(t{i}) in plain and t{i}.shape == shape{i} and t{i}.dtype is dtype{i}",
            f"t{i}.is_contiguous()" if tensor.is_contiguous() else f"t{i}.stride() == strides{i}",
            f"t{i}.get_device() == {tensor.get_device()} and not t{i}.is_neg()",
        ]
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        pointers.append(f"(a{i} := t{i}.data_ptr()) and a{i} % {VECTOR_BYTES} == {misalignment}")
        addresses.append(f"a{i}")
    tests += ["not (is_jit_tracing() or dispatch_mode_count())", *pointers]
    body = [
        f"{listed(f't{i}' for i in range(len(tensors)))} = tensors",
        "try:",
        f"    return {listed(addresses)} if {' and '.join(tests)} else None",
        "except RuntimeError:",  # A tensor has no shape, strides or address.
        "    return None",
    ]
    return define("guard", "tensors", body, **scope)
