"""`opweld import` turns legacy names into aliases."""

import pytest
import yaml

from support.declarations import FORWARD, PADDLE, edit, read


@pytest.fixture
def run_import(run, tmp_path):
    def with_table(table, *args, ops=PADDLE):
        (tmp_path / "ops.yaml").write_text(ops)
        (tmp_path / "op_compat.yaml").write_text(table)
        return run("import", "ops.yaml", *args)

    return with_table


def aliases(text):
    """Each op's aliases, in a file that lacks only its marks."""
    assert {fault.code for fault in read(text)[1]} == {"unfilled"}
    return {op["op"]: op.get("aliases", {}) for op in yaml.safe_load(text)["ops"] if "op" in op}


@pytest.mark.parametrize("names", [["blend"], ["mix"], ["mix", "blend"]])
def test_the_op_its_inputs_and_its_attributes_get_aliases(run_import, names):
    table = (
        "- op : blend (mix)\n  inputs : {x : X, y : y, gate : Old}\n"
        "- op : blend\n  inputs : {gate : 'On'}\n  attrs : {lambda : Weight}\n"
    )
    status, out, err = run_import(table, *(f"--op={name}" for name in names))
    expected = {"mix": "blend", "X": "x", "On": "gate", "Weight": "lambda_"}
    assert (status, aliases(out)) == (0, {"blend": expected})
    assert "legacy" not in err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("outputs : {out : Out}", "their legacy names are left out: `Out`"),
        ("backward : blend_grad (mix_grad)", "left out: `mix_grad`"),
        ("scalar : {cap : {tensor_name : CapTensor}}", "left out: `CapTensor`"),
        ("attrs : {cap : taps}", "`taps` (an alias) is already the name of an argument"),
        ("attrs : {cap : out}", "`out` (an alias) is already the name of an output"),
        ("attrs : {cap : X}", "`X` is left out: it stands for `x`, so not for `cap`"),
        ("attrs : {cap : Top-K}", "`Top-K` cannot name an argument"),
        ("attrs : {cap : in}", "a Python keyword"),
        ("attrs : {gone : Gone}", "`Gone` is left out: the op has no argument `gone`"),
        ("op : blend (Mix)", "a small first letter"),
        ("op : blend (blend_grad)", "`blend_grad` is left out"),
    ],
)
def test_what_cannot_be_an_alias_is_noted_and_the_rest_is_kept(run_import, line, words):
    table = f"- op : blend\n  inputs : {{x : X}}\n  {line}\n"
    status, out, err = run_import(table, "--op", "blend")
    assert (status, aliases(out)) == (0, {"blend": {"X": "x"}})
    assert words in err and words in out


def test_an_argument_named_like_its_op_does_not_give_the_op_an_alias(run_import):
    ops = edit(PADDLE, "Scalar step", "Scalar nudge")
    _, out, err = run_import("- op : nudge\n  attrs : {nudge : by}\n", "--op", "nudge", ops=ops)
    assert aliases(out) == {"nudge": {}}
    assert "`by` is left out" in err


@pytest.mark.parametrize(
    ("table", "chosen", "expected"),
    [
        ("- op : blend (nudge)", "--op=blend", {"blend": {"nudge": "blend"}}),
        ("- op : blend (nudge)", "--op=nudge", {"nudge": {}}),
        ("- op : blend (nudge)", "--all", {"blend": {}, "nudge": {}}),
        ("- op : nudge (blend_grad_)", "--all", {"blend": {}, "nudge": {}}),
        ("- op : blend (a)\n- op : nudge (a)", "--all", {"blend": {"a": "blend"}, "nudge": {}}),
    ],
)
def test_an_alias_gives_way_to_the_other_imported_names(run_import, table, chosen, expected):
    out = run_import(table, chosen).out
    assert aliases(out) == expected
    assert ("the library also has" in out) == (chosen == "--all")


def test_an_alias_gives_way_to_an_existing_library(run_import, make_library):
    folder = make_library(FORWARD + "    aliases: {stretch: scale}\n")
    table = "- op : blend (scale)\n- op : nudge (stretch)\n"
    status, _, err = run_import(table, "--op", "blend", "--op", "nudge", "--out", folder)
    assert status == 0
    assert "also has `scale`" in err and "also has `stretch`" in err
    assert (folder / "ops.yaml").read_text().count("aliases:") == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mix", "legacy name of `blend`, `nudge`: name one of them"),
        ("lost", "legacy name of `absent`: give the file that declares it"),
        ("mixx", "did you mean `mix`?"),
    ],
)
def test_a_legacy_name_must_mean_one_given_op(run_import, name, words):
    table = "- op : blend (mix)\n- op : nudge (mix)\n- op : absent (lost)\n"
    status, _, err = run_import(table, "--op", name)
    assert status == 2
    assert words in err


def test_a_table_alone_has_nothing_to_import(run, tmp_path):
    (tmp_path / "names.yaml").write_text("- op : blend (mix)\n")
    status, _, err = run("import", "names.yaml", "--all")
    assert status == 2
    assert "give Paddle's op files too" in err
