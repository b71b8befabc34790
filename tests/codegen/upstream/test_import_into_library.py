"""`opweld import --out` on a library that exists."""

import json

import pytest
import yaml

from opweld.cli.scaffold import appending
from support.declarations import BACKWARD, FORWARD, HEADER, PADDLE, SAMPLES, edit

FORMULA = "  - {op: blend, args: {x: 'float32[N]'}, output: {y: 'float32[N]'}, compute: y = x}\n"


@pytest.fixture
def add(run):
    return lambda folder, *args: run("import", SAMPLES / "paddle", "--out", folder, *args)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(path):
    return [op.get("op") or op["backward_op"] for op in yaml.safe_load(path.read_bytes())["ops"]]


def error_codes(run, folder):
    found = json.loads(run("check", "--format", "json", folder).out)["diagnostics"]
    return {fault["code"] for fault in found}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_entries_are_appended_and_the_text_stays(run, add, make_library, encoding, newline):
    folder = make_library()
    before = f"# Größe\n{HEADER}{FORWARD}".replace("\n", newline).encode(encoding)
    (folder / "ops.yaml").write_bytes(before)
    assert add(folder, "--all", "--library", "demo").status == 0
    after = (folder / "ops.yaml").read_bytes()
    assert after.startswith(before)
    text = after.decode(encoding)
    assert text.count(newline) == text.count("\n") and "  # `lambda` is a Python keyword" in text
    assert names(folder / "ops.yaml") == ["scale", "blend", "nudge"]
    assert names(folder / "backward.yaml") == ["scale_grad", "blend_grad"]
    assert error_codes(run, folder) == {"unfilled"}


def test_two_imports_give_what_one_does(add, tmp_path):
    assert add("once", "--op", "nudge", "--op", "blend").status == 0
    assert [add("twice", "--op", op).status for op in ("nudge", "blend")] == [0, 0]
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")


def test_a_flow_list_takes_several_and_backward_yaml_is_made_when_needed(run, add, tmp_path):
    for folder in ("some", "all"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ops.yaml").write_text("{format: 1, library: demo, ops: []}")
    assert (add("some", "--op", "nudge").status, add("all", "--all").status) == (0, 0)
    assert list(contents(tmp_path / "some")) == ["ops.yaml"]
    assert names(tmp_path / "all" / "ops.yaml") == ["blend", "nudge"]
    assert error_codes(run, "all") == {"unfilled"}


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (FORWARD + FORMULA, BACKWARD, "already has `blend`"),
        (FORWARD + edit(FORMULA, "blend", "blend_grad"), BACKWARD, "already has `blend_grad`"),
        (FORWARD + edit(FORMULA, "blend", "bLend"), BACKWARD, "already has `bLend`"),
        (FORWARD + "    aliases: {nudge: scale}\n", BACKWARD, "already has `nudge`"),
        (edit(FORWARD, "optional", "optinal"), BACKWARD, "did you mean `optional`?"),
        (FORWARD + BACKWARD, "\t- x\n", "backward.yaml:"),
    ],
)
def test_a_taken_name_or_a_faulty_library_is_refused(add, make_library, forward, backward, words):
    folder = make_library(forward, backward)
    before = contents(folder)
    status, _, err = add(folder, "--all")
    assert (status, contents(folder)) == (2, before)
    assert words in err and "nothing was written" in err


def test_an_op_that_is_still_unfilled_is_not_imported_again(add):
    assert add("new", "--op", "blend").status == 0
    assert "already has `blend`, `blend_grad`" in add("new", "--op", "blend").err


def test_entries_that_do_not_fit_are_taken_out_again(add, make_library):
    folder = make_library()
    (folder / "ops.yaml").write_text("format: 1\nops: []\n")
    (folder / "backward.yaml").unlink()
    before = contents(folder)
    status, _, err = add(folder, "--all")
    assert (status, contents(folder)) == (2, before)
    assert "needs `library`" in err


def test_an_insertion_that_changes_an_op_is_undone(add, make_library, monkeypatch):
    folder = make_library()
    before = contents(folder)
    with_entry = appending.with_entry
    monkeypatch.setattr(
        appending, "with_entry", lambda *args: with_entry(*args).replace(b"= 1.0", b"= 2.0")
    )
    status, _, err = add(folder, "--all")
    assert (status, contents(folder)) == (2, before)
    assert "would change `scale" in err


def test_a_library_is_not_renamed(add, make_library):
    status, _, err = add(make_library(), "--all", "--library", "other")
    assert status == 2
    assert "holds the library `demo`" in err


@pytest.mark.parametrize(
    ("name", "out", "words"),
    [
        ("ops.yaml", "there", "holds upstream files"),
        ("backward.yaml", "there", "already exists"),
        ("ops.yaml", "there/ops.yaml", "is a file"),
    ],
)
def test_what_is_not_a_library_is_left_alone(add, tmp_path, name, out, words):
    (tmp_path / "there").mkdir()
    (tmp_path / "there" / name).write_text(PADDLE)
    status, _, err = add(out, "--all")
    assert (status, contents(tmp_path / "there")) == (2, {name: PADDLE.encode()})
    assert words in err
