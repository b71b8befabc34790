"""`opweld init` and `opweld new`. The tutorial's test runs what they write."""

import codecs
import difflib
import json
import re
import shlex
import tomllib

import pytest
import yaml

import opweld
from opweld.codegen.emit import writer
from support.backends import needs_nvrtc
from support.libraries import snapshot

HEAD = "format: 1\nlibrary: demo\n"
ENTRY = """\
- op: old  # naïve
  args:
    x: float32[*B, H]
  output:
    y: float32[*B, H]
  compute: |
    y = x + 1
    # part of the formula
"""
INDENTED = "".join(f"    {line}\n" for line in ENTRY.splitlines())
FLOW = "{op: old, args: {x: 'float32[*B, H]'}, output: {y: 'float32[*B, H]'}, compute: y = x}"
FILES = {
    "no indent": f"{HEAD}ops:\n{ENTRY}",
    "deep indent": f"# top\n{HEAD}ops:  # list\n\n{INDENTED}\n\n# end\n",
    "no last newline": f"{HEAD}ops:\n- {FLOW}",
    "keys after": f"ops:\n{INDENTED}\n# about the format\n{HEAD}",
    "markers": f"---\n{HEAD}ops:\n{ENTRY}...\n",
    "empty": f"ops: []  # none yet\n{HEAD}",
    "empty at the end": f"{HEAD}ops: []",
    "empty with a comment inside": f"ops: [  # one\n  # two\n]\n{HEAD}",
    "null": f"ops:  # none yet\n{HEAD}",
    "flow list": f"ops: [{FLOW},]  # one\n{HEAD}",
    "json": '{"format": 1, "ops": [], "library": "demo"}',
}


def add_to(command, tmp_path, data):
    path = tmp_path / "demo" / "ops.yaml"
    path.parent.mkdir()
    path.write_bytes(data)
    outcome = command("new", "gain")
    assert outcome.status == 0, outcome.err
    assert command("check", "--strict").status == command("gen", "--check").status == 0
    assert opweld.testing.op_names(path.parent)[-1] == "gain"
    return path.read_bytes()


@pytest.mark.parametrize("name", FILES)
def test_new_only_inserts(command, tmp_path, name):
    before = FILES[name]
    after = add_to(command, tmp_path, before.encode()).decode()
    if name.startswith("empty"):
        before = "".join(before.translate(dict.fromkeys(b"[]")).split())
    remaining = iter(after)
    assert all(char in remaining for char in before)
    if name == "keys after":
        assert after.endswith(f"\n# about the format\n{HEAD}")


@pytest.mark.parametrize(
    ("bom", "encoding", "newline"),
    [
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (b"", "utf-8", "\r"),
    ],
)
def test_new_keeps_the_encoding_and_the_line_ends(command, tmp_path, bom, encoding, newline):
    before = FILES["keys after"].replace("\n", newline)
    data = add_to(command, tmp_path, bom + before.encode(encoding))
    assert data.startswith(bom)
    after = data[len(bom) :].decode(encoding)
    assert {"\r", "\n"}.isdisjoint(after.replace(newline, ""))
    edits = difflib.SequenceMatcher(None, before.split(newline), after.split(newline)).get_opcodes()
    assert [kind for kind, *_ in edits] == ["equal", "insert", "equal"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gain", "already has an op named `gain`"),
        ("gain_grad", "already has an op named `gain_grad`"),
        ("gaIn", "already has an op named `gain`"),
        ("a-b", "use `a_b`"),
        ("../x", "cannot name an op"),
        ("{{ x }}", "cannot name an op"),
        ("Big", "small letter"),
        ("raw", "reserved"),
        ("double", "CUDA function"),
        ("notes", "notes.cu already exists"),
    ],
)
def test_new_refuses_and_changes_nothing(gain, command, tmp_path, name, reason):
    (gain / "kernels" / "notes.cu").write_text("mine")
    before = snapshot(tmp_path)
    outcome = command("new", name)
    assert (outcome.status, snapshot(tmp_path)) == (2, before)
    assert reason in outcome.err


@pytest.mark.parametrize("line", [("new", "gain"), ("init", "deep/project")])
def test_a_failure_at_the_last_step_is_undone(library, command, tmp_path, monkeypatch, line):
    def fail(*_):
        raise OSError("no space left")

    library()
    before = snapshot(tmp_path)
    monkeypatch.setattr(writer, "apply", fail)
    outcome = command(*line)
    assert (outcome.status, outcome.err) == (1, "error: no space left\n")
    assert snapshot(tmp_path) == before


def test_new_writes_through_a_link(library, command, tmp_path):
    path = library() / "ops.yaml"
    target = path.rename(tmp_path / "shared.txt")
    target.chmod(0o640)
    path.symlink_to(target)
    assert command("new", "gain").status == 0
    assert path.is_symlink()
    assert ("op: gain" in target.read_text(), target.stat().st_mode & 0o777) == (True, 0o640)


@needs_nvrtc
@pytest.mark.end_to_end
def test_init_makes_a_project_whose_workflow_passes(command, tmp_path, monkeypatch, commit):
    assert command("init", "a folder/my-ops").status == 0
    monkeypatch.chdir(project := tmp_path / "a folder" / "my-ops")
    settings = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    assert (settings["name"], settings["dependencies"]) == ("my-ops", [])
    workflow = yaml.safe_load((project / ".github/workflows/ci.yml").read_text())
    lines = [step.get("run", "") for step in workflow["jobs"]["test"]["steps"]]
    commit()
    (project / "README.md").write_text("A second commit.")
    commit()
    # The test of the wheels sees to the installed package. Here its folder is the checkout's.
    lines = [re.sub(r'"\$\(python .*import my_ops;.*', "my_ops --calls=1", line) for line in lines]
    own = [shlex.split(line)[1:] for line in lines if line.startswith("opweld ")]
    assert [line[:2] for line in own[2:]] == [["diff", "HEAD^1"], ["test", "--require-kernels"]]
    assert [command(*line).status for line in own] == [0, 0, 0, 0]
    assert opweld.testing.check_op("my_ops", "scaled_rms_norm", kernels=False).gradients


@pytest.mark.parametrize(
    "name", ["taken", "taken/README.md", "json", "opweld", "2d", "class", "a b"]
)
def test_init_refuses_and_changes_nothing(command, tmp_path, name):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "README.md").write_text("mine")
    before = snapshot(tmp_path)
    outcome = command("init", name)
    assert (outcome.status, outcome.err[:7], snapshot(tmp_path)) == (2, "error: ", before)


def test_a_new_projects_files_name_the_schema(command, tmp_path):
    assert command("init", "fresh").status == command("new", "gain", "fresh/fresh").status == 0
    library = tmp_path / "fresh" / "fresh"
    printed = json.loads(command("schema").out)
    for name in ("ops.yaml", "backward.yaml"):
        path = (library / name).read_text().splitlines()[0].partition("$schema=")[2]
        assert (
            json.loads((library / path).read_text()) | {"$comment": printed["$comment"]} == printed
        )
