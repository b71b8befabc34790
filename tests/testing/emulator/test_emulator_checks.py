"""Each check fires on the mistake that it is for, and lets the same kernel pass without it."""

import re
from pathlib import Path

import numpy as np
import pytest
from small_kernels import array, launch, mistakes

from opweld.runtime.plan import TensorMap
from opweld.testing.emulator.banks import BankConflicts
from opweld.testing.emulator.descriptors import Descriptor
from opweld.testing.emulator.faults import KernelError, UnmodelledError
from opweld.testing.emulator.framework import FRAMEWORK
from support.backends import Emulated
from support.planning import H100

MISTAKES = mistakes("checks.cu")
HOPPER_MISTAKES = mistakes("hopper.cu")
X = np.arange(256, dtype=np.float32).reshape(64, 4)


def raises(pattern):
    return pytest.raises(KernelError, match=re.compile(pattern, re.DOTALL))


def run(name, x, mistake):
    x, y = array(x), array(np.zeros_like(x))
    launch("checks.cu", name, x, y, MISTAKES[mistake])
    return y.get()


def test_right_kernels_pass():
    np.testing.assert_array_equal(run("reverse", X[:, 0], "kNone"), 2 * X[::-1, 0])
    np.testing.assert_array_equal(run("pipeline", X, "kNone"), X[::-1] * [2, 1, 1, 1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("kReadPastTheEnd", r"a load ends at byte 272 of a float32\[64\]"),
        ("kWriteBeforeTheStart", "a store starts at byte -4"),
        ("kMisalign", "misaligned address .* multiple of 4"),
        ("kOverrunShared", "a store ends at byte 260 of shared memory"),
        ("kSkipBarrier", "no barrier orders warp 0's read after the write by warp 1"),
        ("kSkipSecondBarrier", "no barrier orders warp 1's write after the read by warp 0"),
        ("kShareOneSlot", "two threads write different values"),
        ("kMiscountBarrier", r"deadlock.*warps 0-1.*barrier 1, where 64 of 96.*checks.cu"),
    ],
)
def test_mistakes_with_memory_and_barriers(mistake, message):
    with raises(message):
        run("reverse", X[:, 0], mistake)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("kSkipWarpBarrier", "no __syncwarp orders thread 0's read after the write by another"),
        ("kSkipSecondWarpBarrier", "no __syncwarp orders thread 0's write after the read"),
        ("kSkipBarrierAfterAtomics", "no barrier orders warp .'s read after the atomic"),
    ],
)
def test_races_between_lanes_and_with_atomics(mistake, message):
    x = X[:, 0]
    want = x.reshape(-1, 2)[:, ::-1].ravel() + x.sum()
    np.testing.assert_array_equal(run("swap_and_sum", x, "kNone"), want)
    with raises(message):
        run("swap_and_sum", x, mistake)


def test_a_race_names_the_lines_of_both_accesses():
    lines = Path(__file__).with_name("checks.cu").read_text().splitlines()
    write, read = (
        next(number for number, line in enumerate(lines, 1) if text in line)
        for text in ("] = value;", "opposite = ")
    )
    with raises(f"`st.shared[^`]*` at checks.cu:{write}\n.*`ld.shared[^`]*` at checks.cu:{read}\n"):
        run("reverse", X[:, 0], "kSkipBarrier")


@pytest.mark.parametrize("mistake", ["kWaitForTooFew", "kWaitWithoutBarrier"])
def test_a_copy_must_be_waited_for(mistake):
    with raises("no cp.async.wait_group .* orders warp 0's read after the write by warp 1"):
        run("pipeline", X, mistake)


def test_an_input_cannot_be_written():
    x = array(X)
    FRAMEWORK.describe([x], [])
    with raises("a store into .*, which is an input"):
        launch("checks.cu", "reverse", x, x, MISTAKES["kNone"])


def test_freed_memory_cannot_be_read():
    freed = np.uint64(array(X).address)
    with raises("in no live allocation"):
        launch("checks.cu", "reverse", freed, array(X), MISTAKES["kNone"])


def test_unwritten_shared_memory_is_nan():
    y = array(X[:, 0])
    launch("checks.cu", "read_unwritten", y, shared_bytes=256)
    assert np.isnan(y.get()).all()


@pytest.mark.parametrize(("stride", "wavefronts"), [(1, 1), (2, 2), (32, 32), (33, 1), (0, 1)])
def test_bank_conflicts_are_counted(stride, wavefronts):
    counts = BankConflicts()
    options = {"threads": 32, "shared_bytes": 8192, "conflicts": counts}
    launch("checks.cu", "stride_through_banks", np.int32(stride), **options)
    assert (counts.wavefronts.total(), counts.excess.total()) == (wavefronts, wavefronts - 1)


def test_blocks_run_in_either_order_and_an_endless_wait_is_a_fault():
    turn = array(np.zeros(1, np.int32))
    launch("checks.cu", "take_turns", turn, blocks=3, threads=1)
    assert turn.get() == 3
    turn[...] = 0
    with raises("block 2: still running"):
        launch(
            "checks.cu", "take_turns", turn, blocks=3, threads=1, reverse=True, instruction_limit=9
        )


def test_an_unknown_opcode_is_named():
    with pytest.raises(UnmodelledError, match="`pmevent`"):
        launch("checks.cu", "use_unknown_opcode")


def multiply(mistake):
    """A's last rows are out of bounds."""
    rng = np.random.default_rng(0)
    backend = Emulated(H100)
    a, b = (backend.array(rng.integers(-9, 9, (n, 64)).astype(np.float16)) for n in (60, 8))
    maps = [
        backend.gpu.tensor_map(
            TensorMap("", x.shape[::-1], (64,), (64, rows), 128), "float16", x.address
        )
        for x, rows in ((a, 64), (b, 8))
    ]
    c = backend.array(np.ones((64, 8), np.float32))
    launch("hopper.cu", "product", HOPPER_MISTAKES[mistake], *map(np.void, maps), c, threads=160)
    product = a.get().astype(float) @ b.get().astype(float).T
    return c.get(), 1 + 2 * np.pad(product, ((0, 4), (0, 0)))


def test_a_right_warp_specialised_kernel_passes():
    np.testing.assert_array_equal(*multiply("kNone"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("kSkipBarrierAfterInit", "mbarrier.init"),
        ("kExpectTooMuch", "deadlock.*lacks 0 of 1 arrivals and 1024 bytes.*hopper.cu"),
        ("kExpectTooLittle", "no wait on the mbarrier .* read after the write by a bulk copy"),
        ("kSkipWgmmaFence", "no wgmma.fence"),
        ("kReleaseEarly", "no wgmma.wait_group .* write after the read by warpgroup 0"),
        ("kSkipWaitForProduct", "is used before a wgmma.wait_group covers"),
        ("kSkipProxyFence", "no fence.proxy.async orders"),
        ("kOverwriteStoredTile", "no cp.async.bulk.wait_group .* write after the read"),
        ("kSkipWaitForStore", "exits while a bulk store may still read"),
    ],
)
def test_mistakes_with_asynchronous_units(mistake, message):
    with raises(message):
        multiply(mistake)


def test_a_tensor_map_is_held_to_the_drivers_rules():
    with raises("strides that are multiples of 16 bytes"):
        Descriptor.of(TensorMap("x", (60, 8), (60,), (64, 8), 128), np.dtype(np.float16), 0)
