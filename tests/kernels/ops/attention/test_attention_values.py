"""The output and every gradient are as near float64 as a plain implementation's, or nearly."""

import itertools

import numpy as np
import pytest

from opweld.testing import planning
from support import attention, backends
from support.attention_targets import (
    EMULATED,
    KERNELS,
    REAL,
    marks_of,
    parameters,
    target_of,
)
from support.backends import Emulated, needs_nvrtc
from support.cases import DTYPES
from support.planning import A100, H100, RTX_3090

GROUPED = {"heads": (1, 4), "key_heads": (1, 2), "enable_gqa": True}
CAUSAL = {"is_causal": True, "causal_align": "bottom_right"}

# Each is a variant to compile, so the emulator's tests are slow but for the kernels named here.
CALLS = {
    "plain": ("hopper", {"heads": (1, 3), "L": 140, "S": 300, "D": 128}),
    "causal": ("", {"heads": (3,), "L": 380, "S": 270, "D": 64, **CAUSAL}),
    "top left": ("", {"L": 130, "S": 400, "D": 64, "is_causal": True}),
    "everything": (
        "hopper flash",
        {**GROUPED, "L": 70, "S": 150, "D": 40, "Dv": 72, "dropout_p": 0.2, **CAUSAL}
        | {"mask": ("bool", (1, 1, 1, 150))},
    ),
    "bias": ("", {"heads": (2,), "L": 70, "S": 140, "mask": ("float32", (70, 140))}),
    "bias by head": ("", {"L": 130, "S": 140, "mask": ("float32", (2, 130, 140))}),
    "bias, many keys": (
        "flash",
        {"heads": (1,), "L": 130, "S": 400, "mask": ("float32", (130, 400))},
    ),
    "mask, many keys": ("", {"L": 130, "S": 400, "dropout_p": 0.1, "mask": ("bool", (130, 400))}),
    "bias by key": ("", {**GROUPED, "S": 70, "mask": ("float32", (4, 1, 70))}),
    "bias by query": ("", {"mask": ("float32", (40, 1))}),
    "small": ("math", {"heads": (1,), "S": 70, "dropout_p": 0.2, "mask": ("float32", (70,))}),
    "deterministic": (
        "flash",
        {"heads": (2,), "L": 140, "S": 140, "deterministic": True, "scale": -0.3}
        | {"mask": ("float32", (140, 140))},
    ),
    "decoding": ("flash", {**GROUPED, "L": 3, "S": 700, **CAUSAL}),
    "one key head": (
        "hopper",
        {"heads": (1, 6), "key_heads": (1, 1), "L": 180, "S": 140, "D": 24, "Dv": 40},
    ),
    "no scale": ("", {"scale": 0.0}),
    "a scale below float32": ("", {"scale": 1e-60, "is_causal": True}),
    "mostly dropped": ("", {"dropout_p": 0.8}),
    "shared keys": ("", {"heads": (3, 2), "key_heads": (1, 2)}),
    "no heads": ("", {"heads": (), "L": 160}),
    "three leading axes": ("", {"heads": (2, 3, 2), "mask": ("bool", (3, 1, 40, 56))}),
}


_SERVED = {"hopper": 2, "flash": 3, "math": 4}


def _calls():
    for name, (emulated, options) in CALLS.items():
        on_cpu = itertools.product(["numpy:auto"], DTYPES)
        on_emulator = [
            (target, "float32" if "math" in target else "bfloat16") for target in EMULATED
        ]
        on_emulator.append(("emulated:flash", "float32"))
        on_gpu = [
            (target, dtype)
            for target in REAL
            for dtype in DTYPES[: _SERVED[target.partition(":")[2]]]
            if target.startswith("torch") or dtype == "bfloat16"
        ]
        for target, dtype in [*on_cpu, ("torch-cpu:auto", "bfloat16"), *on_emulator, *on_gpu]:
            is_split = target.endswith("flash") and dtype == "float32"
            marks = marks_of(target, not is_split and target.partition(":")[2] in emulated.split())
            label = f"{name}-{target}-{dtype}"
            yield pytest.param(target, options | {"dtype": dtype}, marks=marks, id=label)


@pytest.mark.parametrize(("where", "options"), list(_calls()))
def test_against_float64(where, options):
    target_of(where).check(attention.arguments(**options))


@needs_nvrtc
@pytest.mark.parametrize(("device", "D"), [(A100, 96), (RTX_3090, 256)], ids=["sm_80", "sm_86"])
def test_flash_with_less_shared_memory(device, D):
    given = attention.arguments((1,), 100, 70, D, is_causal=True, backend="flash")
    attention.check(Emulated(device, reverse=True), given)


@pytest.mark.parametrize("where", parameters(["torch-cuda:hopper", "torch-cuda:flash"]))
@pytest.mark.parametrize("D", [8, 24, 56, 64, 72, 96, 128, 136, 160, 192, 232, 256])
@pytest.mark.parametrize("dropout_p", [0, 0.1])
def test_each_side_of_every_tiling(where, D, dropout_p):
    target = target_of(where)
    for L, S in [(32, 2049), (33, 511), (65, 384), (129, 385), (384, 128), (385, 129)]:
        target.check(attention.arguments((1, 3), L, S, D, dropout_p=dropout_p, **CAUSAL))


@pytest.mark.parametrize("where", parameters(["numpy:auto", "emulated:math", "cupy:auto"]))
def test_odd_head_sizes_and_inputs_that_broadcast_every_way(where):
    given = attention.arguments((1, 3), 20, 70, 131, "float64", Dv=5, key_heads=(2, 1))
    given["value"] = given["value"][:1]
    target_of(where).check(given)


@pytest.mark.parametrize("where", parameters(["torch-cuda:flash", "torch-cuda:hopper"]))
@pytest.mark.parametrize("D", [64, 128])
def test_more_jobs_than_multiprocessors(where, D):
    options = {"is_causal": True, "dropout_p": 0.1, "mask": ("bool", (8, 1, 1, 400))}
    target_of(where).check(attention.arguments((8, 12), 400, 400, D, **options))


def _ragged_tiles(L, S):
    """Of the tiles of 128 keys, the queries see in turn: all, none, the second, all but that."""
    rows, tiles = np.arange(L)[:, None] // 128, np.arange(S) // 128
    return np.choose(rows % 4, [True, False, tiles == 1, tiles != 1])


@pytest.mark.parametrize(
    ("where", "options"),
    [
        pytest.param(where, options, marks=marks_of(where, name == "ragged"), id=f"{name}-{where}")
        for name, options in {
            "ragged": {"L": 400, "S": 260, "D": 16, "attn_mask": _ragged_tiles(400, 260)},
            "wide": {"L": 130, "S": 270, "D": 72, "Dv": 16, "deterministic": True},
            "three warpgroups": {"L": 260, "S": 130, "D": 24, **CAUSAL},
            "three warpgroups at 88": {"L": 166, "S": 130, "D": 72, "Dv": 88},
            "padded": {"L": 140, "S": 390, "dropout_p": 0.1, "mask": ("bool", (2, 1, 1, 390))},
        }.items()
        for where in ["emulated:hopper", "torch-cuda:hopper"]
    ],
)
def test_two_heads_for_each_multiprocessor(where, options):
    """Each block then takes whole heads in the backward, and uses its sums twice."""
    target = target_of(where)
    device = H100._replace(multiprocessors=2) if "emulated" in where else planning.local_device()
    given = attention.arguments((2, device.multiprocessors), **options)
    *_, backward = planning.plans(attention.OP, given, device)
    assert any("whole heads" in note for note in backward.plan.notes)
    results = target.check(given)
    if target.backend.on_gpu:
        np.testing.assert_array_equal(target.run(given)["query"], results["query"])


@pytest.mark.parametrize("name", backends.parameters(["emulated", "torch-cuda"]))
def test_decoding_in_more_splits_than_are_joined_at_once(name):
    backend = Emulated(H100) if name == "emulated" else backends.get(name)
    given = attention.arguments((1,), 1, 4500, 8, backend="flash")
    given["key"][0, -1] = 2 * given["query"][0, 0]
    attention.check(backend, given)


def test_tiles_of_keys_that_lie_beyond_every_query(kernel):
    given = attention.arguments((1,), 40, 300, is_causal=True, mask=("bool", (300,)))
    given["key"][:, 40:], given["value"][:, 40:] = np.nan, np.nan
    results = kernel.run(given)
    assert np.isfinite(results["query"]).all()
    assert not results["key"][:, 40:].any()
    assert not results["value"][:, 40:].any()


@needs_nvrtc
@pytest.mark.slow
def test_the_block_mask_is_not_read_beyond_the_keys_that_are_seen():
    """So many keys that such a read would leave the scratch memory, which the emulator reports."""
    options = {"is_causal": True, "mask": ("bool", (240_000,)), "deterministic": True}
    given = attention.arguments((1,), 40, 240_000, 8, backend="flash", **options)
    attention.check(Emulated(H100), given)


def test_the_reference_in_many_pieces():
    options = {"dropout_p": 0.1, "is_causal": True, "mask": ("float32", (1, 1100))}
    given = attention.arguments((2,), 1500, 1100, 8, "float32", **options)
    attention.check(backends.get("numpy"), given)


def test_tiles_that_the_mask_hides_or_leaves_alone(kernel):
    given = attention.arguments((3,), 130, 400, mask=("bool", (3, 1, 400)))
    mask = given["attn_mask"]
    mask[0, :, :128], mask[0, :, 256:384] = False, True
    mask[1], mask[2, :, 100:] = False, False
    kernel.check(given)


@pytest.mark.parametrize(
    "where", parameters([kernel for kernel in KERNELS if "math" not in kernel])
)
def test_tiles_that_are_wholly_hidden_are_not_read(where):
    target, visible = target_of(where), np.tile(np.arange(384) // 128 != 1, (40, 1))
    given = attention.arguments((1,), 40, 384, attn_mask=visible)
    given["value"][:, 128:256] = np.nan  # A weight of zero would not keep this out.
    assert all(np.isfinite(array).all() for array in target.run(given).values())


@needs_nvrtc
@pytest.mark.parametrize("name", ["hopper", "flash"])
def test_no_access_to_shared_memory_has_a_bank_conflict(name):
    backend = Emulated(H100._replace(multiprocessors=2), count_conflicts=True)
    attention.run(backend, attention.arguments((1,), D=128, dtype="bfloat16", backend=name))
    assert str(backend.stream.conflicts).startswith("0 of ")
