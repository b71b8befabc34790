"""Reading Paddle's and OneFlow's files."""

import json
from collections import Counter

import pytest

from support.declarations import ONEFLOW, PADDLE, SAMPLES, edit, only, pointed_at, read, valid

ERRORS = [
    (PADDLE, ("optional :", "optinal :"), "unknown-key", "optinal", "did you mean `optional`?"),
    (PADDLE, ("data_type : dtype", "datatype : dtype"), "unknown-key", "datatype", "`data_type`"),
    (PADDLE, ("str layout", "flaot layout"), "unknown-type", "flaot", "did you mean `float`?"),
    (PADDLE, ("{1,1},", "{1,1,"), "syntax", "{", "expected `}`"),
    (PADDLE, ("axes = {})", "axes = {}"), "syntax", "(", "expected `)`"),
    (PADDLE, ('"A,B"', '"A,B'), "syntax", '"', "never closed"),
    (PADDLE, ("int[] taps", "int [] taps"), "syntax", "int [] taps = {1,1}", "an argument"),
    (PADDLE, ("step = 1", "step = 1 = 2"), "syntax", "1 = 2", "one `=`"),
    (PADDLE, ("Tensor (trace)", "Tensor (trace){2}"), "syntax", "2", "`Tensor[]`"),
    (PADDLE, ("op : nudge", "op : a-b"), "invalid-name", "a-b", "use `a_b`"),
    (PADDLE, ("Scalar step", "Scalar x"), "duplicate-name", "x", "ops.yaml:23:18"),
    (PADDLE, ("Scalar step = 1", "int k, Tensor w"), "signature", "w", "the attribute `k`"),
    (PADDLE, ("axes = {}", "axes"), "signature", "axes", "follows `step`"),
    (PADDLE, ("DataType::UNDEFINED", "float32"), "invalid-default", "float32", "`DataType::`"),
    (PADDLE, ("Tensor x, Scalar", "Tensor x = 1, Scalar"), "invalid-default", "1", "`optional`"),
    (PADDLE, ("optional : gate", "optional : gate, taps"), "unknown-name", "taps", "tensor"),
    (PADDLE, ("optional : gate", "optional : [gate]"), "wrong-form", "[", "one value"),
    (PADDLE, ("intermediate : trace", "intermediate : x"), "unknown-name", "x", "an output"),
    (PADDLE, ("(x -> out)", "(x -> y)"), "unknown-name", "y", "an output"),
    (PADDLE, ("dtype > x", "cap > x"), "unknown-name", "cap", "a DataType attribute"),
    (PADDLE, ("{dense,", "{dens,"), "unknown-type", "dens", "did you mean `dense`?"),
    (PADDLE, ("  output : Tensor\n", ""), "missing-key", "op", "needs `output`"),
    (
        PADDLE,
        ("(y_grad)", "(y_grad), Tensor(trace_grad)"),
        "not-differentiable",
        "trace_grad",
        "`trace`",
    ),
    (PADDLE, ("(y_grad)", "(lambda_grad)"), "not-differentiable", "lambda_grad", "`lambda`"),
    (PADDLE, ("Tensor trace,", "Tensor trcae,"), "unknown-name", "trcae", "`trace`"),
    (PADDLE, ("out_grad, float lambda", "out_grad, float mu"), "unknown-name", "mu", "no default"),
    (
        PADDLE,
        ("out_grad, float", "out_grad, int"),
        "forward-mismatch",
        "lambda",
        "float in `blend`",
    ),
    (
        PADDLE,
        ("gate, float lambda)", "gate, Tensor z, float lambda)"),
        "forward-mismatch",
        "z",
        "`z`",
    ),
    (
        PADDLE,
        ("(trace)\n  optional", "(trace), Tensor(w)\n  optional"),
        "forward-mismatch",
        "blend",
        "`w`",
    ),
    (PADDLE, ("backward : blend_grad", "backward : other"), "one-way-link", "blend", "`other`"),
    (ONEFLOW, ("Double eps", "Doubel eps"), "unknown-type", "Doubel", "did you mean `Double`?"),
    (ONEFLOW, ("Void (", "Viod ("), "unknown-type", "Viod", "did you mean `Void`?"),
    (ONEFLOW, ("device=None)", "device=None"), "syntax", "(", "expected `)`"),
    (ONEFLOW, (" => Park", " Park"), "syntax", "Park", "`=> Functor`"),
    (ONEFLOW, ("[2] reach", "[n] reach"), "syntax", "n", "a number"),
    (ONEFLOW, ("keep=False", "keep = False"), "syntax", "False", "a space"),
    (ONEFLOW, ("Int32 dim", "Int32 x"), "duplicate-name", "x", "the first is at"),
    (ONEFLOW, ('"park"', "a-b"), "invalid-name", "a-b", "use `a_b`"),
    (ONEFLOW, ('signature: "Void', 'signatur: "Void'), "missing-key", "name", "needs `signature`"),
]

WARNINGS = [
    (PADDLE, ("(2 << 12) - 1", "true"), "odd-default", "true"),
    (PADDLE, ("(2 << 12) - 1", "exit(1)"), "odd-default", "exit(1)"),
    (PADDLE, ("  inplace", "  optional : gate\n  inplace"), "duplicate-key", "optional"),
    (PADDLE, ("op : shards", "op : nudge"), "duplicate-name", "nudge"),
    (PADDLE, ("intermediate : trace", "intermediate : out"), "intermediate-order", "out"),
    (PADDLE, ("(x_grad), Tensor(y_grad)", "(y_grad), Tensor(x_grad)"), "gradient-order", "x_grad"),
    (PADDLE, ("trace, Tensor out_grad", "out_grad, Tensor trace"), "gradient-order", "trace"),
    (PADDLE, ("gate, float lambda)", "door, float lambda)"), "forward-names", "door"),
    (PADDLE, ("  backward : blend_grad\n", ""), "one-way-link", "blend"),
    (PADDLE, ("func : nudge", "func : nudge\n  backward : gone"), "unresolved-link", "gone"),
    (PADDLE, ("[x, y, false]", "[x, z]"), "unknown-name", "z"),
    (ONEFLOW, ("=> Park", "==> Park"), "odd-syntax", "==>"),
    (ONEFLOW, ('"park"', "peak"), "duplicate-name", "peak"),
    (ONEFLOW, ("bind_python: True", "bind_pyhton: True"), "unknown-key", "bind_pyhton"),
    (ONEFLOW, ("Int32 dim", "Int32 dim=0.5"), "odd-default", "0.5"),
]


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: str(case[1]))
def test_what_upstream_rejects_is_an_error(case):
    text, change, code, place, words = case
    (fault,) = [fault for fault in read(edit(text, *change))[1] if fault.severity == "error"]
    assert (fault.code, pointed_at(fault)) == (code, place)
    assert words in f"{fault.message} {fault.hint}"


@pytest.mark.parametrize("case", WARNINGS, ids=lambda case: str(case[1]))
def test_what_upstream_accepts_is_at_most_a_warning(case):
    text, change, code, place = case
    fault = only(edit(text, *change))
    assert (fault.severity, fault.code, pointed_at(fault)) == ("warning", code, place)


def test_every_fault_of_a_signature_is_reported():
    text = edit(PADDLE, "Scalar step", "Scaler step", "IntArray", "IntAray")
    assert [pointed_at(fault) for fault in read(text)[1]] == ["Scaler", "IntAray"]


def test_a_wrong_gradient_is_a_warning_when_the_forward_op_was_not_given():
    text = edit((SAMPLES / "paddle" / "backward.yaml").read_text(), "(y_grad)", "(z_grad)")
    found = [(fault.severity, fault.code) for fault in read(text)[1]]
    assert found == [("warning", "unresolved-link"), ("warning", "not-differentiable")]


def test_a_backward_entry_is_held_to_the_namesake_that_fits():
    other = "- op : blend\n  args : (Tensor[] x)\n  output : Tensor\n  invoke : f(x)\n"
    assert only(PADDLE + other).code == "duplicate-name"


def test_oneflow_signatures():
    entries = valid(ONEFLOW).entries
    assert [entry.in_python for entry in entries.values()] == [True, False, True, True]
    assert [str(signature) for signature in entries["peak"].signatures] == [
        "(Tensor x, Int32 dim, Bool keep=False) -> Tensor values, Tensor places",
        "(Tensor x, Scalar floor) -> Tensor",
    ]


def test_the_dialect_comes_from_the_content_and_files_are_one_set(run, tmp_path):
    for source, name in (("ops.yaml", "functional_api.yaml"), ("backward.yaml", "b.txt")):
        (tmp_path / name).write_text((SAMPLES / "paddle" / source).read_text())
    (tmp_path / "ops.yaml").write_text(ONEFLOW)
    assert run("check", "--strict", "b.txt", "ops.yaml", "functional_api.yaml").status == 0
    status, out, err = run("check", "functional_api.yaml")
    assert (status, out) == (0, "3 entries checked, no errors, 1 warning\n")
    assert "warning[unresolved-link]" in err


def test_a_folder_brings_only_the_files_that_opweld_reads(run, tmp_path):
    (tmp_path / "ops.yaml").write_text(PADDLE)
    (tmp_path / "op_version.yaml").write_text("- op : blend\n  version : [{checkpoint : a}]\n")
    assert run("check", "--strict", ".").out == "4 entries checked, no errors\n"


def test_an_unreadable_file_does_not_make_its_other_half_native(run, tmp_path):
    (tmp_path / "ops.yaml").write_text("- op : a\n\targs : ()\n")
    (tmp_path / "backward.yaml").write_text((SAMPLES / "paddle" / "backward.yaml").read_text())
    status, _, err = run("check", "ops.yaml")
    assert (status, err.count("error["), "tab" in err) == (1, 1, True)


@pytest.mark.parametrize(("folder", "op"), [("paddle", "blend"), ("oneflow", "peak")])
def test_list_and_show(run, folder, op):
    lines = run("list", SAMPLES / folder).out.splitlines()
    assert len(lines) == 4
    assert any(line.startswith(op) and "(Tensor x, " in line for line in lines)
    shown = valid(run("show", op, SAMPLES / folder).out).entries
    whole = valid(PADDLE if folder == "paddle" else ONEFLOW).entries
    assert list(shown) == (["blend", "blend_grad"] if folder == "paddle" else ["peak"])
    assert list(map(str, shown[op].signatures)) == list(map(str, whole[op].signatures))


@pytest.mark.parametrize(
    ("folder", "entries", "oddities"),
    [
        (
            "paddle",
            896,
            {
                "odd-default": 2,
                "duplicate-key": 1,
                "intermediate-order": 6,
                "forward-names": 2,
                "unresolved-link": 6,
                "not-differentiable": 2,
                "gradient-order": 2,
            },
        ),
        ("oneflow", 736, {"odd-syntax": 1, "duplicate-name": 1}),
    ],
)
def test_the_real_files_pass_with_their_oddities(run, upstream_files, folder, entries, oddities):
    status, out, _ = run("check", "--format", "json", upstream_files / folder)
    report = json.loads(out)
    assert (status, report["ops"]) == (0, entries)
    assert Counter(fault["code"] for fault in report["diagnostics"]) == oddities


def test_each_real_file_passes_alone(run, upstream_files):
    files = sorted(upstream_files.glob("*/*.yaml"))
    assert [run("check", path).status for path in files] == [0] * 5


def test_every_real_oneflow_signature_is_read(upstream_files):
    catalog = valid((upstream_files / "oneflow" / "functional_api.yaml").read_bytes())
    assert sum(len(e.signatures) for same in catalog.named.values() for e in same) == 861
