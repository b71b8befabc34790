"""`opweld import`."""

import json
import re

import numpy as np
import pytest
import yaml

from support.declarations import PADDLE, SAMPLES, edit, imported, pointed_at, read

TENSOR = "TODO[TODO]"


def entries(text):
    return yaml.safe_load(text)["ops"]


def test_a_paddle_op_with_its_gradient(run):
    status, out, err = run("import", SAMPLES / "paddle", "--op", "blend")
    forward, backward = entries(out)
    assert status == 0
    assert list(forward.pop("args").items()) == [
        *((name, TENSOR) for name in ("x", "y", "gate")),
        ("lambda_", "float = 0.5"),
        ("taps", "int[] = [1, 1]"),
        ("cap", "int = 8191"),
        ("layout", 'str = "A,B"'),
        ("dtype", "dtype = null"),
    ]
    bodies = {"kernel": "TODO", "reference": "TODO"}
    assert forward == {
        "op": "blend",
        "output": {"out": TENSOR, "trace": TENSOR},
        "optional": ["gate"],
        "intermediate": ["trace"],
        "backward": "blend_grad",
        **bodies,
    }
    assert backward == {
        "backward_op": "blend_grad",
        "forward": "blend",
        "saves": ["x", "trace"],
        "grads": ["x", "y"],
        **bodies,
    }
    for name in ("`lambda_`", "`--op blend_`"):
        assert name in err and name in out


def test_the_form_that_works_in_place(run):
    forward, backward = entries(run("import", SAMPLES / "paddle", "--op", "blend_").out)
    assert (forward["op"], forward["inplace"]) == ("blend_inplace", {"x": "out"})
    assert (forward["backward"], backward["forward"]) == ("blend_inplace_grad", "blend_inplace")


def test_lists_are_carried_over(run, tmp_path):
    (tmp_path / "p.yaml").write_text("- op : f\n  args : (Tensor[] xs)\n  output : Tensor[](ys){1}")
    (forward,) = entries(run("import", "p.yaml", "--op", "f").out)
    assert forward["args"]["xs"] == forward["output"]["ys"] == f"list({TENSOR})"


def test_a_oneflow_function(run):
    (op,) = entries(run("import", SAMPLES / "oneflow", "--op", "smear").out)
    assert op["args"] == {
        "in_": TENSOR,
        "weight": TENSOR,
        "reach": "int[] = [1, 1]",
        "eps": "float = 1e-05",
        "order": 'str = "AB(C)"',
        "dtype": "dtype = int64",
    }
    assert (op["optional"], op["keyword_only"]) == (["weight"], ["eps", "order", "dtype"])
    assert (op["random"], op["backward"]) == ("TODO", "TODO")


@pytest.mark.parametrize(
    ("folder", "name", "key", "value"),
    [
        ("paddle", "nudge", "args", {"x": TENSOR, "step": "TODO = 1", "axes": "int[] = []"}),
        ("oneflow", "smear_grad", "output", "TODO"),
        ("oneflow", "peak:1", "output", {"values": TENSOR, "places": TENSOR}),
        ("oneflow", "peak:2", "args", {"x": TENSOR, "floor": "TODO"}),
        ("paddle/ops.yaml", "blend", "grads", "TODO"),
    ],
)
def test_what_is_not_said_is_marked_and_check_finds_each_mark(run, folder, name, key, value):
    out = run("import", SAMPLES / folder, "--op", name).out
    assert entries(out)[-1][key] == value
    found = [(fault.code, pointed_at(fault)) for fault in read(out)[1]]
    assert found == [("unfilled", "TODO")] * out.count("TODO")


def test_names_in_the_forward_string_are_matched_by_position(run, tmp_path):
    forward, marker, backward = PADDLE.partition("- backward_op")
    (tmp_path / "p.yaml").write_text(forward + marker + re.sub(r"\bx(\b|_)", r"w\1", backward))
    gradient = entries(run("import", "p.yaml", "--op", "blend").out)[1]
    assert (gradient["saves"], gradient["grads"]) == (["x", "trace"], ["x", "y"])


@pytest.mark.parametrize(
    ("declared", "native"),
    [
        ("float v = .5f", "float = 0.5"),
        ("float v = 1.0e-8f", "float = 1e-08"),
        ("float v = 2.", "float = 2.0"),
        ("float v = 1.0f/8", "float = 0.125"),
        ("float v = 1/2", "float = 0.0"),
        ("float v = -INFINITY", "float = -inf"),
        ("int v = -7 / 2", "int = -3"),
        ("int v = -7 % 2", "int = -1"),
        ("int v = 010", "int = 8"),
        ("int v = 0xFf", "int = 255"),
        ("int v = true", "int = 1"),
        ("int64_t v = 10000L", "int = 10000"),
        ("int64_t v = INT64_MAX", f"int = {2**63 - 1}"),
        ("float[] v = {1.0, 2}", "float[] = [1.0, 2.0]"),
        ('str[] v = {"a,b", ""}', 'str[] = ["a,b", ""]'),
        ('str v = "None"', 'str = "None"'),
        ('str v = "TODO"', 'str = "TODO"'),
        ("DataType v = phi::DataType::FLOAT16", "dtype = float16"),
        ("DataType v = DataType::COMPLEX64", "dtype = TODO"),
        ("Scalar v = false", "TODO = false"),
        ("int v = 1 << 9999999999", "int = TODO"),
        ("int v = INT64_MAX + 1", "int = TODO"),
        ("int v = 9**9**9", "int = TODO"),
        ("int v = 1 / 0", "int = TODO"),
        ("int v = 1_0", "int = TODO"),
        ("int v = 1e999", "int = TODO"),
        ("int v = exit(1)", "int = TODO"),
    ],
)
def test_defaults_follow_cpp_or_are_marked(run, tmp_path, declared, native):
    (tmp_path / "p.yaml").write_text(edit(PADDLE, "Scalar step = 1", declared))
    assert entries(run("import", "p.yaml", "--op", "nudge").out)[0]["args"]["v"] == native


@pytest.mark.parametrize(
    ("folder", "name", "words"),
    [
        ("paddle", "shards", ["`place` is a Place"]),
        ("oneflow", "park", ["`device` is a Device", "returns nothing"]),
        ("oneflow", "peak", ["overloaded", "--op peak:2"]),
    ],
)
def test_what_has_no_equivalent_is_named_and_nothing_is_written(run, tmp_path, folder, name, words):
    status, out, err = run("import", SAMPLES / folder, "--op", name, "--out", "new")
    assert (status, out) == (1, "")
    assert all(word in err for word in words), err
    assert not (tmp_path / "new").exists()


def test_what_the_native_reader_would_refuse_is_named(run, tmp_path):
    (tmp_path / "o.yaml").write_text('- {name: f, signature: "Tensor (Int a=1, Tensor x) => F"}')
    status, _, err = run("import", "o.yaml", "--op", "f")
    assert status == 1
    assert "`x` has no default, but follows `a`" in err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["paddle", "--op", "blned"], "did you mean `blend`?"),
        (["paddle", "--op", "blend_grad"], "with its forward, `blend`"),
        (["oneflow", "--op", "peak:3"], "2 signatures"),
        (["oneflow", "--op", "peak:1", "--op", "peak:2"], "one overload"),
        (["paddle"], "either `--op NAME` or `--all`"),
        (["features", "--op", "affine"], "one upstream dialect"),
        (["paddle", "--all", "--library", "a: b"], "cannot name a library"),
    ],
)
def test_wrong_usage(run, args, words):
    status, _, err = run("import", SAMPLES / args[0], *args[1:])
    assert status == 2
    assert words in err


def fill(folder, size="N"):
    for path in folder.glob("*.yaml"):
        text = (
            path.read_text()
            .replace(TENSOR, f"float32[{size}]")
            .replace("output: TODO", f"output: {{z: 'float32[{size}]'}}")
        )
        text = re.sub(r"(kernel|reference|infer_meta): TODO", r"\1: bodies.\1", text)
        text = re.sub(r" *(backward|random|saves|inplace): TODO\n", "", text)
        text = text.replace("grads: TODO", "grads: [x]")
        text = re.sub(r"TODO(?= = (true|false))", "bool", text)
        path.write_text(text.replace("TODO", "float"))
    (folder / "bodies.py").write_text(
        "def kernel(call): ...\ndef infer_meta(**a): ...\n"
        "def reference(**a): return a['x'] * a['lambda_'], a['y']\n"
    )


def test_filled_in_an_import_runs(run, tmp_path):
    (tmp_path / "names.yaml").write_text("- op : blend (mix)\n  attrs : {lambda : Weight}\n")
    files = SAMPLES / "paddle", "names.yaml"
    assert run("import", *files, "--op", "blend", "--out", "new").status == 0
    assert run("gen", "new").status == 1
    fill(tmp_path / "new")
    assert (run("check", "--strict", "new").status, run("gen", "new").status) == (0, 0)
    with imported(tmp_path / "new") as lib:
        x = np.array([2, 4], np.float32)
        assert lib.api.blend(x, x).tolist() == [1, 2]
        assert lib.api.mix(x, x, Weight=2.0).tolist() == [4, 8]


@pytest.mark.parametrize(
    ("files", "share"),
    [
        (["paddle/ops.yaml", "paddle/backward.yaml"], "443 of 469"),
        (["paddle/fused_ops.yaml", "paddle/fused_backward.yaml"], "80 of 80"),
        (["paddle", "op_compat.yaml"], "523 of 549"),
        (["oneflow/functional_api.yaml"], "617 of 735"),
    ],
)
def test_the_real_files_import_and_lack_only_their_marks(
    run, upstream_files, tmp_path, files, share
):
    status, _, err = run("import", *(upstream_files / f for f in files), "--all", "--out", "new")
    assert (status, err.splitlines()[-1]) == (0, f"{share} ops imported")
    found = json.loads(run("check", "--format", "json", "new").out)["diagnostics"]
    marks = sum(path.read_text().count("TODO") for path in (tmp_path / "new").glob("*.yaml"))
    assert [fault["code"] for fault in found if fault["severity"] == "error"] == [
        "unfilled"
    ] * marks
    # A list would bind a name anew at each position, and a single output cannot read such a name.
    fill(tmp_path / "new", size=4)
    status, _, err = run("check", "new")
    assert status == 0, err
