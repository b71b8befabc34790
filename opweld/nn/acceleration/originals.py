"""PyTorch's own functions. A script may put others in their place in `torch.nn.functional`."""

from __future__ import annotations

from typing import Any

from torch.nn import functional

from ...runtime.frameworks.torch.internals import built_in

attention, gelu, linear = built_in.scaled_dot_product_attention, built_in.gelu, built_in.linear


def _written_in_python(name: str) -> Any:
    """None if it has been replaced already. A wrapper can copy a name, but not the globals."""
    found = getattr(functional, name)
    is_own = getattr(found, "__globals__", None) is vars(functional) and found.__name__ == name
    return found if is_own else None


_OWN = {"gelu": gelu, "linear": linear} | {
    name: _written_in_python(name)
    for name in ("cross_entropy", "dropout", "layer_norm", "rms_norm", "silu")
}


def is_in_place(name: str) -> bool:
    return getattr(functional, name) is _OWN[name]
