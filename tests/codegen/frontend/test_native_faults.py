"""Each mistake in a native declaration gives one diagnostic, at the text that is wrong."""

import math

import pytest

from support.declarations import NATIVE, edit, only, pointed_at, read, valid


def extra(line):
    return "    optional:", f"    {line}\n    optional:"


ALPHA = "alpha: float = 1.0"

# The edit, the code, the text pointed at, and words of the message or its hint.
FAULTS = [
    (("optional:", "optinal:"), "unknown-key", "optinal", "did you mean `optional`?"),
    (("float32]", "flaot32]"), "unknown-dtype", "flaot32", "did you mean `float32`?"),
    (("y: T[*B, H]", "y: T[*B, N]"), "unbound-name", "N", "`N` is unbound"),
    (("y: T[*B, H]", "y: T[*B, h]"), "unbound-name", "h", "did you mean `H`?"),
    (("x: T[*B, H]", "x: T[*B, H"), "syntax", "[", "never closed"),
    (("y: T[*B, H]", "y: T[B, H]"), "wrong-type", "B", "put `*` before it"),
    (("y: T[*B, H]", "y: T[*B, ~H]"), "wrong-type", "T[*B, ~H]", "cannot broadcast"),
    (("y: T[*B, H]", "y: T[*B, H / 2]"), "wrong-type", "H / 2", "a float"),
    (("y: T[*B, H]", "y: T[*B, 2**H]"), "unsupported-expression", "2**H", "not part of"),
    (("y: T[*B, H]", "y: T[*weight.shape]"), "maybe-absent", "weight", "present(weight)"),
    (("y: T[*B, H]", "y: T[...]"), "unsupported-expression", "...", "`infer_meta`"),
    (("[weight]", "[wieght]"), "unknown-name", "wieght", "did you mean `weight`?"),
    (("[weight]", "[weight, alpha]"), "wrong-type", "alpha", "= null"),
    (("[weight]", "weight, x"), "unknown-name", "weight, x", "[weight, x]"),
    (("[weight]", "[x, weight]"), "maybe-absent", None, "absent"),
    (("weight: T[H]", "weight: Tensor"), "unknown-type", "Tensor", "needs a shape"),
    ((ALPHA, "alpha: flaot = 1"), "unknown-type", "flaot", "did you mean `float`?"),
    ((ALPHA, "alpha: int = 1.5"), "invalid-default", "1.5", "an integer"),
    ((ALPHA, "alpha: int = 9223372036854775808"), "invalid-default", None, "64 bits"),
    ((ALPHA, "alpha: enum(up, down) = dwon"), "invalid-default", "dwon", "`down`"),
    ((ALPHA, "alpha: enum(a_b, aB)"), "duplicate-name", "aB", "spelt like `a_b`"),
    ((ALPHA, f"{ALPHA}\n      beta: float"), "signature", "beta", "follows `alpha`"),
    ((ALPHA, "lambda: float"), "invalid-name", "lambda", "use `lambda_`"),
    ((ALPHA, "needs: float"), "invalid-name", "needs", "use `needs_`"),
    ((ALPHA, "Meta: float"), "invalid-name", "Meta", "use `Meta_`"),
    ((ALPHA, "ScaleParams: bool"), "invalid-name", "ScaleParams", "reserved"),
    ((ALPHA, "_check: float"), "invalid-name", "_check", "use `check`"),
    ((ALPHA, "y_grad: float"), "duplicate-name", "scale_grad", "`y_grad`"),
    ((ALPHA, "int: int\n      int_: int"), "duplicate-name", "int_", "spelt like `int`"),
    (("op: scale", "op: a-b", "d: scale\n", "d: a-b\n"), "invalid-name", "a-b", "use `a_b`"),
    (("op: scale", "op: raw", "d: scale\n", "d: raw\n"), "invalid-name", "raw", "use `raw_`"),
    (("bodies.scale\n", "os.system('x')\n"), "syntax", None, "`module.function`"),
    (("    reference: bodies.scale\n", ""), "missing-key", "op", "needs `reference`"),
    (extra("require: [__import__(1)]"), "unknown-name", "__import__", "no function"),
    (extra("require: [x.__class__]"), "unsupported-expression", None, "not part of"),
    (extra("require: [alpha]"), "wrong-type", "alpha", "a condition"),
    (extra("require: [{rule: alpha, means: a}]"), "wrong-type", "alpha", "a condition"),
    (extra("require: [{rule: H > 1, mean: a}]"), "unknown-key", "mean", "did you mean `means`?"),
    (extra("require: [{means: a}]"), "missing-key", "means", "an item of `require` needs `rule`"),
    (extra("require: [{rule: H > 1, means: [a]}]"), "wrong-form", "[", "expected one value"),
    (extra("require: [[H > 1]]"), "wrong-form", "[", "expected one value"),
    (extra("random: H > 1"), "wrong-type", "H > 1", "only on attributes"),
    (extra("aliases: {a: alpah}"), "unknown-name", "alpah", "did you mean `alpha`?"),
    (extra("aliases: {x: alpha}"), "duplicate-name", "x", "an argument"),
    (extra("intermediate: [y]"), "signature", None, "neither optional nor intermediate"),
    (extra("when: [y]"), "wrong-form", "[", "expected a mapping"),
    (("grads: [x, weight]", "grads: [x, y]"), "not-differentiable", "y", "`y`, an output"),
    (("grads: [x, weight]", "grads: [alpha]"), "unknown-name", "alpha", "a tensor input"),
    (("grads: [x, weight]", "grads: [[x]]"), "wrong-form", "[", "one value"),
    (("grads: [x, weight]", "grads: {x: d, weight: d}"), "wrong-type", "d", "`weight`"),
    (("weight: T[H]", "weight: int32[H]"), "not-differentiable", "weight", "int32"),
    (("saves: [x, weight]", "saves: [z]"), "unknown-name", "z", "`z`"),
    (("saves: [x, weight]", "saves: [x or y]"), "unknown-name", None, "`saves`"),
    (("    backward: scale_grad\n", ""), "one-way-link", "scale", "nothing links to `scale_grad`"),
    (("forward: scale", "forward: scael"), "unknown-name", "scael", "did you mean `scale`?"),
    (("backward: scale_grad", "backward: [a]"), "wrong-form", None, "one value"),
]


@pytest.mark.parametrize(("change", "code", "text", "words"), FAULTS, ids=str)
def test_a_fault_is_named_where_it_is(change, code, text, words):
    library, diagnostics = read(edit(NATIVE, *change))
    assert library is None
    assert any(d.code == code and words in f"{d.message} {d.hint}" for d in diagnostics), (
        diagnostics
    )
    if text:
        assert [pointed_at(diagnostic) for diagnostic in diagnostics] == [text]


def test_the_form_of_an_error():
    assert str(only(edit(NATIVE, "[weight]", "[wieght]"))) == (
        "ops.yaml:13:16: error[unknown-name]: `optional` names `wieght`, which is not an argument "
        "or output of `scale`\n"
        "   13 |     optional: [wieght]\n"
        "      |                ^^^^^^ did you mean `weight`?"
    )


def test_every_fault_is_reported_in_one_run_in_order():
    text = edit(
        NATIVE,
        *("float32]", "flaot32]", "= 1.0", "= one", "y: T[*B, H]", "y: T[*B, N]"),
        *("optional:", "optinal:", "saves: [x,", "saves: [z,", "grads: [x,", "grads: [y,"),
    )
    found = [pointed_at(fault) for fault in read(text)[1]]
    assert found == ["flaot32", "one", "N", "optinal", "z", "y"]


@pytest.mark.parametrize(
    ("change", "code", "first", "again"),
    [
        (("    backward:", "    kernel: a.b\n    backward:"), "duplicate-key", "14:5", "16:5"),
        (("      alpha:", "      x: T[*B, H]\n      alpha:"), "duplicate-key", "8:7", "10:7"),
        (("backward_op: scale_grad", "backward_op: scale"), "duplicate-name", "4:9", "17:18"),
    ],
)
def test_a_duplicate_gives_both_places(change, code, first, again):
    fault = next(fault for fault in read(edit(NATIVE, *change))[1] if fault.code == code)
    assert (fault.severity, str(fault.span)) == ("error", f"ops.yaml:{again}")
    assert f"ops.yaml:{first}" in fault.message


@pytest.mark.parametrize(
    ("declaration", "value"),
    [
        ("float = 1e-5", 1e-5),
        ("float = -inf", -math.inf),
        ("float = -.inf", -math.inf),
        ("float = 0.5f", 0.5),
        ("float = 3", 3.0),
        ("int = 010", 10),
        ("int = -0x10", -16),
        ("bool = off", False),
        ("enum(on, off) = on", "on"),
        ("enum(null, no) = null", "null"),
        ("str = no", "no"),
        ('str = "null"', "null"),
        ("str = null", None),
        ("dtype = bfloat16", "bfloat16"),
        ("int[] = []", ()),
        ('str[] = ["a, b", c]', ("a, b", "c")),
    ],
)
def test_a_default_is_read_by_its_declared_type(declaration, value):
    default = valid(edit(NATIVE, "float = 1.0", declaration)).ops[0].attributes[0].default
    assert (default, type(default)) == (value, type(value))


@pytest.mark.parametrize(
    ("change", "code", "text"),
    [
        (("grads: [x, weight]", "grads: [weight, x]"), "gradient-order", "x"),
        (
            ("      y:", "      h: T[H]\n      y:", *extra("intermediate: [h]")),
            "intermediate-order",
            "h",
        ),
    ],
)
def test_order_is_a_warning(change, code, text):
    library, (warning,) = read(edit(NATIVE, *change))
    assert library is not None
    assert (warning.severity, warning.code, pointed_at(warning)) == ("warning", code, text)


@pytest.mark.parametrize(
    "change",
    [
        ("weight: T[H]", "weight: TODO[TODO]"),
        ("weight: T[H]", "weight: T[TODO]"),
        ("y: T[*B, H]", "y: T[*B, TODO]"),
        ("float = 1.0", "TODO = 1.0"),
        ("float = 1.0", "TODO[] = [1]"),
        ("float = 1.0", "str = TODO"),
        ("bodies.plan", '"TODO"'),
        ("saves: [x, weight]", "saves: [x, TODO]"),
        ("grads: [x, weight]", "grads: TODO"),
        extra("random: TODO"),
    ],
    ids=str,
)
def test_each_mark_is_reported_and_nothing_else(change):
    text = edit(NATIVE, *change)
    library, diagnostics = read(text)
    assert library is None
    found = [(diagnostic.code, pointed_at(diagnostic)) for diagnostic in diagnostics]
    assert found == [("unfilled", "TODO")] * text.count("TODO")


def test_prose_and_quoted_text_are_not_marks():
    text = edit(NATIVE, "float = 1.0", 'str = "TODO"', *extra("doc: TODO say more"))
    assert valid(text).ops[0].attributes[0].default == "TODO"
