"""The built-in ops pass the checks that any library's do."""

import pytest

import opweld
from support import decoding
from support.backends import needs_nvrtc
from support.libraries import on_gpu, without_gpu
from support.model_ops import WITHOUT_GRADIENT

each_op = pytest.mark.parametrize("op", opweld.testing.op_names(opweld))


@each_op
def test_references(op):
    result = opweld.testing.check_op(opweld, op, calls=8, kernels=False)
    assert bool(result.gradients) == (op not in (*WITHOUT_GRADIENT, *decoding.OPS))


@on_gpu
@each_op
def test_kernels(op):
    assert opweld.testing.check_op(opweld, op, calls=10).kernels == "run"


@needs_nvrtc
@without_gpu
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, marks=() if op == "fused_feedforward" else pytest.mark.slow)
        for op in opweld.testing.op_names(opweld)
    ],
)
def test_kernels_on_the_emulator(op):
    result = opweld.testing.check_op(opweld, op, calls=2, require_kernels=True)
    assert result.kernels == "emulated"
