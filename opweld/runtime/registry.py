"""Find an array's framework. Each is imported only when one of its arrays turns up."""

from __future__ import annotations

from functools import lru_cache
from importlib import import_module

from . import dlpack
from .protocol import Framework

BY_TYPE: dict[type, Framework] = {}

_FRAMEWORKS = {
    ("numpy", "ndarray"): "numpy",
    ("cupy", "ndarray"): "cupy",
    ("torch", "Tensor"): "torch",
    ("jaxlib", "ArrayImpl"): "jax",
    ("jax", "Tracer"): "jax",
}
"""Each array class, by its package and its name, to its folder under `frameworks`."""


def find(op: str, name: str, tensor: object) -> Framework:
    """The framework of `tensor`, which is the argument `name` of `op`."""
    kind: type = type(tensor)
    if kind in BY_TYPE:
        return BY_TYPE[kind]
    if folder := _folder_for(kind):
        return BY_TYPE.setdefault(kind, _load(folder))
    if not dlpack.speaks(tensor):
        raise TypeError(
            f"{op}: `{name}` must be a NumPy array, a CuPy array, a torch tensor, a JAX array or "
            f"an array that supports DLPack, got {kind.__name__}"
        )
    # This is not remembered, since arrays of one type may lie in host or in CUDA memory.
    device = dlpack.device_type(tensor)
    if device not in (*dlpack.HOST_DEVICES, *dlpack.CUDA_DEVICES):
        raise TypeError(
            f"{op}: `{name}` must be in host or CUDA memory, got DLPack's device type {device}"
        )
    try:
        return _load("numpy" if device in dlpack.HOST_DEVICES else "cupy")
    except ImportError as error:
        raise ImportError(
            f"{op}: `{name}` is on a GPU, which needs CuPy: install opweld's `cuda13` or "
            f"`cuda12` extra (`opweld doctor` says which). {error}"
        ) from error


def is_other(value: object) -> bool:
    """Whether it is an array of no framework here, and so is read through DLPack."""
    kind: type = type(value)
    return dlpack.speaks(value) and not _folder_for(kind)


@lru_cache(maxsize=256)
def _folder_for(kind: type) -> str | None:
    bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_FRAMEWORKS[base] for base in bases if base in _FRAMEWORKS), None)


def _load(folder: str) -> Framework:
    return import_module(f".frameworks.{folder}.framework", __package__).FRAMEWORK
