"""A library's own composites: declared, checked, generated, tested and called."""

import json
import re
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import opweld
from opweld import cli, primitives
from opweld.runtime.plan import Operand
from opweld.runtime.tracing.layouts import view_strides
from opweld.testing import isolation, planning
from opweld.testing.composites import case_of
from opweld.testing.faults import Fault
from support import blocks
from support.declarations import ROOT
from support.recording import frames

HEADER = "format: 1\nlibrary: demo\nops:\n"
ENTRY = """\
  - op: {name}
    dtypes: {{T: [float32, float64]}}
    args:
      x: T[*B, H]
      weight: T[H, H]
      p: float = 0.5
      group: group = null
    output:
      y: T[*B, H]
    require: [0 <= p <= 1]
    random: p > 0
    composite: bodies.{name}
"""
DOUBLE = """\
  - op: double
    dtypes: {T: [float32, float64]}
    args: {x: "T[*B, H]"}
    output: {y: "T[*B, H]"}
    compute: y = 2 * x
    backward: auto
"""
IMPORTS = "import os\nimport opweld\nfrom opweld.primitives import *\nfrom .generated import api\n"
SOUND = {
    "inner": """
    (a,), skip = fan_out(x, weight, activation="silu")
    return opweld.fused_bias_dropout_residual_layer_norm(
        api.double(a), skip, dropout_rate=p, generator=draw(rng)
    )""",
    "outer": """
    both = concatenate([x, api.inner(x, weight, p, group, generator=draw(rng))], -1)
    _, h = split(both, 2, -1)
    h = api.inner(h, permute(weight, (-1, 0)), p, generator=draw(rng, group))
    return opweld.fused_dropout_add(h, x, training=False)""",
}
ALIASING = {
    "returns_input": "return x",
    "returns_view": "return permute(permute(x, (1, 0)), (1, 0))",
    "passes_skip_through": """
    (y,), skip = fan_out(x, weight)
    return opweld.fused_residual_dropout_bias(y, skip, training=False)""",
}

FAULTY = {
    "wrong_shape": ("return reshape(x, (*x.shape, 1))", "body-mismatch", "is declared as"),
    "nothing": ("return None", "body-mismatch", "gave nothing for `y`"),
    "too_many": ("return x, x", "body-mismatch", "returned 2 values"),
    "in_one_case": ("return x if p else weight", "body-mismatch", "for `y`"),
    "with_a_group": (
        "return linear(x, x) if group else x",
        "body-fails",
        "linear: `x` and `weight`",
    ),
    "arithmetic": ("return x * 2", "body-fails", "a body has no operators"),
    "reads_data": ("return __import__('numpy').sum(x)", "body-fails", "cannot read data"),
    "takes_truth": ("return x if weight else None", "body-fails", "with `is None`"),
    "compares": ("return x if weight != None else None", "body-fails", "with `is None`"),
    "own_generator": ("return opweld.fused_dropout_add(x, x, p)", "body-fails", "primitives.draw"),
    "uses_raw": ("return api.raw.double(x).y", "body-fails", "not `raw` or `vjp`"),
    "exits": ("os._exit(3)", "body-fails", "ended Python with status 3"),
}


def write(folder, bodies, entries=None):
    folder.mkdir(exist_ok=True)
    entries = entries or "".join(ENTRY.format(name=name) for name in bodies)
    (folder / "ops.yaml").write_text(HEADER + DOUBLE + entries)
    functions = (f"def {k}(x, weight, p, group, rng): {v}\n" for k, v in bodies.items())
    (folder / "bodies.py").write_text(IMPORTS + "".join(functions))
    return folder


@pytest.fixture
def run(capsys):
    def run_command(*args):
        status = cli.run(list(map(str, args)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run_command


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("composites") / "nested_demo", SOUND | ALIASING)
    assert cli.run(["gen", str(folder)]) == 0
    sys.path.insert(0, str(folder.parent))
    yield import_module(folder.name)
    sys.path.remove(str(folder.parent))


def diagnostics(run, *args):
    return json.loads(run("check", "--run", "--format", "json", *args).out)["diagnostics"]


def test_check_locates_each_fault_and_ignores_the_generated_folder(run, tmp_path):
    bodies = {name: text.replace("api.raw", "raw") for name, (text, _, _) in FAULTY.items()}
    folder = write(tmp_path / "demo", SOUND | bodies)
    with (folder / "bodies.py").open("a") as file:
        file.write("from .generated import raw\nprint('noise')\n")
    (folder / "generated").mkdir()
    (folder / "generated" / "__init__.py").write_text("broken(")
    before = sorted(folder.rglob("*"))
    found = diagnostics(run, folder)
    assert sorted(folder.rglob("*")) == before
    assert len(found) == len(FAULTY)
    for name, (_, code, words) in FAULTY.items():
        (fault,) = (
            fault
            for fault in found
            if f"`{name}`" in fault["message"] or f"{name}:" in fault["message"]
        )
        assert (fault["code"], words in fault["message"]) == (code, True), fault
        with open(fault["file"]) as file:
            line = file.readlines()[fault["line"] - 1].strip()
        at_entry = name in ("too_many", "exits")
        place = "y: T" if code == "body-mismatch" else f"def {name}("
        assert line.startswith(f"composite: bodies.{name}" if at_entry else place), fault


@pytest.mark.parametrize(
    ("body", "is_faulty"),
    [
        ("return x if not weight else linear(x, weight)", True),
        ("return linear(x, weight or x)", True),
        ("return x if p and weight else None", True),
        ("return x if weight is None or not p else linear(x, weight)", False),
        ("weight = weight is None; return x if weight else x", False),
    ],
)
def test_check_finds_a_truth_test_without_running_anything(run, tmp_path, body, is_faulty):
    folder = write(tmp_path / "demo", {"f": body, "exits": FAULTY["exits"][0]})
    found = json.loads(run("check", "--format", "json", folder).out)["diagnostics"]
    line = (folder / "bodies.py").read_text().splitlines()[4]
    places = [(fault["code"], line[fault["column"] - 1 :][:6]) for fault in found]
    assert places == ([("body-fails", "weight")] if is_faulty else [])


def test_opweld_test_runs_bodies_with_a_group_too(run, tmp_path):
    folder = write(tmp_path / "grouped_demo", {"grouped": FAULTY["with_a_group"][0]})
    assert run("gen", folder).status == 0
    outcome = run("test", folder, "--op", "grouped", "--no-kernels")
    assert (outcome.status, "bodies.py:5: the body of `grouped` raises" in outcome.out) == (1, True)


def test_the_manuals_example(run, tmp_path):
    manual = (ROOT / "docs" / "composites.md").read_text()
    (folder := tmp_path / "manual_demo").mkdir()
    for text in re.findall(r"```\w+\n(# .*?)```", manual, re.DOTALL):
        (folder / text.split()[1]).write_text(text)
    assert run("gen", folder).status == 0
    assert "gradients match" in run("test", folder, "--calls", 4, "--no-kernels").out


PASSING = {
    "ops.yaml": HEADER
    + """\
  - op: pair
    args: {x: "float64[N, N]", y: "float64[N, N]"}
    output: {a: "float64[N, N]", b: "float64[N, N]"}
    kernel: bodies.plan
    reference: bodies.pair
    backward: pair_grad
  - op: first
    args: {x: "float64[N, N]", y: "float64[N, N]"}
    output: {a: "float64[N, N]"}
    composite: bodies.first
""",
    "backward.yaml": """\
format: 1
ops:
  - backward_op: pair_grad
    forward: pair
    grads: {x: x_grad, y: b_grad}
    kernel: bodies.plan
    reference: bodies.pair_grad
""",
    "bodies.py": IMPORTS
    + """\
def plan(call): raise NotImplementedError
def pair(x, y): return 2 * x, y.copy()
def pair_grad(x, y, a_grad, b_grad): return 2 * a_grad
def first(x, y): return api.pair(x, permute(y, (1, 0)))[0]
""",
}


def test_a_gradient_that_is_passed_through_from_an_unused_output(run, tmp_path, monkeypatch):
    (folder := tmp_path / "passing_demo").mkdir()
    for name, text in PASSING.items():
        (folder / name).write_text(text)
    assert run("gen", folder).status == 0
    monkeypatch.syspath_prepend(tmp_path)
    x, y = (torch.ones(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    import_module(folder.name).first(x, y).sum().backward()
    assert (x.grad.unique().tolist(), y.grad) == ([2.0], None)


def test_a_library_that_cannot_be_imported(run, tmp_path):
    folder = write(tmp_path / "demo", SOUND)
    (folder / "__init__.py").write_text("\nimport not_installed\n")
    (fault,) = diagnostics(run, folder)
    assert (fault["file"], fault["line"]) == (str(folder / "__init__.py"), 2)
    assert "No module named 'not_installed'" in fault["message"]


def test_a_body_that_does_not_finish(run, tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "TIME_LIMIT_SECONDS", 0.05)
    (fault,) = diagnostics(run, write(tmp_path / "demo", {"slow": "__import__('time').sleep(60)"}))
    assert "running `slow` did not finish" in fault["message"]


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        (
            "    random",
            "    reference: bodies.inner\n    random",
            "wrong-form",
            "`reference` cannot go",
        ),
        ("    random", "    backward: auto\n    random", "wrong-form", "`backward` cannot go with"),
        ("    random", "    layout: {y: [-1]}\n    random", "wrong-form", "`layout` cannot go"),
        ("group = null", "group", "invalid-default", "one group that a call may leave out"),
        ("group = null", "group[] = null", "invalid-default", "one group"),
        ("[0 <= p <= 1]", "[group > 0]", "wrong-type", "`group` is a group"),
        ("composite: bodies.inner", "compute: y = x", "wrong-type", "only a `composite`"),
        ("    random: p > 0\n", "", "wrong-parameters", "takes `rng`"),
        ("bodies.inner", "inner", "syntax", "expected `module.function`"),
    ],
)
def test_a_faulty_declaration(run, tmp_path, old, new, code, words):
    entry = ENTRY.format(name="inner").replace(old, new)
    (fault,) = diagnostics(run, write(tmp_path / "demo", SOUND, entry))
    assert (fault["code"], words in fault["message"]) == (code, True), fault


def test_show_reads_back_and_diff_sees_the_body(run, tmp_path):
    old = write(tmp_path / "old", {"inner": "..."})
    shown = run("show", "inner", old).out
    new = write(tmp_path / "new", {}, "".join(f"  {line}\n" for line in shown.splitlines()))
    assert run("diff", old, new).out == "no changes\n"
    write(new, {}, ENTRY.format(name="inner").replace("bodies.inner", "bodies.other"))
    assert "compatible: inner: `composite` is now `bodies.other`" in run("diff", old, new).out
    text = (old / "ops.yaml").read_text()
    as_composite = text.replace("compute: y = 2 * x\n    backward: auto", "composite: a.b")
    (new / "ops.yaml").write_text(as_composite)
    breaks = [
        line for line in run("diff", old, new).out.splitlines() if line.startswith("breaking")
    ]
    assert breaks == ["breaking: double: the gradient op `double_grad` is removed"]


def test_nested_composites_pass_the_generic_checks(library):
    result = opweld.testing.check_op(library, "outer", calls=6, kernels=False)
    assert result.gradients == ("weight", "x")


def test_the_tape_and_autograd_agree_on_nested_composites(library, backend):
    arguments = blocks.normal({"x": (3, 8), "weight": (8, 8)}) | {"generator": blocks.STATE}
    out, pullback = opweld.vjp(library.outer, **arguments)
    (got,), grads = blocks.differentiate(backend, library.outer, arguments, [np.cos(out)])
    np.testing.assert_allclose(got, out, rtol=1e-10)
    for name, grad in pullback(np.cos(out)).items():
        np.testing.assert_allclose(grads[name], grad, rtol=1e-9)


@pytest.mark.parametrize("name", ALIASING)
def test_a_body_neither_returns_nor_writes_to_the_callers_memory(library, backend, name):
    x, weight, dy = (backend.array(np.ones((2, 2))) for _ in range(3))
    arguments = {"x": x, "weight": weight, "p": 0}
    getattr(library, name)(**arguments)[...] = 9
    _, grads = backend.differentiate(getattr(library, name), arguments, [dy])
    opweld.vjp(getattr(library, name), **arguments)[1](dy)["x"][...] = 9
    assert (grads["x"] == (3 if "skip" in name else 1)).all()
    assert all((backend.host(array) == 1).all() for array in (x, weight, dy))


def test_a_body_is_traced_once_and_is_one_node_of_autograd(library):
    x, weight = (torch.ones(5, 5, requires_grad=True) for _ in range(2))
    with frames() as entered:
        results = [library.outer(x, weight, 0.25) for _ in range(3)]
    assert entered.count("trace") == 1
    assert {type(node).__name__ for node, _ in results[0].grad_fn.next_functions} == {
        "AccumulateGrad"
    }


def test_raw_and_infer_meta(library):
    x = torch.ones(3, 4, requires_grad=True)
    assert not library.raw.outer(x, torch.eye(4)).y.requires_grad
    metas = opweld.Meta((3, 4), "float32"), opweld.Meta((4, 4), "float32")
    assert library.infer_meta.outer(*metas, group=object()).y == metas[0]


def test_build_plans_the_inner_kernels_with_their_strides(library):
    arguments = {"x": opweld.Meta((3, 6), "float32"), "weight": opweld.Meta((6, 6), "float32")}
    plans = list(planning.plans(library.outer, arguments, planning.ARCHITECTURES["sm_90"]))
    inner = ["fused_dropout_act_bias", "double", "fused_bias_dropout_residual_layer_norm"]
    assert [plan.op.name for plan in plans[::2]] == [*inner, *inner, "fused_dropout_add"]
    assert all(plan.op.name.endswith("_grad") for plan in plans[1::2])
    assert plans[10].call.inputs["residual"][2:] == ((12, 1), 8)


def test_the_gpu_check_of_a_composite_passes_right_results_and_fails_wrong_ones():
    arguments = blocks.feedforward_arguments(np.float16) | {"activation": "gelu"}
    case = case_of(opweld.fused_feedforward, arguments)
    case.hold_results(torch.tensor, np.asarray)
    with pytest.raises(Fault, match="with kernels, `out` of `fused_feedforward` is off by"):
        case.hold_results(torch.tensor, lambda array: np.asarray(array * 1.1))


def test_a_wrong_result_is_refused_when_it_is_called(tmp_path, monkeypatch):
    folder = write(tmp_path / "wrong_demo", {"wrong": "return weight"})
    cli.run(["gen", str(folder)])
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"wrong: `bodies.wrong` gave float64\[2, 2\] for `y`"):
            import_module("wrong_demo").wrong(np.ones((3, 2)), np.eye(2))


@pytest.mark.parametrize(
    ("grad", "error"),
    [(np.ones((2, 3)), ValueError), (np.ones((2, 2), "f"), TypeError), (torch.eye(2), TypeError)],
)
def test_a_wrong_output_gradient(grad, error):
    with pytest.raises(error, match="fc: `out_grad` must"):
        opweld.vjp(opweld.fc, np.eye(2), np.eye(2))[1](grad)


X = np.zeros((2, 6))


@pytest.mark.parametrize(
    ("name", "args", "words"),
    [
        ("linear", (X, X), r"shapes \[..., K\] and \[K, N\]"),
        ("linear", (X, X.T.astype("f")), "`weight` must have dtype float64"),
        ("linear", (X.astype(int), X.T), "`x` must have dtype float16 or"),
        ("linear", (X, X.T, X[0]), r"`bias` must have shape \[2\]"),
        ("linear", (X, torch.zeros(6, 2)), "`weight` must be a NumPy array"),
        ("linear", (X, X.T, None, "tanh"), "`activation` must be one of"),
        ("fan_out", (X, X.T, None, "none", 3), "3 equal parts"),
        ("reshape", (X, (-2, -6)), "cannot have shape"),
        ("permute", (X, (0, 0)), "each of the 2 axes"),
        ("split", (X, 2, 2), "`axis` is 2"),
        ("concatenate", ([X, X.T], 0), "differ only along axis 0"),
        ("all_reduce", (X, "ranks"), "`group` must be None"),
        ("draw", (blocks.STATE,), "a composite body's `rng`"),
    ],
)
def test_a_primitive_names_what_is_wrong(name, args, words):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{words}"):
        getattr(primitives, name)(*args)


def test_fan_out_has_first_and_second_derivatives_with_parts_unused():
    def two_of_three(*operands):
        (first, _, last), _ = primitives.fan_out(*operands, parts=3)
        return first, last

    torch.manual_seed(0)
    shapes = (2, 3), (3, 6), (6,)
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(two_of_three, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(two_of_three, operands)


def test_a_reshape_is_outlined_as_a_view_exactly_when_numpy_makes_one():
    rng = np.random.default_rng(0)
    for _ in range(500):
        sizes = rng.choice([1, 2, 3, 4], rng.integers(1, 5))
        array = np.zeros(sizes * rng.choice([1, 1, 2], len(sizes)), np.int8)
        array = array[tuple(map(slice, sizes))].transpose(rng.permutation(len(sizes)))
        shape = [1] * int(rng.integers(1, 5))
        for size in sizes:
            shape[rng.integers(len(shape))] *= int(size)
        reshaped = array.reshape(shape)
        strides = view_strides(Operand(array.shape, array.dtype, array.strides), shape)
        assert (strides is not None) == np.shares_memory(array, reshaped)
        if strides:
            assert all(
                a == b or n == 1 for a, b, n in zip(strides, reshaped.strides, shape, strict=True)
            )


def test_the_manuals_loss_behind_a_linear_layer(command, tmp_path):
    text = (ROOT / "docs" / "composites.md").read_text().partition("## A loss behind")[2]
    (tmp_path / "focal").mkdir()
    for block in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)[:2]:
        (tmp_path / "focal" / block.split()[1]).write_text(block)
    assert (command("check", "--strict", "focal").status, command("gen", "focal").status) == (0, 0)
    result = opweld.testing.check_op(tmp_path / "focal", "linear_focal_loss", kernels=False)
    assert opweld.testing.check_op(tmp_path / "focal", "focal_loss", kernels=False).gradients
    assert result.gradients == ("weight", "x")
