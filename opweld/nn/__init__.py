"""PyTorch modules over the built-in ops. They load on first use, as they import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import functional

_MODULES = {
    "FusedBiasDropoutResidualLayerNorm": ".blocks",
    "FusedFeedForward": ".blocks",
    "FusedMultiHeadAttention": ".blocks",
    "FusedTransformerEncoderLayer": ".encoder",
    "accelerate": ".acceleration",
    "attn_processor": ".acceleration",
    "changes": ".acceleration",
}
__all__ = [
    "FusedBiasDropoutResidualLayerNorm",
    "FusedFeedForward",
    "FusedMultiHeadAttention",
    "FusedTransformerEncoderLayer",
    "accelerate",
    "attn_processor",
    "changes",
    "functional",
]


def register_with_transformers() -> None:
    """Let Hugging Face models take `attn_implementation="opweld"`."""
    from .huggingface import register

    register()


if TYPE_CHECKING:
    from .acceleration import accelerate, attn_processor, changes
    from .blocks import FusedBiasDropoutResidualLayerNorm, FusedFeedForward, FusedMultiHeadAttention
    from .encoder import FusedTransformerEncoderLayer
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
