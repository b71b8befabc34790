"""With no GPU, `opweld test` finds what is wrong with a kernel, at the library's own line."""

import re

import numpy as np
import pytest

import opweld
from opweld.testing import checks, libraries
from support.backends import Emulated, needs_nvrtc
from support.libraries import change, without_gpu
from support.planning import RTX_3090

pytestmark = [needs_nvrtc, without_gpu]

START = "  opweld::Row<Tile> row(p.frame);\n  const auto weight = row.weight(p.weight);\n  for (; row.exists(); row.advance()) {\n    const auto x = row.load(p.x);\n    row.each"  # noqa: E501
X = np.ones((2, 2048), np.float32)


def with_statement(gain, statement):
    """The op, whose forward kernel now starts with the statement; and that line's number."""
    line = change(gain / "kernels" / "gain.cu", START, f"  {statement}\n{START}")
    return libraries.subjects([gain])[0].function, line


def test_a_right_kernel_is_reported_as_emulated(gain, command):
    outcome = command("test", "--calls=1", "--require-kernels")
    assert outcome.status == 0
    assert re.search(
        r"ok +gain: .*kernels match the reference \(emulated, \d+ calls\)\n", outcome.out
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("p.y.data[-1] = {};", "out of bounds: a store starts at byte -4"),
        ("const_cast<float*>(p.x.data)[0] = 0;", "a store into `x`, a float32[2, 2048], which is"),
        ("__shared__ volatile int s[1024]; s[threadIdx.x] = 1; s[threadIdx.x ^ 32];", "race on"),
        ('if (threadIdx.x < 32) asm volatile("bar.sync 5, 64;");', "deadlock"),
    ],
    ids=["address", "input", "race", "deadlock"],
)
def test_a_fault_is_located(gain, statement, message):
    function, line = with_statement(gain, statement)
    with pytest.raises(AssertionError) as caught:
        opweld.testing.check_call(function, x=X, weight=X[0])
    headline, excerpt, *_ = str(caught.value).splitlines()
    assert headline.startswith(f"kernel: demo/kernels/gain.cu:{line}: `gain`, block 0: {message}")
    assert excerpt.endswith(statement)


def test_a_persistent_block_that_takes_only_one_turn(gain, command, monkeypatch):
    monkeypatch.setattr(checks, "shrink", lambda spec, fault, _: (spec, fault))  # That takes long.
    source, loop = gain / "kernels" / "gain.cu", "for (; row.exists(); row.advance()) {"
    source.write_text("if (row.exists()) {".join(source.read_text().rsplit(loop, 1)))
    outcome = command("test", "--calls=1")
    assert (outcome.status, "was never written" in outcome.out) == (1, True)


def test_a_fault_inside_a_header_goes_to_the_line_that_called_it(gain):
    shifted = "auto y = p.y; ++y.data; row.store(y, c, x(c) * weight(c) * alpha);"
    line = change(
        gain / "kernels" / "gain.cu", "row.store(p.y, c, x(c) * weight(c) * alpha);", shifted
    )
    with pytest.raises(AssertionError, match=rf"demo/kernels/gain.cu:{line}: .* misaligned"):
        opweld.testing.check_call(libraries.subjects([gain])[0].function, x=X, weight=X[0])


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ('asm volatile("pmevent 1;");', "pmevent"),
        ('asm volatile("{.reg .pred q; testp.normal.f32 q, 1.0;}");', "testp.normal.f32"),
    ],
)
def test_an_instruction_that_the_emulator_lacks(gain, statement, named):
    function, line = with_statement(gain, statement)
    result = opweld.testing.check_call(function, x=X, weight=X[0])
    reason = f"demo/kernels/gain.cu:{line}: the emulator lacks `{named}`"
    assert (result.kernels, f"kernels NOT RUN ({reason})" in str(result)) == ("compiled", True)


def test_an_instruction_that_does_not_exist_is_a_compile_error(gain):
    function, _ = with_statement(gain, 'asm volatile("no_such_thing;");')
    with pytest.raises(AssertionError, match=r"(?s)compile: .*no_such_thing"):
        opweld.testing.check_call(function, x=X, weight=X[0])


def test_kernels_can_be_required(gain, command):
    change(
        gain / "kernels" / "gain.py", "    # `held`", "    raise NotImplementedError\n    # `held`"
    )
    lenient, strict = (
        command("test", "--calls=1"),
        command("test", "--calls=1", "--require-kernels"),
    )
    assert (lenient.status, "1 op has kernels that were NOT RUN" in lenient.out) == (0, True)
    assert (strict.status, "NOT RUN (the plan raises NotImplementedError)" in strict.out) == (
        1,
        True,
    )
    with pytest.raises(AssertionError, match="NOT RUN"):
        opweld.testing.check_op(gain, "gain", calls=1, require_kernels=True)
    assert command("test", "--no-kernels", "--require-kernels").status == 2


def test_column_sums_are_zeroed_before_a_kernel_with_no_barrier_adds_to_them(gain):
    """In a tile that is cut down to fit shared memory, a thread zeroes the sums of others."""
    plan = gain / "kernels" / "gain.py"
    plan.write_text(plan.read_text().replace("held=0", "held=1"))
    x = opweld.testing.tensor((1, 16584), "float16")
    given = {"x": x, "weight": x[0]}
    backend, function = Emulated(RTX_3090), libraries.subjects([gain])[0].function
    _, grads = backend.differentiate(function, backend.arrays(given), [backend.array(x)])
    np.testing.assert_array_equal(grads["weight"], x[0] * x[0])
