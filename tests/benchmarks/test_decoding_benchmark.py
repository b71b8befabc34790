"""The benchmark of decoding and lists, on a CPU, at small sizes and with no clock."""

from benchmarks import decoding, timing


def test_each_workload_computes_what_its_peer_does(monkeypatch):
    for name in ("gpu_microseconds", "wall_microseconds"):
        monkeypatch.setattr(timing, name, lambda call: 2.0)
    monkeypatch.setattr(timing, "copy_bytes_per_microsecond", lambda: 2**18)
    sizes = decoding.Sizes([decoding.Decoder(2, 64, 96, 4, 2, cached=7)], keys=32, bert_width=2)
    table = decoding.markdown(decoding.measure([], sizes, "cpu"))
    assert "8 key heads, pages of 16 | 8 | 2 | 400 |" in table
    assert "| AdamW on 240 float32 tensors" in table
