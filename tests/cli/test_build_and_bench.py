"""`opweld build` and `opweld bench`."""

import math
import re

import numpy as np
import pytest

import opweld
from opweld.cli.measuring.traffic import bytes_moved
from opweld.cli.selection import Selection
from opweld.runtime.cuda import cache, nvrtc
from opweld.runtime.cuda.variant import unit_of
from opweld.testing import libraries, planning
from support.backends import needs_nvrtc
from support.libraries import ROTARY, change, on_gpu, without_gpu

ONE = ("--dtype", "float32", "--size", "H=256")
H100 = planning.ARCHITECTURES["sm_90"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_unit", lambda unit: pytest.fail(f"compiled {unit.name}"))


@needs_nvrtc
def test_build_fills_the_cache_for_any_number_of_rows(gain, command, empty_cache, monkeypatch):
    outcome = command("build", "--arch", "sm_86", "--arch", "sm_90", *ONE)
    assert outcome.out == f"4 kernel variants for sm_86, sm_90 in {empty_cache}\n"
    assert "100%" in outcome.err
    forbid_compiling(monkeypatch)
    (subject,) = libraries.subjects([gain])
    arguments = {"x": np.ones((3, 5, 256), np.float32), "weight": np.ones(256, np.float32)}
    binaries = {
        cache.cubin(unit_of(plan)) for plan in planning.plans(subject.function, arguments, H100)
    }
    assert len(binaries) == 2


@on_gpu
def test_a_call_after_build_compiles_nothing(gain, command, empty_cache, monkeypatch):
    import cupy

    assert command("build", *ONE).status == 0
    forbid_compiling(monkeypatch)
    (subject,) = libraries.subjects([gain])
    x = cupy.asarray(np.full((7, 256), 2, np.float32))
    y, pullback = opweld.vjp(subject.function, x, x[0])
    assert (subject.function(x, x[0]).get() == 4).all()
    assert (pullback(y)["weight"].get() == 56).all()


@needs_nvrtc
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x(c) * weight(c) * alpha", "x(c) * weight(c) * beta", '"beta" is undefined'),
        ("row.store(p.y, c,", "row.store(p.x, c,", r"\(in row.cuh:\d+\)"),
        ('"opweld/row.cuh"', '"opweld/rows.cuh"', "opweld/rows.cuh"),
    ],
)
def test_a_compile_error_is_at_the_users_line(gain, command, old, new, expected):
    line = change(gain / "kernels" / "gain.cu", old, new)
    outcome = command("build", "--arch", "sm_90", *ONE)
    assert outcome.status == 1
    assert re.search(rf"(?m)^demo/kernels/gain.cu:{line}: error: .*{expected}", outcome.err)


@needs_nvrtc
def test_a_missing_source_is_named(gain, command):
    (gain / "kernels" / "gain.cu").unlink()
    outcome = command("build", "--arch", "sm_90")
    assert outcome.status == 1
    assert outcome.err.strip() == (
        "plan: `kernels.gain.forward` names demo/kernels/gain.cu: no such file"
    )


@needs_nvrtc
def test_build_says_when_it_cannot_keep_its_work(gain, command, empty_cache):
    empty_cache.write_text("a file")
    outcome = command("build", "--arch", "sm_90")
    assert (outcome.status, "cannot write to the cache" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("option", "value", "reason"),
    [
        ("--arch", "sm_75", "expected one of sm_80, sm_86, sm_89, sm_90"),
        ("--op", "gian", "did you mean `gain`?"),
        ("--size", "h=4", "did you mean `H`?"),
        ("--size", "4096", "NAME=VALUE"),
        ("--size", "H=-1", "one size above 0"),
        ("--size", "H=2x2", "one size above 0"),
        ("--dtype", "flaot32", "did you mean `float32`?"),
        ("--dtype", "int8", "`x` must have dtype"),
        ("--set", "alpha=big", "`alpha` is float"),
        ("--without", "weight", "`weight` is unknown"),
    ],
)
def test_bad_options(gain, command, option, value, reason):
    outcome = command("build", "--arch", "sm_90", option, value)
    assert outcome.status == 2
    assert reason in outcome.err


def test_default_calls_suit_every_shipped_op():
    subjects = libraries.subjects([opweld, ROTARY / "rotary"])
    specs = Selection().specs(subjects, every_dtype=False)
    firsts = {spec.subject.op.name: next(iter(spec.metas.values())) for spec in specs}
    narrow = {"reduce_losses": 2**24, "rotary_tables": 2**14, "paged_attention": 2**16}
    narrow |= {
        "attention_keep_mask": 2**14,
        "decoder_attention": 2**15,
        "decoder_linear": 2**12,
        "decoder_norm_partials": 2**12,
        "decoder_partials": 2**12,
        "fused_multi_transformer": 2**15,
        "rotate_and_cache": 2**15,
    }
    assert {name: math.prod(meta.shape) for name, meta in firsts.items()} == {
        subject.op.name: narrow.get(subject.op.name, 2**26) for subject in subjects
    }
    assert max(spec.elements() for spec in specs) < 2**29  # A whole attention mask is larger.


def test_the_floor_counts_what_is_read_and_written(gain):
    selection = Selection(sizes=["B=2x5", "H=8", "H=16"], dtypes=["float16"])
    _, spec = selection.specs(libraries.subjects([gain]), every_dtype=False)
    x, weight = 2 * 10 * 16, 2 * 16
    assert bytes_moved(spec, H100, differentiate=False) == 2 * x + weight
    assert bytes_moved(spec, H100, differentiate=True) == 5 * x + 3 * weight


@without_gpu
def test_with_no_gpu(gain, command):
    bench, build = command("bench", "gain"), command("build")
    assert (bench.status, bench.out, "needs a GPU" in bench.err) == (1, "", True)
    assert (build.status, "name one with --arch" in build.err) == (2, True)


@on_gpu
def test_bench_reports_figures_that_agree(gain, command):
    outcome = command("bench", "gain")
    rows = re.findall(r"([\d.]+) us +(\d+) GB/s +([\d.]+) us +(\d+)%", outcome.out)
    for row, tensors in zip(rows, (2, 5), strict=True):
        time, bandwidth, floor, share = map(float, row)
        assert 1000 * time * bandwidth == pytest.approx(tensors * 2**27, rel=0.01)
        assert share == pytest.approx(100 * floor / time, abs=1)
