"""`check`, `gen`, `list`, `show` and `doctor`, as a user runs them."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from opweld.codegen.emit import render
from opweld.codegen.source import project
from support.declarations import BACKWARD, FORWARD, SAMPLES, edit

MISSPELT = edit(FORWARD, "[weight]", "[wieght]")
UNORDERED = edit(BACKWARD, "grads: [x, weight]", "grads: [weight, x]")


def snapshot(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def python(*args, cwd, **environment):
    return subprocess.run(
        [sys.executable, *args],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_built_in_library_is_clean_and_current(run):
    assert run("check", "--strict", project.BUILT_IN).status == 0
    assert run("gen", "--check", project.BUILT_IN).status == 0


def test_check_passes_and_fails(run, make_library):
    assert run("check", make_library()) == (0, "2 entries checked, no errors\n", "")
    make_library(MISSPELT)
    status, out, err = run("check")
    assert (status, out) == (1, "")
    assert err.startswith(f"demo{os.sep}ops.yaml:13:16: error[unknown-name]")
    assert err.endswith("2 entries checked, 1 error\n")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["check"], "no ops.yaml in this project"),
        (["check", "nowhere"], "nowhere does not exist"),
        (["check", "."], "has no ops.yaml"),
        (["check", "--format", "xml"], "xml"),
        (["gen", "pyproject.toml"], "is a file"),
        (["gen", SAMPLES / "paddle"], "opweld import"),
        (["show", "skip_layer_norm"], "did you mean `skip_layernorm`?"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_wrong_usage_exits_with_2(run, args, words):
    status, _, err = run(*args)
    assert status == 2
    assert words in err


def test_strict_fails_on_warnings(run, make_library):
    make_library(backward=UNORDERED)
    assert run("check")[:2] == (0, "2 entries checked, no errors, 1 warning\n")
    assert run("check", "--strict").status == 1


def test_json(run, make_library):
    make_library(MISSPELT, UNORDERED)
    status, out, err = run("check", "--format", "json")
    assert (status, err) == (1, "")
    report = json.loads(out)
    assert (list(report), report["ops"]) == (["ops", "diagnostics"], 2)
    assert report["diagnostics"][0] == {
        "file": os.path.join("demo", "ops.yaml"),
        "line": 13,
        "column": 16,
        "severity": "error",
        "code": "unknown-name",
        "message": "`optional` names `wieght`, which is not an argument or output of `scale`; "
        "did you mean `weight`?",
    }
    assert report["diagnostics"][1]["severity"] == "warning"


def test_github_annotations_escape_what_would_end_them(run, make_library):
    make_library(edit(FORWARD, "[weight]", '["5%\\n::error::x"]'), name="a,b")
    (line,) = run("check", "--format", "github").out.splitlines()
    assert line.startswith("::error file=a%2Cb/ops.yaml,line=13,col=16,title=unknown-name::")
    assert "`5%25%0A::error::x`" in line


@pytest.mark.parametrize("name", ["ops.yaml", "backward.yaml"])
def test_either_half_brings_the_other_once(run, make_library, name):
    folder = make_library()
    assert run("check", folder / name, folder).out == "2 entries checked, no errors\n"


@pytest.mark.parametrize("start", [".", "src/demo", "src/demo/deep", "docs"])
def test_the_default_is_the_projects_library(run, make_library, tmp_path, monkeypatch, start):
    folder = make_library(name="src/demo")
    (tmp_path / start).mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / start)
    assert run("gen").status == 0
    assert (folder / "generated" / "api.py").is_file()


def test_gen_is_deterministic(make_library, tmp_path):
    results = []
    for seed in "12":
        folder = shutil.copytree(SAMPLES / "features", tmp_path / seed)
        assert python("-m", "opweld", "gen", cwd=folder, PYTHONHASHSEED=seed).returncode == 0
        results.append(snapshot(folder / "generated"))
    assert results[0] == results[1]


def test_gen_rewrites_only_what_changed(run, make_library):
    make_library()
    run("gen")
    assert run("gen").out == f"demo{os.sep}generated is up to date\n"


def test_drift_is_found_by_content_and_named(run, make_library):
    folder = make_library()
    run("gen")
    before, stat = snapshot(folder / "generated"), (folder / "ops.yaml").stat()
    make_library(edit(FORWARD, "1.0", "2.0"))
    os.utime(folder / "ops.yaml", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    status, out, _ = run("gen", "--check")
    assert status == 1
    assert "api.py: stale" in out
    assert "outputs.py" not in out
    assert snapshot(folder / "generated") == before
    assert (run("gen").status, run("gen", "--check").status) == (0, 0)


def test_a_changed_template_is_drift(run, make_library, tmp_path, monkeypatch):
    make_library()
    run("gen")
    templates = shutil.copytree(render.TEMPLATES, tmp_path / "templates")
    with (templates / "api.py.j2").open("a") as file:
        file.write("# More.\n")
    monkeypatch.setattr(render, "TEMPLATES", templates)
    monkeypatch.setattr(render, "_environment", render._environment.__wrapped__)
    assert run("gen", "--check")[:2] == (1, os.path.join("demo", "generated", "api.py: stale\n"))


def test_gen_removes_its_orphans_and_nothing_else(run, make_library):
    include = make_library() / "generated" / "include"
    run("gen")
    (include / "mine.cuh").write_text("// Mine.")
    shutil.copy(include / "scale_grad.cuh", include / "my_copy.cuh")
    make_library(edit(FORWARD, "    backward: scale_grad\n", ""), "")
    assert "scale_grad.cuh: orphaned" in run("gen", "--check").out
    assert run("gen").status == 0
    assert {path.name for path in include.iterdir()} == {"mine.cuh", "my_copy.cuh", "scale.cuh"}


def test_gen_does_not_overwrite_a_file_that_it_did_not_write(run, make_library):
    folder = make_library()
    (folder / "generated").mkdir()
    (folder / "generated" / "api.py").write_text("precious = 1\n")
    before = snapshot(folder)
    status, _, err = run("gen")
    assert status == 2
    assert "api.py" in err
    assert snapshot(folder) == before


def test_a_fault_changes_nothing(run, make_library):
    folder = make_library()
    run("gen")
    before = snapshot(folder / "generated")
    make_library(edit(MISSPELT, "1.0", "2.0"))
    assert run("gen").status == 1
    assert snapshot(folder / "generated") == before


@pytest.mark.parametrize("generated_before", [True, False])
def test_a_failed_write_changes_nothing(run, make_library, monkeypatch, generated_before):
    folder = make_library()
    if generated_before:
        run("gen")
    make_library(edit(FORWARD, "1.0", "2.0"))
    before, replace = snapshot(folder), os.replace

    def fail_on_raw(source, target):
        if target.name == "raw.py":
            raise OSError("the disk is full")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_on_raw)
    assert run("gen") == (1, "", "error: the disk is full\n")
    assert snapshot(folder) == before


@pytest.mark.parametrize("command", [("gen",), ("new", "gain")])
@pytest.mark.parametrize("how", ["signal", "exception"])
def test_an_interruption_leaves_nothing_half_done(run, make_library, monkeypatch, command, how):
    folder = make_library()
    run("gen")
    make_library(edit(FORWARD, "1.0", "2.0"))
    before, replace, renames = snapshot(folder), os.replace, itertools.count()

    def interrupt_after_the_second(source, target):
        replace(source, target)
        if next(renames) == 1:
            if how == "exception":
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", interrupt_after_the_second)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    assert run(*command).status != 0
    signal.signal(signal.SIGINT, handler)
    if how == "exception":
        assert snapshot(folder) == before
    else:
        assert run("gen", "--check").status == run("check").status == 0
        assert ("gain" in (folder / "ops.yaml").read_text()) == ("gain" in command)


def test_a_users_file_in_generated_is_not_overwritten(run, make_library):
    folder = make_library()
    run("gen")
    (folder / "generated" / "include" / "gain.cuh").write_text("// Mine.\n")
    before = snapshot(folder)
    status, _, err = run("new", "gain")
    assert (status, snapshot(folder)) == (2, before)
    assert "gain.cuh was not written by `opweld gen`" in err


@pytest.mark.parametrize(
    ("file", "change", "is_stale"),
    [
        ("ops.yaml", lambda text: text.replace("1.0", "3.0").encode(), True),
        ("backward.yaml", lambda text: text.replace("[x, weight]", "[x]").encode(), True),
        ("ops.yaml", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), False),
        ("ops.yaml", lambda text: text.replace("\n", "\r").encode("utf-16"), False),
        ("backward.yaml", lambda text: text.rstrip().encode(), False),
    ],
)
def test_stale_code_is_not_imported(run, make_library, file, change, is_stale):
    folder = make_library()
    run("gen")
    (folder / file).write_bytes(change((folder / file).read_text()))
    program = "import sys, demo; assert 'yaml' not in sys.modules"
    environment = os.environ | {"PYTHONPATH": str(project.BUILT_IN.parent)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder.parent, env=environment, capture_output=True
    )
    assert (done.returncode, b"ImportError" in done.stderr) == (is_stale, is_stale)
    assert (b"opweld gen" in done.stderr) == is_stale
    assert run("gen", "--check").status == is_stale


def test_doctor_says_when_nvrtc_does_not_know_the_card(run, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs the `nvrtc` extra")
    monkeypatch.setenv("COLUMNS", "200")
    for capability in (90, 990):
        cards = 13000, [("A card", capability)]
        monkeypatch.setattr("opweld.cli.findings._driver", lambda cards=cards: cards)
        assert ("NVRTC does not know the card" in run("doctor").out) == (capability == 990)


def test_broken_output_does_not_block_its_repair(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    generated = shutil.copytree(project.BUILT_IN, tmp_path / "opweld", ignore=ignore) / "generated"
    good = snapshot(generated)
    (generated / "__init__.py").write_bytes(b"<<<<<<< \xff conflict\n")
    (generated / "api.py").write_text("")
    (generated / "ops.py").unlink()
    done = python("-B", "-m", "opweld", "gen", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert snapshot(generated) == good


def test_check_imports_nothing_slow(make_library):
    code = (
        "import sys; from opweld import cli; assert cli.run(['check']) == 0;"
        "print({'numpy', 'jinja2', 'opweld.generated'} & set(sys.modules))"
    )
    assert python("-c", code, cwd=make_library()).stdout.endswith("set()\n")


def test_list_and_show(run):
    lines = run("list", SAMPLES / "features").out.splitlines()
    assert lines[:2] == ["affine       x * scale + bias.", "split_heads"]
    shown = {
        run("show", n, SAMPLES / "features").out for n in ("affine", "scale_shift", "affine_grad")
    }
    assert len(shown) == 1
    assert shown.pop().startswith("- op: affine\n")


def test_outside_a_library_list_shows_the_built_in_ops(run):
    assert "skip_layernorm" in run("list").out


def test_doctor(run):
    status, out, _ = run("doctor")
    assert status == 0
    assert "NumPy (CPU)" in out
