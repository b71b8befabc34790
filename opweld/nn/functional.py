"""The ops that stand in for functions of `torch.nn.functional`."""

from ..generated.api import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
