"""Seeded random formulas: their references, their derived gradients, and their kernels."""

import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from opweld.codegen.formula.calls import ARITY
from opweld.kernels.tape import Tape
from opweld.on_demand import tangents_of
from opweld.runtime.cuda import nvrtc
from opweld.testing import check_call
from opweld.testing.cases import Case
from opweld.testing.higher_order import check_higher_order
from support import backends, formulas, planning
from support.cases import STATE, epsilon

SEEDS = range(72)
SAMPLE = [*range(12), 24, 31, 34, 45, 47, 50]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    entries = [formulas.entry(f"op{seed}", formulas.random_formula(seed)) for seed in SEEDS]
    return formulas.build(tmp_path_factory.mktemp("random") / "random_formulas", entries)


def prepare(library, seed, shape, dtype):
    arguments, output_grads = formulas.inputs(seed, shape, dtype)
    if "dropout" in formulas.random_formula(seed):
        arguments["generator"] = STATE
    return getattr(library, f"op{seed}"), arguments, output_grads


def hold_to_pytorch(backend, library, seed, shape, dtype, tolerance):
    op, arguments, output_grads = prepare(library, seed, shape, dtype)
    given = [None if grad is None else backend.array(grad) for grad in output_grads]
    outputs, grads = backend.differentiate(op, backend.arrays(arguments), given)
    want_outputs, want_grads = formulas.in_pytorch(
        formulas.random_formula(seed), arguments, output_grads, STATE
    )
    assert grads.keys() == want_grads.keys()
    pairs = [
        *zip(outputs, want_outputs, strict=True),
        *((grads[k], v) for k, v in want_grads.items()),
    ]
    for i, (got, want) in enumerate(pairs):
        assert got.shape == want.shape
        # The inputs are near 1, so a result that cancels to nothing is judged against that.
        size = max(np.linalg.norm(want), want.size**0.5)
        assert np.linalg.norm(got.astype(np.float64) - want) <= tolerance * size, i


def test_the_sample_uses_every_function():
    text = "".join(map(formulas.random_formula, SAMPLE))
    assert [name for name in ARITY if f"{name}(" not in text] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_derived_gradients_match_finite_differences(library, seed):
    op, arguments, output_grads = prepare(library, seed, (2, 3, 7), "float64")
    _, grads = backends.get("numpy").differentiate(op, arguments, output_grads)
    rng, step, tape = np.random.default_rng(seed), 1e-6, Tape()

    def loss(name, change):
        with tape.playing():
            outputs = op(**arguments | {name: np.asarray(arguments[name] + change)})
        pairs = zip(outputs, output_grads, strict=True)
        return sum((y * dy).sum() for y, dy in pairs if dy is not None)

    loss("x", 0)
    assert grads["x"].any()
    for name, grad in grads.items():
        direction = rng.standard_normal(grad.shape)
        slope = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
        assert (grad * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-6), name


@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=() if seed in SAMPLE[::3] else pytest.mark.slow) for seed in SEEDS],
)
def test_tangents_and_their_gradients(library, seed):
    op, arguments, _ = prepare(library, seed, (2, 3, 7), "float64")
    check_higher_order(Case(op, arguments))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in (1, 5) else pytest.mark.slow) for seed in SEEDS]
)
def test_the_gradients_of_each_sample(library, seed):
    op, arguments, _ = prepare(library, seed, (2, 3, 7), "float64")
    arguments = backends.get("torch-cpu").arrays(arguments)
    floats = {k: v for k, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()}
    samples = torch.stack([arguments["x"], arguments["x"].cos()])

    @torch.func.grad
    def grad(floats, x):
        return sum(y.sin().sum() for y in op(**arguments | floats | {"x": x}))

    got = torch.vmap(grad, (None, 0))(floats, samples)
    for i, x in enumerate(samples):
        torch.testing.assert_close({k: v[i] for k, v in got.items()}, grad(floats, x))


@backends.needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("seed", SAMPLE)
def test_the_kernels_of_the_tangents(library, seed):
    op, arguments, _ = prepare(library, seed, (2, 3, 40), "float64")
    made = tangents_of(vars(op)["op"], frozenset(["x"]))
    function = getattr(import_module(f"{made.package}.api"), made.name)
    check_call(function, **arguments, x_tangent=np.cos(arguments["x"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_references_match_pytorch(library, seed):
    shape = [(2, 3, 7), (5, 1), (9,)][seed // 3 % 3]
    hold_to_pytorch(backends.get("numpy"), library, seed, shape, "float64", 1e-13)


@backends.needs_nvrtc
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=() if seed in SAMPLE[::2] else pytest.mark.slow) for seed in SEEDS],
)
def test_kernels_on_the_emulator(library, seed):
    dtype = ["float16", "float32", "float64"][(seed + seed // 3) % 3]
    shape = [(7, 512), (2, 19, 37), (2, 1030), (18, 2, 48)][seed // 2 % 4]
    shape = (2, 16391 + seed % 2) if seed % 13 == 11 else shape  # Too wide to stay in registers.
    tolerance = epsilon(dtype) if dtype == "float16" else 64 * epsilon(dtype)
    hold_to_pytorch(backends.get("emulated"), library, seed, shape, dtype, tolerance)


@backends.needs_nvrtc
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed else ()) for seed in SAMPLE]
)
def test_kernels_compile(library, seed):
    dtype, width = [("bfloat16", 512), ("float32", 37), ("float64", 30000)][seed % 3]
    op, arguments, _ = prepare(library, seed, (3, width), dtype)
    device = [planning.A100, planning.H100][seed % 2]
    for unit in planning.units(SimpleNamespace(op=op), arguments, device):
        assert nvrtc.compile_unit(unit)[1] == ""


@pytest.mark.parametrize("seed", SAMPLE)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float16", (3, 50, 131)), ("float32", (2, 9, 2048)), ("float64", (3, 30001))],
)
@pytest.mark.parametrize("name", backends.parameters(["cupy"]))
def test_kernels_match_pytorch(library, name, seed, dtype, shape):
    tolerance = epsilon(dtype) if dtype == "float16" else 64 * epsilon(dtype)
    hold_to_pytorch(backends.get(name), library, seed, shape, dtype, tolerance)


def test_the_generated_python_is_lint_clean(library):
    pytest.importorskip("ruff")
    command = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--line-length=100",
        "--select=B,E,F",
    ]
    found = subprocess.run([*command, *library.__path__], capture_output=True, text=True)
    assert found.returncode == 0, found.stdout
