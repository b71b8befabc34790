"""`opweld diff`: what breaks a caller, and what does not."""

import shutil
import subprocess

import pytest

from support.declarations import FEATURES, FORWARD, NATIVE, ONEFLOW, PADDLE, SAMPLES, edit

ALPHA = "alpha: float = 1.0"
NO_GRADIENT = NATIVE.partition("    backward:")[0]


def key(line, base=NATIVE):
    return edit(base, "    kernel:", f"    {line}\n    kernel:")


def argument(line, base=NATIVE):
    return edit(base, ALPHA, f"{ALPHA}\n      {line}")


def output(line, base=NATIVE):
    return edit(base, "y: T[*B, H]", f"y: T[*B, H]\n      {line}")


def require(rule, base=NATIVE):
    return key(f"require: ['{rule}']", base)


def with_input(base):
    return edit(argument("c: T[H]", base), "[weight]", "[weight, c]")


ENUM = argument("mode: enum(up, down) = up")
TWO_OUTPUTS = output("z: T[H]")
WIDE = edit(NATIVE, "float32]", "float32]\n      W: [T, acc(T)]", "weight: T", "weight: W")
BROADCAST = edit(NATIVE, "weight: T[H]", "weight: T[~H]")
RENAMED = NATIVE.replace("weight", "gain")
FORMULA = NATIVE.partition("    kernel:")[0] + "    compute: y = x * weight\n"
DERIVED = FORMULA + "    backward: auto\n"
SINGLE = edit(NATIVE, "float16, ", "")

BREAKING = [
    (NATIVE, NATIVE.replace("    kernel:", "    x-was:", 1), "scale: `kernel` is removed"),
    (NATIVE, "    x-was:".join(NATIVE.rsplit("    kernel:", 1)), "gradient's `kernel` is removed"),
    (NATIVE, key("values: {x: x > 0}"), "`x` must now have x > 0"),
    (FORMULA + "    absent: {weight: 1}\n", FORMULA, "`weight` read as 1.0 and reads as 0.0"),
    (NATIVE, NATIVE.replace("scale", "other"), "scale: the op is removed"),
    (NATIVE, edit(NATIVE, f"      {ALPHA}\n", ""), "the argument `alpha` is removed"),
    (NATIVE, RENAMED, "the argument `weight` is removed"),
    (TWO_OUTPUTS, NATIVE, "the output `z` is removed"),
    (NATIVE, edit(NATIVE, "float16, ", ""), "float16 for `x`, `weight` is no longer accepted"),
    (WIDE, NATIVE, "(x: float16, weight: float32)"),
    (NATIVE, edit(NATIVE, "y: T", "y: acc(T)"), "`y` was float16 and is float32"),
    (ENUM, edit(ENUM, "up, down", "up"), "the value `down` of `mode` is removed"),
    (NATIVE, NO_GRADIENT, "the gradient of `x` is removed"),
    (NATIVE, edit(NATIVE, "grads: [x, weight]", "grads: [x]"), "the gradient of `weight` is"),
    (NATIVE, edit(NATIVE, "1.0", "2.0"), "the default of `alpha` was 1.0 and is 2.0"),
    (NATIVE, edit(NATIVE, " = 1.0", ""), "`alpha` must now be given"),
    (NATIVE, edit(NATIVE, "float = 1.0", "int = 1"), "the type of `alpha` was float and is int"),
    (NATIVE, edit(NATIVE, ALPHA, f"beta: int = 0\n      {ALPHA}"), "`alpha` moves from position 3"),
    (NATIVE, key("keyword_only: [alpha]"), "`alpha` is now keyword-only"),
    (NATIVE, key("keyword_only: [n]", argument("n: int")), "the required argument `n` is added"),
    (NATIVE, edit(NATIVE, "    optional: [weight]\n", ""), "`weight` is no longer optional"),
    (TWO_OUTPUTS, edit(NATIVE, "      y:", "      z: T[H]\n      y:"), "outputs are reordered"),
    (NATIVE, TWO_OUTPUTS, "`z` is added, which changes what a call returns"),
    (TWO_OUTPUTS, key("intermediate: [z]", TWO_OUTPUTS), "`z` is now intermediate"),
    (TWO_OUTPUTS, key("when: {z: alpha > 0}", TWO_OUTPUTS), "returned always, and is now when"),
    (NATIVE, NATIVE.replace("*B", "B"), "cannot be proved that it is no narrower"),
    (NATIVE, NATIVE.replace("*B", "*B, L"), "the shape of `x` was [*B, H] and is [*B, L, H]"),
    (NATIVE, edit(NATIVE, "x: T[*B, H]", "x: T[H, *B]"), "the shape of `x`"),
    (edit(NATIVE, "T[H]", "T[K]"), NATIVE, "the shape of `weight` was [K] and is [H]"),
    (BROADCAST, NATIVE, "the shape of `weight`"),
    (BROADCAST, edit(NATIVE, "T[H]", "T[K]"), "the shape of `weight`"),
    (NATIVE, edit(NATIVE, "y: T[*B, H]", "y: T[*B, H + 1]"), "the shape of `y`"),
    (key("let: {D: H}", output("z: T[D]")), key("let: {D: 2 * H}", output("z: T[D]")), "of `z`"),
    (NATIVE, require("alpha > 0"), "`alpha > 0` is new; counted as breaking"),
    (require("alpha >= 0"), require("alpha > 0"), "`alpha > 0`"),
    (require("H > 1"), key("require: [{rule: H > 2, means: three columns}]"), "`H > 2`"),
    (require("0 <= alpha <= 2"), require("0 <= alpha <= 1"), "`0 <= alpha <= 1`"),
    (require("H % 4 == 0"), require("H % 8 == 0"), "`H % 8 == 0`"),
    (require("H in (1, 2)"), require("H in (1,)"), "`H in (1,)`"),
    (require("H > 1 or alpha > 1"), require("H > 1"), "`H > 1`"),
    (require("weight.ndim == 1 and H > 1"), require("H > 1"), "`H > 1`"),
    (NATIVE, require("n > 0", argument("n: int = 0")), "`n > 0`"),
    (key("random: alpha > 0"), NATIVE, "the argument `generator` is removed"),
    (key("aliases: {old: scale}"), NATIVE, "the alias `old` is removed"),
    (key("aliases: {a: alpha}"), key("aliases: {a: x}"), "no longer an alias of `alpha`"),
    (key("aliases: {u: up}", ENUM), key("aliases: {u: down}", ENUM), "now means `down`"),
    (NATIVE, key("infer_meta: a.b"), "cannot be proved"),
    (NATIVE, edit(NATIVE, "demo", "other"), "demo: the library is renamed `other`, so `torch.ops."),
    (FORMULA, edit(FORMULA, "x * weight", "dropout(x, 0.5)"), "may need a key under JAX"),
    (
        NATIVE,
        key("aliases: {weight: gain}", RENAMED),
        "`weight` is renamed `gain`: its alias serves the function, `raw` and `infer_meta`, but "
        "not `torch.ops` keywords, nor the keywords of `scale_grad`, nor `vjp`'s gradients",
    ),
    (NATIVE, edit(NATIVE, "saves: [x, weight]", "saves: [y]"), "the gradient now saves y"),
    (edit(NATIVE, "grads: [x, weight]", "grads: [x]"), NATIVE, "`weight` now gets a gradient"),
    (NATIVE, NATIVE.replace("scale_grad", "slope"), "the gradient op `scale_grad` is removed"),
    (NATIVE, with_input(NATIVE), "in `torch.ops`, for `scale_grad`, the required argument `c_sh"),
    (
        NO_GRADIENT,
        key("when: {z: present(c)}", output("z: T[H]", with_input(NO_GRADIENT))),
        "`torch.ops` returns one more result",
    ),
    (NATIVE, key("let: {D: 8 // H}"), "`D`, which is `8 // H`, may have no value"),
    (NATIVE, key("let: {D: 'broadcast(B, [H])'}"), "`broadcast(B, [H])`, may have no value"),
    (require("0 < H < 8 // H or alpha > 0"), key("let: {D: 8 // H}"), "`8 // H`, may have no"),
    (NATIVE, key("autocast: keep"), "under autocast to float16, the output `y` was float16"),
    (edit(NATIVE, "float = 1.0", "int = 1"), NATIVE, "but not a symbolic size"),
    (PADDLE, edit(PADDLE, "op : nudge", "op : poke"), "nudge: the op is removed"),
    (PADDLE, edit(PADDLE, "0.5f", "0.25f"), "the default of `lambda` was 0.5f and is 0.25f"),
    (PADDLE, edit(PADDLE, "Scalar step = 1, ", ""), "the argument `step` is removed"),
    (PADDLE, edit(PADDLE, "Tensor x, Scalar", "Tensor x, int n, Scalar"), "required argument `n`"),
    (PADDLE, edit(PADDLE, "int64_t cap", "int cap"), "was int64_t and is int"),
    (PADDLE, edit(PADDLE, "  optional : gate\n", ""), "`gate` is no longer optional"),
    (PADDLE, edit(PADDLE, "(out), Tensor (trace)", "(trace), Tensor(out)"), "are reordered"),
    (PADDLE, edit(PADDLE, ", Tensor(y_grad)", ""), "the gradient of `y` is removed"),
    (PADDLE, edit(PADDLE, "  backward : blend_grad\n", ""), "the gradient `blend_grad` is removed"),
    (PADDLE, edit(PADDLE, "  inplace : (x -> out)\n", ""), "the in-place form is removed"),
    (ONEFLOW, edit(ONEFLOW, "reach=1, *,", "reach=2, *,"), "the default of `reach`"),
    (ONEFLOW, edit(ONEFLOW, "Int32List[2] reach=1, *", "*, Int32List[2] reach=1"), "keyword-only"),
    (ONEFLOW, edit(ONEFLOW, "Tensor dy, Tensor x", "Tensor x, Tensor dy"), "are reordered"),
    (ONEFLOW, edit(ONEFLOW, "bind_python: True", "bind_python: False"), "no longer be called"),
    (ONEFLOW, edit(ONEFLOW, '"Tensor (Tensor x, Scalar floor) => ScalarPeak",', ""), "overload"),
    (
        ONEFLOW,
        edit(ONEFLOW, "    [\n", '    ["Tensor (Tensor x, Float a) => A",\n'),
        "tried before",
    ),
]

COMPATIBLE = [
    (FORMULA, edit(FORMULA, "x * weight", "x + weight"), "its formula has changed"),
    (
        NO_GRADIENT,
        NO_GRADIENT + FORWARD.partition("    backward:")[0].replace("op: scale", "op: b"),
        "b: the op is added",
    ),
    (NATIVE, argument("beta: float = 0"), "the optional argument `beta` is added"),
    (NATIVE, require("0 <= n < 4", argument("n: int = 0")), "every old call meets it"),
    (NATIVE, require("n > 0", argument("n: int = null")), "every old call meets it"),
    (NATIVE, edit(argument("n: int = 1"), "y: T[*B, H]", "y: T[*B, H * n]"), "`n` is added"),
    (
        NATIVE,
        edit(argument("t: bool = false"), "y: T[*B, H]", "y: T[H, *B] if t else T[*B, H]"),
        "`t` is added",
    ),
    (NO_GRADIENT, with_input(NO_GRADIENT), "the optional argument `c` is added"),
    (NATIVE, key("let: {D: 8 // (H + 1), E: 'x.shape[-1]'}"), "only its doc"),
    (require("H > 0"), key("let: {D: 8 // H}", require("H > 0")), "only its doc"),
    (NATIVE, key("random: p > 0", argument("p: float = 0")), "no old call starts to draw"),
    (key("random: alpha > 0"), key("random: alpha > 1"), "no old call starts to draw"),
    (require("alpha <= 1"), key("random: alpha > 1", require("alpha <= 1")), "no old call starts"),
    (ENUM, key("random: mode == left", edit(ENUM, "down", "down, left")), "no old call starts"),
    (
        require("mode == up", ENUM),
        key("aliases: {up: rise}", require("mode == up", ENUM).replace("up", "rise")),
        "the value `rise` of `mode` is added",
    ),
    (DERIVED, DERIVED.replace("scale", "times") + "    aliases: {scale: times}\n", "is renamed"),
    (SINGLE, key("autocast: keep", SINGLE), "`autocast` is now `keep`, which changes no output"),
    (NATIVE, key("intermediate: [z]", TWO_OUTPUTS), "the intermediate output `z` is added"),
    (NATIVE, edit(NATIVE, "float32]", "float32, float64]"), "float64 for `x`, `weight` is now"),
    (*(edit(text, "float16", "float16, bfloat16") for text in (NATIVE, WIDE)), "are now accepted"),
    (ENUM, edit(ENUM, "up, down", "left, up, down"), "the value `left` of `mode` is added"),
    (ENUM, key("aliases: {up: rise}", ENUM.replace("up", "rise")), "`rise` of `mode` is added"),
    (NO_GRADIENT, NATIVE, "the gradient of `x` is added"),
    (ENUM, edit(ENUM, "enum(up, down)", "str"), "was enum(up, down) and is str"),
    (edit(NATIVE, " = 1.0", ""), NATIVE, "`alpha` may now be left out"),
    (key("keyword_only: [alpha]"), NATIVE, "may now be given by position"),
    (
        NATIVE,
        key(
            "aliases: {scale: times}",
            edit(NATIVE, "op: scale", "op: times", "d: scale\n", "d: times\n"),
        ),
        "the op is renamed `times`",
    ),
    (require("H > 1"), require("H > 1").replace("H", "W").replace("T", "U"), "no narrower"),
    (
        NATIVE,
        edit(NATIVE, "1.0", "1e0", "    dtypes:", "    doc: Scales.\n    dtypes:"),
        "only its doc",
    ),
    (NATIVE.replace("*B", "M"), NATIVE, "was [M, H] and is [*B, H], which is no narrower"),
    (NATIVE, BROADCAST, "no narrower"),
    (NATIVE, edit(NATIVE, "weight: T[H]", "weight: T[~*B, ~H]"), "no narrower"),
    (NATIVE, edit(NATIVE, "T[H]", "T[K]"), "no narrower"),
    (BROADCAST, edit(NATIVE, "T[H]", "T[*K]"), "no narrower"),
    (require("alpha > 0"), NATIVE, "the requirement `alpha > 0` is removed"),
    (require("0 < alpha <= 1"), require("alpha >= 0 and 2 > alpha"), "every old call meets it"),
    (require("H > 1"), key("require: [{rule: H > 1, means: two columns}]"), "its documentation"),
    (require("H % 8 == 0"), require("H % 4 == 0"), "every old call meets it"),
    (require("H in (1, 2)"), require("H in (1, 2, 3) or alpha > 0"), "every old call meets it"),
    (NATIVE, edit(NATIVE, "bodies.plan", "bodies.fast"), "`kernel` is now `bodies.fast`"),
    (PADDLE, edit(PADDLE, "axes = {}", "axes = {}, bool b = true"), "optional argument `b`"),
    (PADDLE, edit(PADDLE, "int[] taps", "IntArray taps"), "was int[] and is IntArray"),
    (PADDLE, edit(PADDLE, "func : nudge", "func : fast"), "`kernel` has changed"),
    (ONEFLOW, edit(ONEFLOW, "Int32 dim", "Int64 dim"), "was Int32 and is Int64"),
    (
        ONEFLOW,
        edit(ONEFLOW, "\n    ]", '"Tensor (Tensor x) => A"]'),
        "(Tensor x) -> Tensor` is added",
    ),
]

TWINS = edit(ONEFLOW, "\n    ]", '"Tensor (Tensor x, Scalar floor) => Again"]')


@pytest.fixture
def diff(run, tmp_path):
    def compare(old, new):
        for name, text in (("old", old), ("new", new)):
            (tmp_path / name).mkdir()
            (tmp_path / name / "ops.yaml").write_text(text)
        return run("diff", "old", "new")

    return compare


@pytest.mark.parametrize("case", BREAKING, ids=lambda case: case[2])
def test_a_breaking_change_fails_and_is_named(diff, case):
    status, out, err = diff(*case[:2])
    assert (status, err) == (1, "")
    assert any(line.startswith("breaking:") and case[2] in line for line in out.splitlines()), out


@pytest.mark.parametrize("case", COMPATIBLE, ids=lambda case: case[2])
def test_a_compatible_change_passes_and_is_named(diff, case):
    status, out, err = diff(*case[:2])
    assert (status, err) == (0, ""), out
    assert case[2] in out


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FEATURES, "# A comment.\n" + FEATURES),
        (PADDLE, edit(PADDLE, "0.5f", ".5", "(2 << 12) - 1", "8191L", "(x -> out)", "(x->out)")),
        (TWINS, TWINS),
    ],
    ids=["native", "paddle", "repeated overload"],
)
def test_no_changes(diff, old, new):
    assert diff(old, new) == (0, "no changes\n", "")


def test_editing_only_the_docs_of_any_feature_passes(diff):
    new = edit(FEATURES, "    doc: x * scale + bias.\n", "")
    status, out, _ = diff(FEATURES, new.replace("    output:", "    doc: New.\n    output:"))
    assert (status, out.count("only its documentation")) == (0, 6), out


def test_a_long_chain_of_lets_is_not_written_out(diff):
    lets = ", ".join(f"a{i + 1}: a{i} * a{i} + a{i}" for i in range(200))
    old = require("a200 > 1", key(f"let: {{a0: H, {lets}}}"))
    assert diff(old, edit(old, "a200 > 1", "a200 > 0")).status == 0


def test_faults_stop_the_comparison(diff):
    status, out, err = diff(NATIVE, edit(NATIVE, "optional", "optinal"))
    assert (status, out) == (1, "")
    assert "error[unknown-key]" in err


def test_dialects_cannot_be_mixed(diff):
    assert diff(PADDLE, NATIVE) == (2, "", "error: cannot compare Paddle files with native files\n")


def test_old_may_be_a_git_revision(run, commit, make_library):
    commit()
    folder = make_library(name="src/my lib")
    assert run("diff", "HEAD").out.startswith("compatible: scale: the op is added\n")
    commit()
    assert run("diff", "HEAD") == (0, "no changes\n", "")
    make_library(edit(FORWARD, "1.0", "2.0"), name="src/my lib")
    for args in ([], [folder], [folder / "backward.yaml"]):
        assert run("diff", "HEAD", *args)[:2] == (
            1,
            "breaking: scale: the default of `alpha` was 1.0 and is 2.0\n1 change, 1 breaking\n",
        )
    status, _, err = run("diff", "no-such-branch")
    assert status == 2
    assert "neither a path nor a git revision" in err


def test_before_the_first_commit_everything_is_added(run, commit, make_library):
    make_library()
    subprocess.run(["git", "init", "-q"], check=True)
    assert run("diff", "HEAD")[:2] == (
        0,
        "compatible: scale: the op is added\n1 change, none breaking\n",
    )


def test_a_fault_in_a_revision_is_located_there(run, commit, make_library):
    make_library(edit(FORWARD, "optional", "optinal"))
    commit()
    make_library()
    assert run("diff", "HEAD").err.startswith("HEAD:demo/ops.yaml:13:5: error[unknown-key]")


def test_a_revision_of_upstream_files(run, commit, tmp_path):
    folder = shutil.copytree(SAMPLES / "paddle", tmp_path / "paddle")
    commit()
    (folder / "backward.yaml").unlink()
    assert "blend_grad: the backward op is removed" in run("diff", "HEAD", folder).out


@pytest.mark.parametrize("folder", ["paddle", "oneflow"])
def test_the_real_files_equal_themselves(run, upstream_files, folder):
    assert run("diff", *[upstream_files / folder] * 2) == (0, "no changes\n", "")
