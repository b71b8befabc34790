"""`opweld test` finds each kind of fault, and shows the smallest call that has it."""

import re

import numpy as np
import pytest

import opweld
from opweld.testing import libraries
from opweld.testing.cases import Case
from opweld.testing.tolerance import Oracle
from support import backends
from support.backends import HAS_GPU, needs_nvrtc
from support.libraries import change

FORWARD = "    return x * weight * alpha\n"
STORE = "row.store(p.y, c, x(c) * weight(c) * alpha);"


def failure(folder, **options):
    with pytest.raises(AssertionError) as caught:
        opweld.testing.check_op(folder, "gain", **options)
    message = str(caught.value)
    with pytest.raises(AssertionError) as again:
        exec(message.partition("failing call:\n\n")[2], {})
    assert str(again.value) in message
    return message


@pytest.mark.parametrize(
    ("old", "new", "wrong", "shape"),
    [
        ("scaled * weight", "scaled * weight * 1.0001", "x", "(1,)"),
        ("scaled * weight", "scaled * weight * float('nan')", "x", "(1,)"),
        ("column_sum(scaled * x)", "column_sum(y_grad * x)", "weight", "(1,)"),
        ("column_sum(scaled * x)", "column_sum((scaled * x)[None].reshape(-1, len(weight))[:4])",
         "weight", "(5, 1)"),
    ],
)  # fmt: skip
def test_a_wrong_gradient(gain, old, new, wrong, shape):
    change(gain / "kernels" / "gain.py", old, new)
    message = failure(gain, kernels=False)
    assert f"the gradient of `{wrong}` at [0" in message
    assert f"x=opweld.testing.tensor({shape}, 'float32', seed=0)" in message


def test_a_missed_tail_in_the_reference(gain):
    tail = (
        "    y = x * weight * alpha\n    y[..., max(8, len(weight) // 8 * 8) :] = 0\n    return y\n"
    )
    change(gain / "kernels" / "gain.py", FORWARD, tail)
    message = failure(gain, kernels=False)
    assert "the gradient of `x` at [8]" in message
    assert "x=opweld.testing.tensor((9,), 'float32', seed=0)" in message


def test_a_wrong_output_shape(gain, command):
    change(gain / "kernels" / "gain.py", FORWARD, "    return (x * weight * alpha)[..., :16]\n")
    message = failure(gain, kernels=False)
    assert "gave shape [16] for `y`, which is declared with shape [17]" in message
    outcome = command("test", "--no-kernels")
    assert (outcome.status, outcome.out.splitlines()[-1][:22]) == (1, "0 ops passed, 1 failed")
    assert message in outcome.out


def test_a_wrong_gradient_shape(gain):
    change(gain / "kernels" / "gain.py", "column_sum(scaled * x)", "scaled * x")
    assert "for `weight_grad`, which is declared with shape [1]" in failure(gain, kernels=False)


@pytest.mark.parametrize("text", ["    return x * wieght\n", "    return x * * (\n"])
def test_a_broken_reference_is_located(gain, command, text):
    line = change(gain / "kernels" / "gain.py", FORWARD, text)
    outcome = command("test", "--no-kernels")
    assert outcome.status == 1
    assert f"demo/kernels/gain.py:{line}: " in outcome.out


@needs_nvrtc
def test_a_kernel_that_does_not_compile(gain):
    line = change(gain / "kernels" / "gain.cu", STORE, STORE.replace("alpha", "beta"))
    assert f'gain.cu:{line}: error: identifier "beta" is undefined' in failure(gain)


@pytest.mark.parametrize(
    "where", backends.parameters(["cupy" if HAS_GPU else "emulated"], quick=True)
)
@pytest.mark.parametrize(
    ("store", "expected"),
    [
        (f"if (c.whole()) {{ {STORE} }}", "was never written"),
        (STORE.replace("alpha", "alpha * 1.0001f"), "but the reference gives"),
        (
            STORE + " p.y.data[p.frame.rows * p.frame.width] = {};",
            "wrote outside `y`|out of bounds",
        ),
    ],
    ids=["missed tail", "wrong value", "overrun"],
)
def test_a_faulty_kernel(gain, where, store, expected):
    change(gain / "kernels" / "gain.cu", STORE, store)
    message = failure(gain, calls=4)
    assert re.search(expected, message)
    assert "x=opweld.testing.tensor((1,), 'float32', seed=0)" in message


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_tolerance_allows_rounding_and_little_more(gain, dtype):
    (subject,) = libraries.subjects([gain])
    x, weight = (opweld.testing.tensor(shape, dtype, seed=1) for shape in ((3, 33), (33,)))
    case = Case(subject.function, {"x": x, "weight": weight, "alpha": 0.3})
    oracle = Oracle(case, case.op, case.inputs)
    y = subject.function(x, weight, 0.3)
    oracle.hold({"y": y}, ["y"])
    at = np.unravel_index(np.abs(y.astype(np.float64)).argmax(), y.shape)
    bits = y.view(f"u{y.itemsize}")
    bits[at] += 3 if y.itemsize == 2 else 200
    with pytest.raises(AssertionError, match="1 of 99 elements differ"):
        oracle.hold({"y": y}, ["y"])
    bits[at] = np.iinfo(bits.dtype).max
    with pytest.raises(AssertionError, match="was never written"):
        oracle.hold({"y": y}, ["y"])


FORMULA = """
  - op: f
    dtypes:
      T: [bfloat16, float32]
    args:
      x: T[*B, H]
      b: T[H]
    output:
      y: T[*B, H]
    compute: y = {}
    backward: auto
"""


@pytest.mark.parametrize(
    "formula", ["relu(x + b) + abs(x - b)", "x * max(x + b)", "log(x) * mean(sqrt(x)) * b"]
)
def test_kinks_and_narrow_domains_pass(library, formula):
    result = opweld.testing.check_op(library(FORMULA.format(formula)), "f", kernels=False)
    assert result.gradients == ("b", "x")


def test_a_gradient_that_cannot_be_tested_is_no_pass(library):
    with pytest.raises(AssertionError, match="could not test the gradient of `b`, `x`"):
        opweld.testing.check_op(library(FORMULA.format("log(-1 - x * x) * b")), "f", kernels=False)


def test_stale_code_is_refused(gain, command):
    change(gain / "ops.yaml", "1.0", "2.0")
    for line in (["test"], ["build", "--arch", "sm_90"], ["bench", "gain"]):
        outcome = command(*line)
        assert outcome.status == 2
        assert "is stale: run `opweld gen" in outcome.err
