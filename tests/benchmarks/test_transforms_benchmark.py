"""The benchmark of transforms, on a CPU, at small sizes and with no clock."""

from benchmarks import compare, timing, transforms


def test_each_workload_computes_what_its_peer_does(monkeypatch):
    for name in ("gpu_microseconds", "eager_microseconds"):
        monkeypatch.setattr(timing, name, lambda call: 2.0)
    monkeypatch.setattr(timing, "copy_bytes_per_microsecond", lambda: 2**15)
    monkeypatch.setattr(compare, "peak_bytes", lambda call: 2**20)
    table = transforms.markdown(transforms.measure([], "cpu", shrink=64))
    assert "| `jvp` of SwiGLU | 2 | The floor | 6 | 1 |" in table
    assert "| 2 | The math backend | 2 | 1 / 1 |" in table
