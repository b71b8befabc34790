"""Every way that the planner can run a kernel gives the right values."""

import pytest

from opweld.runtime.cuda import driver
from support import backends, planning, tiers
from support.cases import BY_NAME, CASES, check, name_of
from support.recording import forget_plans

pytestmark = backends.GPU_MARKS


@pytest.fixture
def cuda():
    return backends.get("torch-cuda")


@pytest.mark.parametrize(
    ("case", "absent", "rate"),
    [
        (case, absent, rate)
        for case in CASES
        for absent in ("nothing", *case.optional)
        for rate in ((0.1, 0.0) if case.rate else (None,))
    ],
    ids=name_of,
)
@pytest.mark.parametrize("part", range(3))  # To spread the compiles over parallel workers.
def test_both_sides_of_every_threshold(cuda, case, absent, rate, part):
    changes = {absent: None} if absent in case.optional else {}
    changes |= {case.rate: rate} if case.rate else {}
    for width in tiers.widths(case.name, "float16", driver.gpu(0).device)[part::3]:
        check(cuda, case, case.arguments((19, width), "float16", **changes))


@pytest.mark.parametrize(
    "name", ["fused_bias_dropout_residual_layer_norm", "fused_dropout_act_bias"]
)
@pytest.mark.parametrize("width", [37, 130, 516, 2049, 8200, 12289, 16384, 50001])
def test_plans_for_a_small_card(cuda, monkeypatch, name, width):
    """Little shared memory, and so few multiprocessors that every block loops many times."""
    case = BY_NAME[name]
    card = driver.CudaGpu(0)
    card.device = planning.RTX_3090._replace(capability=card.device.capability, multiprocessors=3)
    monkeypatch.setattr(driver, "gpu", lambda index: card)
    for op in (case.op.op, case.op.op.gradient.op):
        forget_plans(op, monkeypatch)
    check(cuda, case, case.arguments((max(41, 400_003 // width), width), "float16"))
