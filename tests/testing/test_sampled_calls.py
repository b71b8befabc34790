"""The calls that are drawn from a declaration."""

import math
import shutil
import types

import pytest

import opweld
from opweld.testing import allowance, emulation, libraries, planning
from opweld.testing.coverage import untried
from opweld.testing.sampling import draw
from opweld.testing.tensors import LAYOUTS, layout_of
from support.libraries import ROOT

ENTRY = """
  - op: f
    args:
      x: float32[N, H]
    output:
      y: float32[N, H]
    require: [{}]
    compute: y = x
""".replace("N, H", "*B, H")


def calls(library, op, count=24, seed=0):
    return draw(libraries.subjects([library], [op])[0], count, seed)


def test_every_choice_is_used_however_few_calls_are_asked_for():
    drawn = [call.arguments() for call in calls(opweld, "fused_dropout_act_bias", 1)]
    drawn = [call for call in drawn if call["x"].size]
    assert len({call["x"].dtype for call in drawn}) == 4
    assert len({call["activation"] for call in drawn}) == 5
    assert (
        {call["bias"] is None for call in drawn} == {call["training"] for call in drawn} == {0, 1}
    )


@pytest.mark.parametrize("op", ["varlen_attention", "paged_attention"])
def test_the_emulator_gets_every_choice_in_few_blocks(op):
    (subject,) = libraries.subjects([opweld], [op])
    specs = list(allowance.affordable(subject, 24, 0, types.SimpleNamespace(seconds=math.inf)))
    assert untried(subject.op, specs).keys() == untried(subject.op, calls(opweld, op)).keys()
    for spec in specs:
        for planned in planning.plans(subject.function, spec.arguments(), emulation.DEVICE):
            assert all(launch.blocks < 100 for launch in planned.plan.launches)


def test_layouts_widths_and_broadcasts_vary():
    drawn = [call.arguments() for call in calls(opweld, "fused_scale_mask_softmax")]
    shapes = [call["x"].shape for call in drawn]
    assert {layout_of(call["x"]) for call in drawn} == set(LAYOUTS)
    assert {shape[-1] % 8 == 0 for shape in shapes if shape[-1] > 500} == {False, True}
    assert any(0 in shape for shape in shapes)
    assert {call["mask"].shape == call["x"].shape for call in drawn} == {False, True}


def test_the_seed_decides():
    first, again, other = (
        [e.code() for e in calls(opweld, "skip_layernorm", 4, s)] for s in (0, 0, 1)
    )
    assert first == again != other


def test_a_narrow_condition_is_met(library):
    widths = {
        call.metas["x"].shape[-1] for call in calls(library(ENTRY.format("H % 97 == 0")), "f")
    }
    assert widths == {97, 194, 291}


def with_attributes(rule):
    attributes = "      on: bool = false\n      cap: float = 1.0\n      n: int = 1\n    output:"
    return ENTRY.format(repr(rule)).replace("    output:", attributes)


@pytest.mark.parametrize(
    "rule",
    [
        "not on or cap >= 5",
        "not on or 0.99 < cap < 0.999",
        "not on or cap < -1e30",
        "not on or n < -40",
        "not on or 40 < n < 1e999 and cap < 1e30",
        "cap > 2",
        "cap == 1 or cap > 100",
    ],
)
def test_attributes_are_drawn_to_meet_a_condition(library, rule):
    drawn = [call.arguments() for call in calls(library(with_attributes(rule)), "f", 1)]
    drawn = [call for call in drawn if call["x"].size]
    assert {call["on"] for call in drawn} == {False, True}
    assert any(call["cap"] != 1 for call in drawn)


@pytest.mark.parametrize(
    ("rule", "untried"),
    [
        ("H > 0", ()),
        ("not on or cap * cap == 7", ("`on` = True",)),
        ("cap == 1", ("`cap` other than its default",)),
    ],
)
def test_a_choice_that_no_call_makes_is_reported(library, rule, untried):
    result = opweld.testing.check_op(library(with_attributes(rule)), "f", calls=1, kernels=False)
    assert result.untried == untried
    assert str(result).partition("NOT TRIED (no valid call was drawn): ")[2] == "".join(untried)


def test_a_condition_that_nothing_meets_is_reported(library):
    with pytest.raises(AssertionError, match=r"no small call .* requires H < 0"):
        calls(library(ENTRY.format("H < 0")), "f")


def test_shapes_are_drawn_for_the_whole_language(command, tmp_path):
    folder = shutil.copytree(ROOT / "tests/support/samples/features", tmp_path / "every_feature")
    assert command("gen", folder).status == 0
    assert len(calls(folder, "tile")) >= 24  # Its reference accepts only the default attributes.
    ops = [f"--op={name}" for name in opweld.testing.op_names(folder) if name != "tile"]
    outcome = command("test", folder, *ops, "--calls", 8)
    assert (outcome.status, outcome.out.count("raises NotImplementedError")) == (0, 5)
