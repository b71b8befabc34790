"""Several kernels for one op, and outputs that are not in C order, in a library of one's own."""

import numpy as np
import pytest

from opweld import Meta
from opweld.codegen.emit import describe
from opweld.testing import planning
from support.declarations import (
    BACKWARD,
    BODIES,
    FORWARD,
    HEADER,
    edit,
    imported,
    only,
    pointed_at,
    valid,
)

NAMED = edit(
    FORWARD,
    "    output:",
    "      backend: enum(auto, fast, general) = auto\n    output:",
    "kernel: bodies.plan",
    "kernel:\n      fast: bodies.fast\n      general: bodies.plan\n    layout:\n      y: [-1, -2]",
)
PLANS = """
from pathlib import Path
from opweld.runtime.plan import Plan, Unsupported

def plan(call):
    return Unsupported("it is too wide") if call.symbols["H"] > 64 else Plan(Path("general.cu"), ())

def fast(call):
    if call.symbols["H"] % 8:
        return Unsupported("it is ragged")
    return Plan(Path("fast.cu"), (), defers="it is idle" * (call.symbols["B"] == (1,)))
"""


@pytest.fixture
def scale(run, make_library):
    folder = make_library(NAMED, bodies=BODIES + PLANS)
    assert run("gen", folder).status == 0
    with imported(folder) as library:
        yield library.api.scale


def chosen(scale, shape, **more):
    given = {"x": Meta(shape, "float32"), **more}
    (planned,) = planning.plans(scale, given, planning.ARCHITECTURES["sm_90"], differentiate=False)
    return planned.plan.source.stem, *planned.plan.notes


def test_auto_takes_the_first_that_serves_and_does_not_defer(scale):
    assert chosen(scale, (4, 8)) == ("fast", "`general` was passed over: an earlier kernel serves")
    assert chosen(scale, (4, 7)) == ("general", "`fast` was passed over: it is ragged")
    assert chosen(scale, (1, 8)) == ("general", "`fast` was passed over: it is idle")
    assert chosen(scale, (1, 72)) == ("fast", "`general` was passed over: it is too wide")
    assert chosen(scale, (1, 8), backend="fast")[0] == "fast"


def test_a_call_that_none_serves_has_every_reason(scale):
    with pytest.raises(ValueError, match=r"'fast' .* it is ragged; .*'general' .* it is too wide"):
        chosen(scale, (4, 65))


@pytest.mark.parametrize(("shape", "strides"), [((5,), (4,)), ((2, 3, 5), (60, 4, 12))])
def test_a_layout_orders_the_axes_that_exist(scale, shape, strides):
    x = np.random.default_rng(0).random(shape, np.float32)
    y = scale(x, alpha=2.0)
    assert y.strides == strides
    np.testing.assert_array_equal(y, 2 * x)


def test_the_declaration_prints_back():
    library = valid(HEADER + NAMED + BACKWARD)
    assert valid(HEADER + describe.declaration(library.ops[0])) == library


@pytest.mark.parametrize(
    ("change", "code", "text"),
    [
        (("auto, fast, general", "auto, fast"), "signature", "kernel"),
        (("backend:", "kind:"), "signature", "kernel"),
        (("bodies.fast", "fast"), "syntax", "fast"),
        (("[-1, -2]", "[0, 1]"), "wrong-form", "y"),
        (("[-1, -2]", "[-1, -3]"), "wrong-form", "y"),
        (("y: [-1, -2]", "x: [-1, -2]"), "unknown-name", "x"),
    ],
)
def test_a_mistake_is_located(change, code, text):
    fault = only(HEADER + edit(NAMED, *change) + BACKWARD)
    assert (fault.code, pointed_at(fault)) == (code, text)


def test_each_named_function_must_exist(run, make_library):
    outcome = run("check", make_library(NAMED))
    assert outcome.status == 1
    assert "`kernel` names `bodies.fast`" in outcome.out + outcome.err


def test_a_new_layout_breaks_callers(run, make_library):
    old = make_library(NAMED, name="old")
    outcome = run("diff", old, make_library(edit(NAMED, "[-1, -2]", "[-2, -1, -3]"), name="new"))
    assert outcome.status == 1
    assert "the layout of `y` is now [-2, -1, -3]" in outcome.out
