"""The bodies of the matrix-product ops."""

from __future__ import annotations

import math
from typing import Any

from ...primitives import Activation, linear, permute, reshape


def fc(input: Any, w: Any, bias: Any, in_num_col_dims: int, activation_type: Activation) -> Any:
    leading, flattened = input.shape[:in_num_col_dims], input.shape[in_num_col_dims:]
    return linear(reshape(input, (*leading, math.prod(flattened))), w, bias, activation_type)


def gemm_epilogue(
    x: Any, y: Any, bias: Any, trans_x: bool, trans_y: bool, activation: Activation
) -> Any:
    x = permute(x, (1, 0)) if trans_x else x
    y = permute(y, (1, 0)) if trans_y else y
    return linear(x, y, bias, activation)
