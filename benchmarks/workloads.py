"""What is timed: each op, the same function in plain PyTorch, and the bytes that it must move."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opweld

RATE = 0.1
SCALE = 0.125
EPSILON = 1e-5
RMS_EPSILON = 1e-6
DTYPE = torch.bfloat16

Dropout = Callable[[Tensor], Tensor]


def torch_dropout(x: Tensor) -> Tensor:
    return functional.dropout(x, RATE)


def torch_layer_norm(h: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(h, h.shape[-1:], scale, bias, EPSILON)


def liger_layer_norm(h: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(h, scale, bias, EPSILON)


def liger_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, RMS_EPSILON)


def liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


@dataclass(frozen=True)
class Workload:
    name: str
    inputs: str
    """A letter for each: `x` has the full shape, `w` is a weight, and `m` a mask."""
    ours: Callable[..., Any]
    """Takes the inputs, and `generator` if it drops anything."""
    plain: Callable[..., Tensor]
    """Takes the inputs, and `dropout` or `layer_norm` to swap those parts."""
    forward_moves: int
    """The bytes that the forward must move, in units of the size of x."""
    total_moves: int
    drops: bool = False
    liger: Callable[..., Tensor] | None = None
    forward_tracks_gradients: bool = True

    def make_inputs(self, shape: tuple[int, ...]) -> list[Tensor]:
        return [_make(kind, shape) for kind in self.inputs]

    def bytes_moved(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Forward, and forward + backward. The mask counts once in each direction."""
        size = math.prod(shape) * DTYPE.itemsize
        mask = math.prod(shape) // shape[1] if "m" in self.inputs else 0
        return self.forward_moves * size + mask, self.total_moves * size + 2 * mask


def _make(kind: str, shape: tuple[int, ...]) -> Tensor:
    if kind == "m":
        return torch.rand(shape[0], 1, *shape[2:], device="cuda") < 0.8
    size = shape if kind == "x" else shape[-1:]
    return torch.randn(size, device="cuda", dtype=DTYPE, requires_grad=True)


def _softmax(x: Tensor, mask: Tensor) -> Tensor:
    return torch.softmax(torch.where(mask, x * SCALE, -math.inf), -1)


def _softmax_dropout(x: Tensor, mask: Tensor, dropout: Dropout = torch_dropout) -> Tensor:
    return dropout(_softmax(x, mask))


def _gelu_dropout(x: Tensor, bias: Tensor, dropout: Dropout = torch_dropout) -> Tensor:
    return dropout(functional.gelu(x + bias))


def _residual_dropout(
    x: Tensor, residual: Tensor, bias: Tensor, dropout: Dropout = torch_dropout
) -> Tensor:
    return residual + dropout(x + bias)


def _dropout_layer_norm(
    x: Tensor,
    residual: Tensor,
    bias: Tensor,
    ln_scale: Tensor,
    ln_bias: Tensor,
    dropout: Dropout = torch_dropout,
    layer_norm: Any = torch_layer_norm,
) -> Tensor:
    return layer_norm(residual + dropout(x + bias), ln_scale, ln_bias)


def _skip_layer_norm(
    x: Tensor, y: Tensor, scale: Tensor, bias: Tensor, layer_norm: Any = torch_layer_norm
) -> Tensor:
    return layer_norm(x + y, scale, bias)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, RMS_EPSILON)


def _dropout_add(x: Tensor, y: Tensor, dropout: Dropout = torch_dropout) -> Tensor:
    return dropout(x) + y


SOFTMAX = Workload(
    "softmax", "xm", lambda *a: opweld.fused_scale_mask_softmax(*a, scale=SCALE), _softmax, 2, 5
)
SOFTMAX_DROPOUT = Workload(
    "softmax + dropout",
    "xm",
    lambda *a, **k: opweld.fused_scale_mask_softmax_dropout(*a, scale=SCALE, p=RATE, **k)[0],
    _softmax_dropout,
    3,
    6,
    drops=True,
)
GELU = Workload(
    "bias + GELU + dropout",
    "xw",
    lambda *a, **k: opweld.fused_dropout_act_bias(*a, dropout_rate=RATE, **k),
    _gelu_dropout,
    2,
    5,
    drops=True,
)
RESIDUAL = Workload(
    "bias + dropout + residual",
    "xxw",
    lambda *a, **k: opweld.fused_residual_dropout_bias(*a, dropout_rate=RATE, **k),
    _residual_dropout,
    3,
    5,
    drops=True,
)
LAYER_NORM = Workload(
    "bias + dropout + residual + LayerNorm",
    "xxwww",
    partial(opweld.fused_bias_dropout_residual_layer_norm, dropout_rate=RATE),
    _dropout_layer_norm,
    4,
    8,
    drops=True,
    liger=partial(_dropout_layer_norm, layer_norm=liger_layer_norm),
)
SKIP = Workload(
    "skip_layernorm",
    "xxww",
    opweld.skip_layernorm,
    _skip_layer_norm,
    3,
    7,
    liger=partial(_skip_layer_norm, layer_norm=liger_layer_norm),
    forward_tracks_gradients=False,
)

ROWS = [
    *(
        (workload, shape)
        for workload in (SOFTMAX, SOFTMAX_DROPOUT)
        for shape in ((32, 16, 512, 512), (2, 16, 2048, 2048))
    ),
    (GELU, (16384, 4096)),
    *(
        (workload, shape)
        for workload in (LAYER_NORM, SKIP)
        for shape in ((65536, 1024), (16384, 4096))
    ),
]

# The ops that are generated from a formula. Liger's GeGLU is the tanh form, so it is no peer.
FORMULAS = [
    (workload, (16384, 4096))
    for workload in (
        Workload("RMSNorm", "xw", opweld.fused_rms_norm, _rms_norm, 2, 5, liger=liger_rms_norm),
        Workload(
            "SwiGLU",
            "xx",
            opweld.fused_swiglu,
            lambda a, b: functional.silu(a) * b,
            3,
            8,
            liger=liger_swiglu,
        ),
        Workload("GeGLU", "xx", opweld.fused_geglu, lambda a, b: functional.gelu(a) * b, 3, 8),
        Workload(
            "dropout + add",
            "xx",
            partial(opweld.fused_dropout_add, p=RATE),
            _dropout_add,
            3,
            5,
            drops=True,
        ),
    )
]

# Round widths, and odd ones. Those just past a power of two are the worst for filling a tile.
WIDTHS = (
    128,
    129,
    151,
    197,
    257,
    384,
    513,
    768,
    1000,
    1025,
    1537,
    2560,
    3001,
    4097,
    5120,
    8193,
    12288,
    12289,
    16383,
    16384,
)
_SWEEP_ELEMENTS = 2**26


def width_sweep() -> list[tuple[Workload, tuple[int, ...]]]:
    """Each op at each width, on about 128 MB."""
    return [
        (workload, (2, 16, rows // 32, width) if "m" in workload.inputs else (rows, width))
        for workload in (SOFTMAX, SOFTMAX_DROPOUT, GELU, RESIDUAL, LAYER_NORM, SKIP)
        for width in WIDTHS
        for rows in [_SWEEP_ELEMENTS // width]
    ]
