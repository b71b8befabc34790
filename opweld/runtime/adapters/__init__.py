"""One adapter for each framework. Each is imported only when one of its arrays turns up."""

from __future__ import annotations

from importlib import import_module

from .base import Adapter

__all__ = ["BY_TYPE", "Adapter", "find"]

BY_TYPE: dict[type, Adapter] = {}

_MODULES = {
    ("numpy", "ndarray"): "numpy",
    ("cupy", "ndarray"): "cupy",
    ("torch", "Tensor"): "torch",
}


def find(op: str, name: str, tensor: object) -> Adapter:
    kind = type(tensor)
    if kind not in BY_TYPE:
        bases = ((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)
        module = next((_MODULES[base] for base in bases if base in _MODULES), None)
        if module is None:
            raise TypeError(
                f"{op}: `{name}` must be a NumPy array, a CuPy array or a torch tensor, "
                f"got {kind.__name__}"
            )
        BY_TYPE[kind] = import_module(f".{module}", __name__).ADAPTER
    return BY_TYPE[kind]
