"""Every kernel compiles, by the runtime's own route and with no GPU; and the disk cache."""

import os
import subprocess
import sys
from itertools import product

import pytest

from opweld.generated import api
from opweld.runtime.cuda import cache, driver, nvrtc
from support import decoding, planning
from support.cases import CASES, name_of
from support.model_ops import KERNELS, WITHOUT_GRADIENT

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the `nvrtc` extra")

# Between them: every dtype, every sweep, rows within a warp and across warps, and both alignments.
VARIANTS = [("bfloat16", 4096), ("float16", 197), ("float32", 70001), ("float64", 1001)]

COMPILE_ONCE = """
import hashlib, sys
from pathlib import Path
from opweld.runtime.cuda import cache, nvrtc
compile_unit = nvrtc.compile_unit
nvrtc.compile_unit = lambda unit: print("compiled") or compile_unit(unit)
unit = nvrtc.Unit("probe", '#include "outer.cuh"', (Path(sys.argv[1]),), 80)
print(hashlib.sha256(cache.cubin(unit)).hexdigest())
"""


def test_the_table_of_cases_has_every_row_op():
    ops = [getattr(api, name).op for name in api.__all__]
    row_ops = {op.name for op in ops if op.kernel and isinstance(op.kernel, str)}
    assert {
        *(case.name for case in CASES),
        *KERNELS,
        *WITHOUT_GRADIENT,
        *decoding.ROW_OPS,
    } == row_ops


@pytest.mark.parametrize(
    ("case", "dtype", "width", "device"),
    [
        # The emulator's tests compile many more. Here the kernels take turns at the variants.
        pytest.param(case, *variant, device, marks=() if i % 8 == j else pytest.mark.slow)
        for i, case in enumerate(CASES)
        for j, (device, variant) in enumerate(product([planning.H100, planning.A100], VARIANTS))
    ],
    ids=lambda value: name_of(value) or getattr(value, "name", None),
)
def test_every_kernel_compiles_with_no_warning(case, dtype, width, device):
    arguments = case.arguments((3, width), dtype)
    if dtype == "float64":
        arguments[case.full[0]] = arguments[case.full[0]][:, ::-1]
    for unit in planning.units(case, arguments, device):
        cubin, log = nvrtc.compile_unit(unit)
        assert f"opweld_{unit.name}".encode() in cubin
        assert log == ""


@pytest.fixture
def unit(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 1;")
    (tmp_path / "outer.cuh").write_text(
        '#include "inner.cuh"\nextern "C" __global__ void probe(int* p) { *p = kValue; }'
    )
    return nvrtc.Unit("probe", '#include "outer.cuh"', (tmp_path,), 80)


def start(unit):
    command = [sys.executable, "-c", COMPILE_ONCE, *unit.include_folders]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def output(process):
    lines = process.communicate(timeout=120)[0].split()
    assert process.returncode == 0
    return lines


@pytest.mark.end_to_end
def test_a_second_process_compiles_nothing_until_a_header_changes(unit, tmp_path):
    said, digest = output(start(unit))
    assert said == "compiled"
    assert output(start(unit)) == [digest]
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 2;")
    said, other = output(start(unit))
    assert said == "compiled"
    assert other != digest


@pytest.mark.end_to_end
def test_eight_processes_on_an_empty_cache(unit):
    processes = [start(unit) for _ in range(8)]
    assert len({output(process)[-1] for process in processes}) == 1
    assert len([*cache.folder().iterdir()]) == 1


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_replaced(unit, damage):
    want = cache.cubin(unit)
    (entry,) = cache.folder().iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    assert cache.cubin(unit) == want
    assert entry.read_bytes() == sound


def test_a_cache_that_cannot_be_written(unit, tmp_path, monkeypatch):
    want = cache.cubin(unit)
    # Beneath a file, since permission bits do not stop root.
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "inner.cuh" / "cache"))
    assert cache.cubin(unit) == want


def test_a_compile_error_names_its_file_and_line(unit, tmp_path):
    (tmp_path / "inner.cuh").write_text("\n\nconstexpr int kValue = oops;")
    with pytest.raises(nvrtc.CompileError, match=r"inner\.cuh\(3\): error.*oops"):
        cache.cubin(unit)


def test_a_cubin_serves_any_nvrtc_of_its_major_version(unit, monkeypatch):
    keys = []
    for version in ((13, 0), (13, 4), (12, 9)):
        monkeypatch.setattr(nvrtc, "version", lambda version=version: version)
        keys.append(cache._key(unit))
    assert keys[0] == keys[1] != keys[2]


def test_the_drivers_constants_are_those_of_its_own_bindings():
    bindings = pytest.importorskip("cuda.bindings.driver")
    for name, value in driver.TENSOR_MAP_TYPES.items():
        member = f"CU_TENSOR_MAP_DATA_TYPE_{name.upper()}"
        assert getattr(bindings.CUtensorMapDataType, member) == value
    for span, value in driver.TENSOR_MAP_SWIZZLES.items():
        name = f"{span}B" if span else "NONE"
        assert getattr(bindings.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{name}") == value
    promotion = bindings.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
    assert promotion == driver.L2_PROMOTION_128_BYTES
