"""An input's `values` are what `opweld test` draws; and an op may have no kernel yet."""

import numpy as np
import pytest

import opweld
from opweld.testing import libraries, sampling
from support import backends
from support.libraries import change

ENTRY = """
  - op: pick
    args:
      logits: float64[N, V]
      target: {dtype}[N]
      weight: float64[N]
      ignore_index: int = -100
    output:
      y: float64[N]
    values:
      target: {rule}
      weight: 0.5 < weight <= 2
    reference: bodies.pick
"""
RULE = "0 <= target < V or target == ignore_index"
BODIES = """
import numpy as np

def pick(logits, target, weight, ignore_index):
    kept = target != ignore_index
    picked = logits[np.arange(len(target)), np.where(kept, target, 0)]
    return np.where(kept, picked * np.log(weight - 0.5), 0)
"""


@pytest.fixture
def pick(library):
    return lambda rule=RULE, dtype="int64": library(
        ENTRY.format(rule=rule, dtype=dtype), bodies=BODIES
    )


def test_a_reference_that_indexes_before_it_tests_ignore_index(pick):
    folder = pick()
    change(folder / "bodies.py", "np.where(kept, target, 0)", "target")
    with pytest.raises(AssertionError, match=r"bodies.py:6: IndexError: index -100") as caught:
        opweld.testing.check_op(folder, "pick")
    with pytest.raises(AssertionError, match="index -100"):
        exec(str(caught.value).partition("failing call:\n\n")[2], {})


@pytest.mark.parametrize(
    ("rule", "dtype", "allowed"),
    [
        (RULE, "int64", lambda v, ignore: {*range(v), ignore}),
        (
            RULE,
            "uint8",
            lambda v, ignore: {*range(min(v, 256)), *([ignore] if ignore >= 0 else [])},
        ),
        ("target in [-7, V, 2 * V]", "int32", lambda v, _: {-7, v, 2 * v}),
        (
            "-V <= target < V / 2 and target != 0",
            "int16",
            lambda v, _: {*range(-v, -(-v // 2))} - {0},
        ),
    ],
)
def test_every_drawn_value_is_allowed_and_the_ends_are_drawn(pick, rule, dtype, allowed):
    (subject,) = libraries.subjects([pick(rule, dtype)])
    long_ones = 0
    for spec in sampling.valid_calls(subject, 24, seed=0):
        given = spec.arguments()
        want = allowed(given["logits"].shape[1], given["ignore_index"])
        drawn = set(given["target"].tolist())
        assert drawn <= want
        assert ((given["weight"] > 0.5) & (given["weight"] <= 2)).all()
        if len(given["target"]) > 200 and dtype != "uint8":
            assert {min(want), max(want)} <= drawn
        long_ones += len(given["target"]) > 200
    assert long_ones


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("target: 0", "targets: 0", "unknown-name", "did you mean `target`"),
        ("target < V", "target < W", "unbound-name", "`W` is unbound"),
        ("target < V", "target + 1 < V", "wrong-form", "by comparing it"),
        (RULE, "V > 0", "wrong-form", "by comparing it"),
        (RULE, "target", "wrong-type", "expected a condition"),
        ("int64[N]", "bool[N]", "wrong-type", "holds bools"),
    ],
)
def test_a_faulty_rule(pick, command, old, new, code, words):
    change(pick() / "ops.yaml", old, new)
    report = command("check").err
    assert (f"error[{code}]" in report, words in report) == (True, True), report


def test_the_rule_is_shown(pick, command):
    folder = pick()
    assert f"target: {RULE}" in command("show", "pick").out
    assert RULE in libraries.subjects([folder])[0].function.__doc__


@pytest.mark.parametrize(
    "name", backends.parameters(["emulated", "cupy", "torch-cuda"], quick=True)
)
def test_an_op_with_no_kernel_runs_only_on_a_cpu(pick, command, name):
    (subject,) = libraries.subjects([pick()])
    given = {
        "logits": np.array([[3.0, 4]]),
        "target": np.array([1]),
        "weight": np.e + np.ones(1) / 2,
    }
    assert subject.function(**given) == pytest.approx([4])
    with pytest.raises(NotImplementedError, match="pick: it has a `reference` and no `kernel`"):
        backends.get(name).call(subject.function, **given)
    assert command("check", "--strict").status == command("build", "--arch=sm_90").status == 0
    outcome = command("test")
    assert (outcome.status, "NOT RUN (`pick` has no kernel)" in outcome.out) == (0, True)
    assert command("test", "--require-kernels").status == 1
