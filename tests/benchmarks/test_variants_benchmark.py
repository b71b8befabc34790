"""The benchmark of attention's variants, on a CPU, with short sequences and no clock."""

import pytest

from benchmarks import timing, variants


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(timing, "gpu_microseconds", lambda call: 2.0)


def test_each_variant_computes_what_its_peer_is_given():
    table = variants.markdown(variants.measure([], "cpu", shrink=64))
    assert "| 1 x 16 x 256 x 128 | causal window of 128 | 2 / 2 |" in table
    assert "| a formula: a bias by distance, causal with a prefix | 2 / 2 |" in table


def test_one_that_does_not_stops_the_run():
    wrong = variants._window((1, 2, 40, 16), 8)._replace(mask=variants._causal)
    with pytest.raises(AssertionError, match="window of 8: errors of"):
        variants._row(wrong, [], "cpu")
