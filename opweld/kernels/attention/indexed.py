"""An input that a formula indexes, in the reference."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Indexed:
    def __init__(self, tensor: NDArray[Any] | None, broadcasts: tuple[bool, ...]) -> None:
        """`broadcasts` says which axes may have one element for every index."""
        self.tensor = tensor
        self._broadcasts = broadcasts

    @staticmethod
    def each(
        broadcasts: Mapping[str, tuple[bool, ...]], arguments: Mapping[str, Any]
    ) -> dict[str, Indexed]:
        return {name: Indexed(arguments[name], axes) for name, axes in broadcasts.items()}

    def read(self, *indices: Any) -> Any:
        """Out of range it is NaN, or 0 if it holds no floats. An absent input reads as 0."""
        if self.tensor is None:
            return np.False_
        inside, flat = self._find(indices)
        found = np.take(self.tensor, flat) if self.tensor.size else np.zeros((), self.tensor.dtype)
        outside = np.nan if found.dtype.kind == "f" else 0
        return np.where(inside, found, found.dtype.type(outside))

    def add(self, sums: NDArray[np.float64], terms: Any, *indices: Any) -> None:
        """Add each term to the element that it read, in sums of the input's shape."""
        inside, flat, terms = np.broadcast_arrays(*self._find(indices), terms)
        np.add.at(sums.reshape(-1), flat[inside], terms[inside])

    def _find(self, indices: tuple[Any, ...]) -> tuple[Any, Any]:
        assert self.tensor is not None
        shape = (1,) * (len(indices) - self.tensor.ndim) + self.tensor.shape
        axes = zip(indices, shape, self._broadcasts, strict=True)
        steps = [(0 if stays and size == 1 else index, size) for index, size, stays in axes]
        inside = reduce(np.logical_and, ((i >= 0) & (i < size) for i, size in steps), np.True_)
        return inside, np.where(
            inside, reduce(lambda at, step: at * step[1] + step[0], steps, 0), 0
        )
