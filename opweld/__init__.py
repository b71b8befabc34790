"""Declare an operator once in YAML; call it, with gradients, on a CPU or a GPU.

Every name loads on first use, so that the generator still runs when its own output is broken.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_NAMES = {
    "Generator": "runtime.random",
    "Meta": "runtime.meta",
    "RandomState": "runtime.random",
    "explain": "runtime.explain",
    "manual_seed": "runtime.random",
    "register_with_torch": "runtime.integrations",
    "register_with_transformers": "nn",
    "shard": "kernels.ops.sharding",
    "vjp": "runtime.vjp",
}
_GENERATED_MODULES = ("infer_meta", "raw")
_MODULES = (
    "cli",
    "codegen",
    "generated",
    "jax",
    "kernels",
    "nn",
    "primitives",
    "runtime",
    "testing",
)

if TYPE_CHECKING:
    from . import jax as jax
    from . import nn as nn
    from . import primitives as primitives
    from . import testing as testing
    from .generated import infer_meta as infer_meta
    from .generated import raw as raw
    from .generated.api import *  # noqa: F403
    from .kernels.ops.sharding import shard as shard
    from .nn import register_with_transformers as register_with_transformers
    from .runtime.explain import explain as explain
    from .runtime.integrations import register_with_torch as register_with_torch
    from .runtime.meta import Meta as Meta
    from .runtime.random import Generator as Generator
    from .runtime.random import RandomState as RandomState
    from .runtime.random import manual_seed as manual_seed
    from .runtime.vjp import vjp as vjp
else:

    def _public_names() -> list[str]:
        return [*_NAMES, *_GENERATED_MODULES, *import_module(".generated.api", __name__).__all__]

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            value = _public_names()
        elif name in _NAMES:
            value = getattr(import_module(f".{_NAMES[name]}", __name__), name)
        elif name in _GENERATED_MODULES:
            value = import_module(f".generated.{name}", __name__)
        elif name in _MODULES:
            value = import_module(f".{name}", __name__)
        elif not name.startswith("_") and name in _public_names():
            value = getattr(import_module(".generated.api", __name__), name)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted(["__version__", *_public_names()])
