"""One adapter for each framework. Each is imported only when one of its arrays turns up."""

from __future__ import annotations

from functools import lru_cache
from importlib import import_module
from typing import Any

from .. import dlpack
from .base import Adapter

__all__ = ["BY_TYPE", "Adapter", "find", "is_other"]

BY_TYPE: dict[type, Adapter] = {}

_MODULES = {
    ("numpy", "ndarray"): "numpy",
    ("cupy", "ndarray"): "cupy",
    ("torch", "Tensor"): "torch",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jax", "Tracer"): "jax",
}


def find(op: str, name: str, tensor: object) -> Adapter:
    kind: type = type(tensor)
    if kind in BY_TYPE:
        return BY_TYPE[kind]
    if module := _module_for(kind):
        BY_TYPE[kind] = _adapter(module)
        return BY_TYPE[kind]
    if not dlpack.speaks(tensor):
        raise TypeError(
            f"{op}: `{name}` must be a NumPy array, a CuPy array, a torch tensor, a JAX array or "
            f"an array that supports DLPack, got {kind.__name__}"
        )
    # Not remembered, since arrays of one type may lie on either side.
    device = dlpack.device_type(tensor)
    if device not in (*dlpack.HOST_DEVICES, *dlpack.CUDA_DEVICES):
        raise TypeError(
            f"{op}: `{name}` must be in host or CUDA memory, got DLPack's device type {device}"
        )
    try:
        return _adapter("numpy" if device in dlpack.HOST_DEVICES else "cupy")
    except ImportError as error:
        raise ImportError(
            f"{op}: `{name}` is on a GPU, which needs CuPy: install opweld's `cuda13` or "
            f"`cuda12` extra (`opweld doctor` says which). {error}"
        ) from error


def is_other(value: object) -> bool:
    """Whether it is an array that has no adapter, and so is read through DLPack."""
    kind: type = type(value)
    return dlpack.speaks(value) and not _module_for(kind)


@lru_cache(maxsize=256)
def _module_for(kind: Any) -> str | None:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_MODULES[base] for base in bases if base in _MODULES), None)


def _adapter(module: str) -> Adapter:
    return import_module(f".{module}", __name__).ADAPTER
