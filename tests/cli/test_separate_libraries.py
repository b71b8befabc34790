"""Libraries outside opweld: side by side, out of date, and installed from a wheel."""

import re
import shutil

import numpy as np
import pytest

import opweld
from opweld import cli
from opweld.runtime.abi import ABI_VERSION
from opweld.testing import libraries
from support.backends import needs_nvrtc
from support.libraries import ROOT, ROTARY, change, python

ENTRY = """
  - op: fused_swiglu
    args:
      x: float32[*B, H]
    output:
      y: float32[*B, H]
    compute: y = x * {}
    backward: auto
"""


def test_two_libraries_share_an_op_name(library, backend):
    folders = [library(ENTRY.format(factor), f"times_{factor}") for factor in (2, 3)]
    x = np.ones((2, 8), np.float32)
    for factor, subject in zip((2, 3), libraries.subjects(folders), strict=True):
        (y,), grads = backend.differentiate(
            subject.function, {"x": backend.array(x)}, [backend.array(x)]
        )
        assert (y == factor).all()
        assert (grads["x"] == factor).all()


def test_code_from_another_opweld_says_so_on_import(library, command, tmp_path):
    folder = library(ENTRY.format(2))
    program = "import demo; demo.fused_swiglu, demo.raw.fused_swiglu_grad, demo.infer_meta"
    change(folder / "generated" / "__init__.py", f"({ABI_VERSION},", f"({ABI_VERSION + 1},")
    error = python("-c", program, cwd=tmp_path).stderr.splitlines()[-1]
    assert "incompatible opweld" in error
    assert error.endswith(f'opweld gen "{folder}"')
    assert command("gen", folder).status == 0
    assert python("-c", program, cwd=tmp_path).returncode == 0


def test_a_library_cannot_stand_in_for_an_imported_module(library, command):
    outcome = command("test", library(ENTRY.format(2), "shutil"))
    assert (outcome.status, "that name is taken" in outcome.err) == (2, True)


def test_the_examples_generated_code_is_current():
    assert cli.run(["gen", "--check", str(ROTARY / "rotary")]) == 0
    assert cli.run(["check", "--strict", str(ROTARY / "rotary")]) == 0


def test_the_example_passes_its_checks():
    assert opweld.testing.check_op(ROTARY / "rotary", "rotary_embedding", calls=8).gradients == (
        "x",
    )


@pytest.mark.parametrize(
    ("pairs", "first", "second"),
    [
        ("halves", np.s_[..., :16], np.s_[..., 16:]),
        ("neighbours", np.s_[..., ::2], np.s_[..., 1::2]),
    ],
)
def test_the_example_multiplies_complex_numbers(backend, pairs, first, second):
    (subject,) = libraries.subjects([ROTARY / "rotary"])
    x, angles = opweld.testing.tensor((2, 5, 3, 32), "float64"), np.outer(range(7), range(16))
    y = backend.call(subject.function, x=x, cos=np.cos(angles), sin=np.sin(angles), pairs=pairs)
    turned = (x[first] + 1j * x[second]) * np.exp(1j * angles[:5, None])
    np.testing.assert_allclose(y[first] + 1j * y[second], turned, rtol=0, atol=1e-14)


USE = """
import sys, opweld
from opweld import cli
{readme}
assert all(each.__file__.startswith(sys.argv[1]) for each in (opweld, rotary))
assert np.allclose(rotated[0, 1, 0, 0], np.cos(1) - np.sin(1))
build = ["build", "--arch=sm_90", "--dtype=float32", "--size=H=64"]
assert cli.run([*build, rotary.__path__[0]]) == 0
assert cli.run([*build, opweld.__path__[0], "--op=fused_swiglu"]) == 0
assert cli.run(["init", "fresh"]) == cli.run(["new", "gain", "fresh/fresh"]) == 0
"""


@needs_nvrtc
@pytest.mark.end_to_end
def test_the_wheels_work_outside_the_checkout(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    sources = [tmp_path / "sources" / name for name in ("opweld", "rotary")]
    shutil.copytree(ROOT / "opweld", sources[0] / "opweld", ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, sources[0])
    shutil.copytree(ROTARY, sources[1], ignore=ignore)
    site = tmp_path / "site"

    def succeed(*args):
        done = python(*args, cwd=tmp_path, path=site)
        assert done.returncode == 0, done.stdout + done.stderr

    for source in sources:
        succeed("-m", "build", "--wheel", "--no-isolation", "--outdir", "wheels", source)
    shutil.rmtree(tmp_path / "sources")
    offline = ("--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check")
    succeed("-m", "pip", "install", *offline, "--target", site, *tmp_path.glob("wheels/*.whl"))
    (readme,) = re.findall(r"```python\n(.*?)```", (ROTARY / "README.md").read_text(), re.DOTALL)
    succeed("-c", USE.format(readme=readme), site)

    # A new project's wheel holds whatever its kernels include, and its tests import that wheel.
    kernels = tmp_path / "fresh" / "fresh" / "kernels"
    (kernels / "third-party").mkdir()
    (kernels / "third-party" / "common.h").write_text("constexpr int kOne = 1;")
    change(
        kernels / "gain.cu",
        '#include "gain.cuh"',
        '#include "third-party/common.h"\n#include "gain.cuh"',
    )
    succeed("-m", "build", "--wheel", "--no-isolation", "--outdir", "later", "fresh")
    succeed("-m", "pip", "install", *offline, "--target", site, *tmp_path.glob("later/*.whl"))
    assert not list((site / "fresh").rglob("*.pyc"))
    succeed(
        "-m", "opweld", *["build", "--arch=sm_90", "--dtype=float32", "--op=gain"], site / "fresh"
    )
    (kernels.parent / "__init__.py").write_text("raise ImportError('this is the checkout')")
    done = python("-P", "-m", "pytest", "-k", "known_values", cwd=tmp_path / "fresh", path=site)
    assert "1 passed" in done.stdout, done.stdout
