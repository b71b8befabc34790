"""The built-in ops pass the checks that any library's do."""

import pytest

import opweld
from support.libraries import on_gpu

each_op = pytest.mark.parametrize("op", opweld.testing.op_names(opweld))


@each_op
def test_references(op):
    assert opweld.testing.check_op(opweld, op, kernels=False).gradients


@on_gpu
@each_op
def test_kernels(op):
    assert opweld.testing.check_op(opweld, op, calls=10).kernels == "run"
