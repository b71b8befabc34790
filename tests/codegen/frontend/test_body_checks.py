"""`check` reads the functions that an entry names, and never runs them."""

import json

import pytest

from opweld.codegen.frontend import bodies, keys
from support.declarations import BODIES, FORWARD, edit

SCALE = "def scale(x, weight, alpha)"
REST = edit(BODIES, SCALE, "def unused(x, weight, alpha)")


@pytest.fixture
def faults(run, make_library):
    def check(text, forward=FORWARD, **modules):
        folder = make_library(forward, bodies=text)
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)
        found = json.loads(run("check", "--format", "json").out)["diagnostics"]
        return [f"{fault['code']}: {fault['message']}" for fault in found]

    return check


def test_every_key_that_names_a_function_has_a_convention():
    tables = (*keys.FORWARD.items(), *keys.BACKWARD.items())
    functions = {name for name, key in tables if key.form.startswith("function")}
    assert functions | {"twin"} == set(bodies.CONVENTIONS)


def test_a_missing_composite_function(faults):
    forward = edit(FORWARD, "kernel: bodies.plan", "composite: bodies.block")
    assert any(
        fault.startswith("missing-function: `composite`") for fault in faults(BODIES, forward)
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((SCALE, "def scaled(x, weight, alpha)"), "has no `scale`; did you mean `scaled`?"),
        ((SCALE, "def scale(x, weight, alpah)"), "`scale` does not give it; did you mean `alpha`?"),
        ((SCALE, "def scale(x, weight, rng)"), "takes `rng`"),
        ((SCALE, "def scale(x, alpha)"), "no parameter for the argument `weight`"),
        ((SCALE, "def scale(x, /, weight)"), "takes `x` only by position"),
        ((SCALE, "scale = 1\ndef other()"), "is not a function"),
        (("y_grad", "y"), "takes `y`, which `scale_grad` does not give it"),
        (("plan(call)", "plan()"), "takes no positional parameter"),
        (("plan(call)", "plan(call, device)"), "needs `device`"),
        (("plan(call)", "plan(call, *, device)"), "needs `device`"),
        (("plan(call)", "plan(call"), "bodies.py:1 does not parse"),
    ],
)
def test_a_function_that_would_fail_is_reported(faults, change, words):
    found = faults(edit(BODIES, *change))
    assert found
    assert all(words in fault for fault in found), found


@pytest.mark.parametrize(
    "definition",
    [
        "def scale(weight, x): ...",
        "def scale(**given): ...",
        "def scale(x, *, weight, tolerance=1): ...",
        "def scale(): ...\ndef scale(x, weight): ...",
        "scale = lambda x, weight: x",
        "scale = unused",
        "scale = make()",
        "@changes_the_signature\ndef scale(other): ...",
        "try:\n    from fast import scale\nexcept ImportError:\n    def scale(): ...",
        "from elsewhere import *",
        "def __getattr__(name): ...",
    ],
)
def test_a_function_that_fits_or_cannot_be_read_passes(faults, definition):
    assert faults(f"{REST}{definition}\n") == []


@pytest.mark.parametrize(
    "line", ["from .real import scale", "from demo.real import f as scale", "from .real import *"]
)
def test_a_re_export_is_followed(faults, line):
    (found,) = faults(f"{REST}{line}\n", real="def f(x): ...\nscale = f\n")
    assert "real.py:1) has no parameter for the argument `weight`" in found


def test_a_circle_of_imports_ends(faults):
    (found,) = faults(f"{REST}from .real import scale\n", real="from .bodies import scale\n")
    assert "circle" in found


def test_a_missing_module_is_reported_beside_other_faults(faults):
    found = faults(BODIES, edit(FORWARD, "bodies.scale", "bodys.scale", "[weight]", "[w]"))
    assert [fault.partition(":")[0] for fault in found] == ["unknown-name", "missing-function"]
    assert found[1].endswith("did you mean `bodies`?")


def test_an_infer_meta_function_takes_every_argument(faults):
    forward = edit(FORWARD, "    kernel:", "    infer_meta: bodies.meta\n    kernel:")
    (found,) = faults(BODIES + "def meta(x, weight): ...\n", forward)
    assert "no parameter for the argument `alpha`" in found


def test_the_code_is_not_run(faults, tmp_path):
    assert faults(f"open('ran', 'w')\nraise SystemExit\n{BODIES}") == []
    assert not (tmp_path / "ran").exists()


def test_gen_only_warns(run, make_library):
    folder = make_library(bodies=REST)
    status, _, err = run("gen")
    assert status == 0
    assert "warning[missing-function]" in err
    assert (folder / "generated" / "api.py").is_file()
