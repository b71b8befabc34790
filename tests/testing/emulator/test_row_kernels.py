"""Kernels that are known to be right on an H100 are right on the emulator, and raise no fault."""

import numpy as np
import pytest
from small_kernels import require_nvrtc

import opweld
from support.cases import BY_NAME, assert_output, check
from support.emulated import Emulated
from support.planning import A100, H100


@pytest.fixture(autouse=True)
def nvrtc():
    require_nvrtc()


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "device", "reverse"),
    [
        ("fused_scale_mask_softmax_dropout", "bfloat16", (41, 37), A100, False),
        ("skip_layernorm", "float16", (9, 4096), H100, True),
        ("fused_geglu", "float64", (3, 64), H100, False),
    ],
)
def test_outputs_and_gradients(name, dtype, shape, device, reverse):
    backend, case = Emulated(device._replace(multiprocessors=2), reverse), BY_NAME[name]
    check(backend, case, case.arguments(shape, dtype))
    assert backend.stream.executed


def test_views_are_read_in_place():
    backend, rng = Emulated(A100), np.random.default_rng(0)
    gate, up = rng.standard_normal((24, 7), np.float32), rng.standard_normal(25, np.float32)
    views = backend.array(gate).T[1:], backend.broadcast(backend.array(up)[1:], (6, 24))
    explanation = opweld.explain(opweld.fused_swiglu, *views)
    assert explanation.device == "A100" and "copied" not in explanation
    gate = gate.T[1:].astype(float)
    want = gate / (1 + np.exp(-gate)) * up[1:]
    assert_output(backend.host(opweld.fused_swiglu(*views)), want, "float32")
