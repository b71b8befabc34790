"""The benchmark's check and its table, on a CPU and with no clock."""

import functools

import pytest

import opweld
from benchmarks import attention, chart, timing
from benchmarks.attention import Workload

SMALL = [
    Workload((2, 3, 48, 16), rate=0.1, padded=True),
    Workload((1, 2, 40, 16), causal=True),
    Workload((2, 4, 1, 16), cache=(2, 64)),
]


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(timing, "gpu_microseconds", lambda call: 2.0)


def test_the_table_has_each_workload_and_the_peers_that_take_it():
    lines = attention.markdown(attention.measure(["eager"], SMALL, "cpu")).splitlines()
    assert lines[-3].endswith("dropout | 2.0 / 2.0 | 2.0 / 2.0 |  | auto | 1.00 / 1.00 |  |")
    assert lines[-1].endswith("64 keys in 2 heads | 2.0 | 2.0 | 2.0 | auto | 1.00 | 1.00 |")


def test_the_chart_takes_a_run_of_attention_alone(tmp_path):
    results = {"machine": {"card": "a CPU"}, "rows": [], "formulas": [], "widths": []}
    chart.draw(results | {"attention": attention.measure(["eager"], SMALL, "cpu")}, tmp_path / "a")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_result_stops_the_run(monkeypatch):
    right = opweld.scaled_dot_product_attention
    wrong = functools.wraps(right)(lambda *args, **more: right(*args, **more, scale=0.26))
    monkeypatch.setattr(opweld, "scaled_dot_product_attention", wrong)
    with pytest.raises(AssertionError, match="errors of"):
        attention.measure([], SMALL[1:2], "cpu")
