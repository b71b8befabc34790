"""The arithmetic of the twins, in functions that NumPy, PyTorch and JAX all have."""

from __future__ import annotations

import math
from typing import Any

from ...runtime import registry
from ...runtime.meta import acc, as_dtype


class Arithmetic:
    """It is in float32, or in float64 if `like` is."""

    def __init__(self, like: Any) -> None:
        self.arrays = registry.find("twin", "like", like).primitives
        self.xp, self.dtype = self.arrays.namespace, acc(like.dtype)

    def wide(self, x: Any, absent: Any = None) -> Any:
        return absent if x is None else self.arrays.cast(x, self.dtype)

    def rounded(self, x: Any, like: Any) -> Any:
        return self.arrays.cast(x, as_dtype(like.dtype))

    def moved(self, x: Any, source: int, destination: int) -> Any:
        """This is `moveaxis`, which `torch.vmap` has no rule for."""
        axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
        axes.insert(destination % x.ndim, source % x.ndim)
        return self.arrays.permute(x, tuple(axes))

    def softmax(self, scores: Any, visible: Any) -> tuple[Any, Any]:
        """The weights and the logsumexp of each row. What is hidden reaches no derivative."""
        xp, visible = self.xp, visible & (scores != -math.inf)
        if not scores.shape[-1]:
            return scores, scores.sum(-1) - math.inf
        top = xp.amax(xp.where(visible, scores, -math.inf), axis=-1, keepdims=True)
        top = xp.where(top == -math.inf, 0, top)
        weights = xp.where(visible, xp.exp(xp.where(visible, scores - top, 0)), 0)
        total = weights.sum(-1, keepdims=True)
        divisor = xp.where(total == 0, 1, total)
        lse = xp.where(total == 0, -math.inf, top + xp.log(divisor))
        return xp.where(visible, weights / divisor, 0), lse[..., 0]
