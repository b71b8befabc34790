"""Every row kernel, forward and backward, on the emulator.

Each variant takes a third of a second to compile, so the ops of one source share out the ways that
a kernel can run. `-m slow` gives every op every way, and runs this folder's other tests there too.
"""

import numpy as np
import pytest

import opweld
from opweld.testing import tensor
from support.backends import Emulated, needs_nvrtc
from support.cases import BY_NAME, CASES, assert_output, check, name_of
from support.planning import A100, H100, RTX_3090

pytestmark = needs_nvrtc

CARDS = {
    "H100": Emulated(H100._replace(multiprocessors=2)),
    "A100": Emulated(A100._replace(multiprocessors=3), reverse=True),
    "small": Emulated(RTX_3090._replace(multiprocessors=2)),
}
WAYS = {
    "short ragged rows": ("bfloat16", (7, 23, 37), "contiguous", "A100"),
    "rows across warps": ("float16", (21, 2048), "contiguous", "H100"),
    "wide ragged rows, misaligned": ("float16", (11, 2051), "misaligned", "A100"),
    "rows within a warp, padded": ("float32", (3, 50, 64), "padded", "H100"),
    "rows too wide for a block": ("float64", (3, 16391), "contiguous", "small"),
    "strided columns": ("float32", (2, 9, 131), "strided", "H100"),
}
SHARE = {
    "fused_scale_mask_softmax": (1, 4),
    "fused_scale_mask_softmax_dropout": (0, 3),
    "fused_scale_tril_softmax_mask_scale": (2, 5),
    "fused_dropout_act_bias": (0, 1, 4),
    "fused_residual_dropout_bias": (2, 3, 5),
    "fused_bias_dropout_residual_layer_norm": (0, 1, 3),
    "skip_layernorm": (2, 4, 5),
    "fused_rms_norm": (0, 1),
    "fused_swiglu": (2,),
    "fused_geglu": (1, 5),
    "fused_dropout_add": (3,),
}


def laid_out(value, layout):
    if not isinstance(value, np.ndarray):
        return value
    array = tensor(value.shape, value.dtype, layout=layout)
    array[...] = value
    return array


@pytest.mark.parametrize(
    ("case", "way"),
    [
        pytest.param(case, way, marks=() if i in SHARE[case.name] else pytest.mark.slow)
        for case in CASES
        for i, way in enumerate(WAYS)
    ],
    ids=name_of,
)
def test_outputs_and_gradients(case, way):
    dtype, shape, layout, card = WAYS[way]
    backend = CARDS[card].keeping_layouts()
    arguments = {k: laid_out(v, layout) for k, v in case.arguments(shape, dtype).items()}
    executed = backend.stream.executed
    check(backend, case, arguments)
    assert backend.stream.executed > executed


@pytest.mark.parametrize(
    ("name", "dtype", "changes"),
    [
        ("fused_scale_mask_softmax", "float32", {"scale": -0.7, "fill_value": -1.5}),
        (
            "fused_scale_tril_softmax_mask_scale",
            "float32",
            {"diagonal": -2, "tril_fill_value": 1.0},
        ),
        ("fused_dropout_act_bias", "float32", {"activation": "gelu_tanh", "training": False}),
        ("fused_dropout_act_bias", "float16", {"activation": "silu", "bias": None}),
        ("fused_dropout_act_bias", "float64", {"activation": "relu", "mode": "downscale_in_infer"}),
        (
            "fused_residual_dropout_bias",
            "float32",
            {"training": False, "mode": "downscale_in_infer"},
        ),
        ("skip_layernorm", "float32", {"y": None, "epsilon": 0.5}),
    ],
)
def test_other_attributes(name, dtype, changes):
    case = BY_NAME[name]
    check(CARDS["H100"], case, case.arguments((5, 6, 24), dtype, **changes))


def test_views_are_read_in_place():
    backend, rng = CARDS["A100"], np.random.default_rng(0)
    gate, up = rng.standard_normal((24, 7), np.float32), rng.standard_normal(25, np.float32)
    views = backend.array(gate).T[1:], backend.broadcast(backend.array(up)[1:], (6, 24))
    explanation = opweld.explain(opweld.fused_swiglu, *views)
    assert explanation.device == "A100" and "copied" not in explanation
    gate = gate.T[1:].astype(float)
    want = gate / (1 + np.exp(-gate)) * up[1:]
    assert_output(backend.host(opweld.fused_swiglu(*views)), want, "float32")
