"""Checking Paddle's `op_compat.yaml`."""

import json
from collections import Counter

import pytest

from opweld.codegen import workspace
from opweld.codegen.source.diagnostics import Report
from support.declarations import PADDLE, SAMPLES, edit, pointed_at

TABLE = """\
- op : blend (old_blend)
  backward : blend_grad (old_blend_grad)
  inputs : {x : X, gate : Gate}
  outputs :
    out : Out
  attrs : {taps : Taps, fast : Fast}
  extra :
    attrs : [bool Fast = false]

- op : nudge(shove)
  scalar :
    step : {data_type : float, tensor_name : StepTensor}
  int_array :
    axes : {data_type : int, support_tensor : true}
  manual_signature : [nudge]
"""
FORWARD_ONLY = (SAMPLES / "paddle" / "ops.yaml").read_text()


@pytest.fixture
def faults(tmp_path):
    def check(table, ops=PADDLE):
        (tmp_path / "ops.yaml").write_text(ops)
        (tmp_path / "op_compat.yaml").write_text(table)
        report = Report()
        workspace.read([tmp_path], report)
        return [fault for fault in report.diagnostics if "op_compat" in fault.span.source.path]

    return check


WARNINGS = [
    (("gate :", "gaet :"), "unknown-name", "gaet", "did you mean `gate`?"),
    (("gate :", "cap :"), "unknown-name", "cap", "list it under `attrs`"),
    (("out :", "outt :"), "unknown-name", "outt", "not an output of `blend`"),
    (("taps :", "tpas :"), "unknown-name", "tpas", "did you mean `taps`?"),
    (("bool Fast", "bool Slow"), "unknown-name", "fast", "not an attribute"),
    (("step :", "stpe :"), "unknown-name", "stpe", "`scalar` names"),
    (("axes :", "axis :"), "unknown-name", "axis", "did you mean `axes`?"),
    ((": blend_grad", ": blend_gard"), "unknown-name", "blend_gard", "mean `blend_grad`?"),
    (("_grad)", "_grad),\n    blend_twice (b)"), "unknown-name", "blend_twice", "backward op"),
    (("(shove)", "\n  backward : nudge_grad"), "unknown-name", "nudge_grad", "no `backward`"),
    (("inputs :", "inptus :"), "unknown-key", "inptus", "did you mean `inputs`?"),
    (("tensor_name", "tensor_nmae"), "unknown-key", "tensor_nmae", "mean `tensor_name`?"),
    (("false]", "false]\n    output : [out]"), "unknown-key", "output", "mean `outputs`?"),
    (("(shove)", "(shove"), "odd-syntax", "nudge(shove", "`name (legacy_name)`"),
    (("x : X", "x"), "missing-key", "x", "no legacy name"),
    (("x : X", "x : X, x : Y"), "duplicate-key", "x", "twice"),
    (("[nudge]", "[nudge]\n- op : blend"), "duplicate-name", "blend", "merged"),
    (("op : blend", "op : blned"), "unresolved-link", "blned", "did you mean `blend`?"),
]
ERRORS = [
    (("{x : X, gate : Gate}", "[x]"), "wrong-form", "[", "a mapping"),
    (("out : Out", "out : [Out]"), "wrong-form", "[", "one value"),
    (("blend_grad (old_blend_grad)", "[blend_grad]"), "wrong-form", "[", "one value"),
    (("{data_type : int, support_tensor : true}", "int"), "wrong-form", "int", "`data_type`"),
    (("\n    attrs : [bool", " [bool", ", fast : Fast", ""), "wrong-form", "[", "`extra`"),
    (("[nudge]", "{a : b}"), "wrong-form", "{", "a list"),
    (("[nudge]", "[nudge]\n- stray"), "missing-key", "stray", "`op : <name>`"),
    (("op : nudge", "opp : nudge"), "missing-key", "opp", "did you mean `op`?"),
    (("shove", "s" * 10_000), "limit", f"nudge({'s' * 10_000})", "limit"),
]


@pytest.mark.parametrize(
    ("severity", "case"),
    [*(("warning", case) for case in WARNINGS), *(("error", case) for case in ERRORS)],
)
def test_each_fault_is_located_and_explained(faults, severity, case):
    change, code, place, words = case
    (fault,) = faults(edit(TABLE, *change))
    assert (fault.severity, fault.code, pointed_at(fault)) == (severity, code, place)
    assert words in f"{fault.message} {fault.hint}"


def test_ops_that_were_not_given_share_one_warning(faults):
    others = "".join(f"- op : other{number}\n  inputs : {{x : X}}\n" for number in range(40))
    (fault,) = faults(TABLE + others)
    assert pointed_at(fault) == "other0"
    assert "40 ops" in fault.message and "`other4` and 35 more" in fault.message


def test_higher_gradients_are_judged_only_as_far_as_the_files_go(faults):
    table = edit(TABLE, "_grad)", "_grad), blend_twice")
    assert faults(table, FORWARD_ONLY) == []
    assert faults(table, PADDLE + "  backward : blend_twice\n") == []
    (fault,) = faults(edit(table, ": blend_grad", ": blend_gard"), FORWARD_ONLY)
    assert pointed_at(fault) == "blend_gard"


def test_a_name_of_any_namesake_is_known(faults):
    sparse = "- op : blend\n  args : (Tensor w)\n  output : Tensor\n  invoke : f(w)\n"
    assert faults(edit(TABLE, "x : X", "x : X, w : W"), PADDLE + sparse) == []


def test_an_op_whose_signature_is_faulty_is_not_said_to_lack_names(faults):
    assert faults(TABLE, edit(PADDLE, "str layout", "flaot layout")) == []


def test_a_file_of_the_usual_name_is_read_whatever_is_left_in_it(faults):
    assert [fault.code for fault in faults("- op : blend\n  inptus : {x : X}\n")] == ["unknown-key"]
    assert [fault.code for fault in faults("blend : old_blend\n")] == ["wrong-form"]


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("names.txt", ["names.txt", "ops.yaml"]),
        ("names.yaml", ["."]),
        ("op_compat.yaml", ["ops.yaml"]),
        ("op_compat.yaml", ["ops.yaml", ".", "op_compat.yaml"]),
    ],
)
def test_the_table_is_found_and_read_once(run, tmp_path, name, given):
    (tmp_path / "ops.yaml").write_text(PADDLE)
    (tmp_path / name).write_text(edit(TABLE, "gate :", "gaet :"))
    status, out, err = run("check", *given)
    assert (status, out) == (0, "6 entries checked, no errors, 1 warning\n")
    assert err.startswith(f"{name}:3:20: warning[unknown-name]")


def test_only_paddle_files_bring_the_table(run, tmp_path, make_library):
    folder = make_library()
    (folder / "api.yaml").write_text((SAMPLES / "oneflow" / "api.yaml").read_text())
    (folder / "op_compat.yaml").write_text(TABLE)
    assert run("check", "--strict", folder, folder / "api.yaml").status == 0


@pytest.mark.parametrize("path", ["paddle", "paddle/ops.yaml"])
def test_diff_compares_the_ops_beside_a_table(run, tmp_path, commit, path):
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle" / "ops.yaml").write_text(PADDLE)
    (tmp_path / "paddle" / "op_compat.yaml").write_text(TABLE)
    commit()
    assert run("diff", "HEAD", path).out == "no changes\n"
    (tmp_path / "paddle" / "ops.yaml").write_text(edit(PADDLE, "step = 1", "step = 2"))
    status, out, _ = run("diff", "HEAD", path)
    assert (status, out.splitlines()[-1]) == (1, "1 change, 1 breaking")


@pytest.mark.parametrize(
    ("files", "unknown"), [(["paddle"], 17), (["paddle/ops.yaml"], 16), ([], 0)]
)
def test_the_real_table_gives_only_warnings(run, upstream_files, files, unknown):
    paths = [upstream_files / name for name in (*files, "op_compat.yaml")]
    status, out, _ = run("check", "--format", "json", *paths)
    found = json.loads(out)["diagnostics"]
    codes = Counter(fault["code"] for fault in found if fault["file"] == str(paths[-1]))
    assert status == 0
    assert codes == Counter({"unknown-name": unknown, "duplicate-name": 6, "unresolved-link": 1})


def test_diff_refuses_legacy_names_alone(run, tmp_path):
    (tmp_path / "op_compat.yaml").write_text(TABLE)
    outcome = run("diff", "op_compat.yaml", "op_compat.yaml")
    assert (outcome.status, "legacy names are not compared" in outcome.err) == (2, True)
