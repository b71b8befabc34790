"""Launch plans, on cards that are not there."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opweld
from opweld.kernels import tiles, views
from opweld.runtime.abi import pack_size
from opweld.runtime.bounded import BoundedCache
from opweld.runtime.plan import Operand
from support import planning
from support.cases import CASES, name_of

quick = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@quick
@given(
    chunks=st.integers(1, 100) | st.integers(1, 40_000),
    vector=st.sampled_from([2, 4, 8]),
    ragged=st.booleans(),
    held=st.integers(0, 3),
    sums=st.integers(0, 12),
    tensors=st.integers(0, 40),
    weights=st.integers(0, 3),
    device=st.sampled_from([planning.H100, planning.A100, planning.RTX_3090]),
)
def test_a_tile_fits_its_card_and_covers_its_row(
    chunks, vector, ragged, held, sums, tensors, weights, device
):
    work = tiles.Work(
        chunks,
        vector,
        ragged,
        chunks % 2 == 0,
        held,
        sums * max(16, 4 * vector),
        32 * weights,
        tensors,
        tensors,
        persistent=sums > 0 or chunks % 5 == 0,
        one_pass=held == 1 and chunks % 3 == 0,
        heavy=weights == 1,
    )
    tile = tiles.choose(work, device)
    assert tile.threads % 32 == 0
    assert 0 < tile.threads <= 1024
    assert tile.threads * tile.blocks_per_multiprocessor <= device.resident_threads
    assert tile.shared_bytes(work) < device.shared_bytes
    assert tile.sweep != "resident" or tile.lanes * tile.chunks >= chunks
    assert tile.sweep != "split" or not held
    assert tile.groups == 1 or tile.shared_sums or not sums


@quick
@given(st.integers(2, 2**62), st.integers(0, 2**63 - 1))
def test_a_packed_size_divides_exactly(size, n):
    _, multiplier, shift = np.frombuffer(pack_size(size), np.uint64).tolist()
    for index in (n, n - n % size, max(0, n - n % size - 1)):
        assert (index * multiplier) >> (64 + shift) == index // size


@quick
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(-3, 3).filter(bool)), min_size=1, max_size=4),
    st.randoms(),
)
def test_a_view_finds_every_element(axes, random):
    whole = np.arange(np.prod([size * abs(step) for size, step in axes]), dtype=np.float32)
    array = whole.reshape([size * abs(step) for size, step in axes])
    array = array[tuple(slice(None, None, step) for _, step in axes)]
    array = array.transpose(random.sample(range(array.ndim), array.ndim))
    operand = Operand(array.shape, array.dtype, tuple(stride // 4 for stride in array.strides))
    view = views.row_view(operand, array.shape, -1, 4, True, False)
    sizes, strides = zip(*view.row_axes, (array.shape[-1], view.column_stride), strict=True)
    offsets = np.tensordot(strides, np.indices(sizes), 1).reshape(array.shape)
    np.testing.assert_array_equal(array.flat[0] + offsets, array)


@pytest.mark.parametrize("case", CASES, ids=name_of)
@pytest.mark.parametrize("width", [256, 197])
def test_batch_and_length_compile_nothing_new(case, width):
    shapes = [(1, 1, 1), (1, 4, 7), (2, 1, 33), (8, 4, 100)]
    assert (
        len(
            {
                tuple(planning.units(case, case.arguments((*shape, width)), planning.H100))
                for shape in shapes
            }
        )
        == 1
    )


def test_the_plan_cache_is_bounded_and_ignores_floats(monkeypatch):
    op = opweld.skip_layernorm.op
    monkeypatch.setattr(op, "planned", BoundedCache(4))
    for epsilon in (1.0, 3.0, 8.0):
        out = opweld.skip_layernorm(np.array([-1.0, 1.0]), epsilon=epsilon)
        assert out[1] == pytest.approx((1 + epsilon) ** -0.5)
    assert len(op.planned) == 1
    for width in range(3, 20):
        opweld.skip_layernorm(np.ones(width))
    assert len(op.planned) <= 4
