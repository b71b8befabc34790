"""`append_kv` and `paged_attention`, held to attention over each sequence's own keys."""

import numpy as np
import pytest

import opweld
from support import backends
from support.state import assert_close, get, normal, put

TABLE = np.array([[5, 0, 3], [1, 4, -7], [2, 99, 99]], np.int32)
"""The pages that no sequence reaches are out of range."""
LENGTHS = np.array([40, 17, 2], np.int32)


def filled(dtype, paged=True):
    """Each sequence's keys and values, and caches that hold those and otherwise NaN."""
    tokens = normal((3, 48, 2, 16), (3, 48, 2, 8), dtype=dtype)
    unused = np.arange(48) >= LENGTHS[:, None]
    caches = [np.where(unused[..., None, None], np.nan, x).astype(dtype) for x in tokens]
    if paged:
        order = np.argsort(np.where(TABLE < 0, 99, TABLE), axis=None)[:6]
        caches = [cache.reshape(9, 16, 2, -1)[order] for cache in caches]
    return tokens, caches


def attention(query, keys, values, **options):
    def one(b, n):
        q, k, v = (
            x.astype("float64").swapaxes(0, 1) for x in (query[b], keys[b, :n], values[b, :n])
        )
        return opweld.scaled_dot_product_attention(
            q, k, v, is_causal=True, causal_align="bottom_right", enable_gqa=True, **options
        ).swapaxes(0, 1)

    return np.stack([one(b, n) for b, n in enumerate(LENGTHS)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_unused_slots_and_pages_may_hold_anything(anywhere, dtype, tolerance):
    (tokens, caches), (query,) = filled(dtype), normal((3, 1, 4, 16), dtype=dtype, seed=1)
    got = opweld.paged_attention(*put(anywhere, [query, *caches, LENGTHS, TABLE]))
    assert_close(anywhere.host(got), attention(query, *tokens), tolerance)


@pytest.mark.parametrize(
    "name", backends.parameters(["numpy", "emulated", "torch-cuda"], quick=True)
)
@pytest.mark.parametrize("paged", [True, False])
def test_several_queries_under_a_window_with_a_cap_and_sinks(name, paged):
    backend, (tokens, caches) = backends.get(name), filled("float16", paged)
    query, sinks = normal((3, 3, 4, 16), (4,), dtype="float16", seed=1)
    options = {"window": (5, 0), "softcap": 2.0}
    given = put(backend, [query, *caches, LENGTHS, TABLE if paged else None])
    got = opweld.paged_attention(*given, sinks=backend.array(sinks), **options)
    want = attention(query, *tokens, sinks=sinks.astype("float64"), **options)
    assert_close(backend.host(got), want, 2e-3)


@pytest.mark.parametrize("paged", [True, False])
def test_appending_writes_the_new_slots_alone(anywhere, paged):
    """The second sequence's tokens cross from one page to the next."""
    tokens, want = filled("float16", paged)
    new = [np.stack([x[b, n - 2 : n] for b, n in enumerate(LENGTHS)]) for x in tokens]
    caches = [cache.copy() for cache in want]
    for b, n in enumerate(LENGTHS):
        for slot in (n - 2, n - 1):
            place = (TABLE[b, slot // 16], slot % 16) if paged else (b, slot)
            caches[0][place] = caches[1][place] = 0
    got = opweld.append_kv(*put(anywhere, [*caches, *new, LENGTHS - 2, TABLE if paged else None]))
    np.testing.assert_equal(get(anywhere, got), tuple(want))


OUT_OF_RANGE = [(-1, "from 0|room"), (49, "from 0|room"), (34, r"block_table\[1, 2\]")]


@pytest.mark.parametrize(("place", "words"), OUT_OF_RANGE)
def test_out_of_range_raises_on_a_cpu_with_nothing_written(place, words):
    (_, caches), places = filled("float32"), np.array([3, place, 0], np.int32)
    with pytest.raises(ValueError, match=words):
        opweld.append_kv(*caches, *normal((3, 1, 2, 16), (3, 1, 2, 8)), places, TABLE)
    np.testing.assert_equal(caches, filled("float32")[1])
    with pytest.raises(ValueError, match=words):
        opweld.paged_attention(*normal((3, 1, 4, 16)), *caches, places, TABLE)


@backends.needs_nvrtc
def test_a_block_walks_more_tiles_than_it_has_stages():
    """The emulator's card is so small that the keys are not split."""
    gpu, lengths = backends.get("emulated"), np.int32([230, 170])
    given = normal((2, 1, 4, 16), *[(2, 230, 2, 16)] * 2, dtype="float16")
    got = opweld.paged_attention(*put(gpu, [*given, lengths]))
    want = opweld.paged_attention(*(x.astype("float64") for x in given), lengths)
    assert_close(gpu.host(got), want, 2e-3)


@pytest.mark.parametrize("name", backends.parameters(["emulated", "torch-cuda"], quick=True))
@pytest.mark.parametrize("place", [-1, 49, 34, 2**31 - 1])
def test_out_of_range_on_a_gpu_spoils_only_that_sequence(name, place):
    gpu, (tokens, caches) = backends.get(name), filled("float16")
    query, *new = normal((3, 1, 4, 16), (3, 1, 2, 16), (3, 1, 2, 8), dtype="float16")
    places = np.array([40, place, 2], np.int32)
    got = gpu.host(opweld.paged_attention(*put(gpu, [query, *caches, places, TABLE])))
    assert np.isnan(got[1]).all()
    assert_close(got[::2], attention(query, *tokens)[::2], 2e-3)
    got = get(gpu, opweld.append_kv(*put(gpu, [*caches, *new, places, TABLE])))
    want = opweld.append_kv(*caches, *(x[::2] for x in (*new, places, TABLE)))
    np.testing.assert_equal(got, want)


def test_a_page_is_a_power_of_two_from_16():
    query, cache = normal((3, 1, 2, 8), (6, 24, 2, 8))
    with pytest.raises(ValueError, match="a power of two from 16"):
        opweld.paged_attention(query, cache, cache, LENGTHS, TABLE)
