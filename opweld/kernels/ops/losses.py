"""The bodies of the losses."""

from __future__ import annotations

import math
from typing import Any

from ...generated.api import cross_entropy_rows, reduce_losses
from ...primitives import Reduction, linear_loss, reshape


def cross_entropy(logits: Any, target: Any, reduction: str, **options: Any) -> Any:
    losses = cross_entropy_rows(logits, target, **options)
    return _reduced(losses, target, reduction, options["ignore_index"])


def linear_cross_entropy(
    x: Any, weight: Any, target: Any, bias: Any, reduction: str, **options: Any
) -> Any:
    inner: Reduction = "none" if reduction == "none" else "sum"
    loss = linear_loss(
        cross_entropy_rows, x, weight, bias, reduction=inner, target=target, **options
    )
    return (
        _reduced(loss, target, reduction, options["ignore_index"]) if reduction == "mean" else loss
    )


def _reduced(losses: Any, target: Any, reduction: Any, ignore_index: int) -> Any:
    if reduction == "none":
        return losses
    losses, target = (reshape(array, (math.prod(array.shape),)) for array in (losses, target))
    return reduce_losses(losses, target, ignore_index=ignore_index, reduction=reduction)
