import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opweld
from opweld.kernels.dropout import keep_mask
from opweld.kernels.philox import philox4x32
from support.backends import as_tuple
from support.cases import DTYPES, RANDOM_CASES, STATE, name_of

ONES = np.ones((128, 256), np.float32)

# The known answers for Philox4x32-10 that D. E. Shaw Research publishes with Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def mask_of(backend, x=None, rate=0.5, **more):
    x = backend.array(ONES) if x is None else x
    return (
        backend.host(opweld.fused_residual_dropout_bias(x, dropout_rate=rate, **more)).astype(float)
        != 0
    )


def test_seven_rounds_against_their_published_vector():
    counter, key, _ = KNOWN_ANSWERS[2]
    assert philox4x32(counter, key, 7).tolist() == [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A]


@pytest.mark.parametrize(("counter", "key", "want"), KNOWN_ANSWERS)
def test_philox_against_its_published_vectors(counter, key, want):
    assert philox4x32(counter, key).tolist() == want


def test_the_first_mask_of_seed_zero_is_the_published_draw(backend):
    halves = [half for word in KNOWN_ANSWERS[0][2] for half in (word & 0xFFFF, word >> 16)]
    x = backend.array(np.ones(8, np.float16))
    for bound in (*halves, *(half + 1 for half in halves)):
        got = mask_of(backend, x, 1 - bound / 65536, generator=opweld.Generator(0))
        assert got.tolist() == [half < bound for half in halves]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [256, 197, 6])
def test_one_seed_gives_one_mask_on_every_backend_and_dtype(backend, dtype, width):
    generator = opweld.Generator(99)
    x = backend.array(np.ones((50, width), dtype))
    for offset in range(2):
        want = keep_mask(opweld.RandomState(99, offset), 0.5, (50, width))
        np.testing.assert_array_equal(mask_of(backend, x, generator=generator), want)


def test_the_mask_is_logical_and_uncorrelated(backend):
    want = mask_of(backend, generator=STATE)
    transposed = backend.permute(backend.array(ONES.T), (1, 0))
    misaligned = backend.array(np.ones(ONES.size + 1, np.float32))[1:].reshape(ONES.shape)
    for x in (transposed, misaligned):
        np.testing.assert_array_equal(mask_of(backend, x, generator=STATE), want)
    flat = want.reshape(-1)
    for lag in (1, 4, 8, ONES.shape[1]):
        assert abs(np.corrcoef(flat[lag:], flat[:-lag])[0, 1]) < 4 / flat.size**0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.9])
def test_the_share_dropped_is_the_rate(body, rate):
    mask = mask_of(body, body.array(np.ones((1024, 1024), np.float16)), rate, generator=STATE)
    assert 1 - mask.mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / mask.size) ** 0.5)


def test_the_default_state_advances_and_reseeds(backend):
    backend.seed(5)
    first, second = mask_of(backend), mask_of(backend)
    assert 0.48 < (first == second).mean() < 0.52
    backend.seed(5)
    mask_of(backend, rate=0.0)
    mask_of(backend, training=False)
    np.testing.assert_array_equal(mask_of(backend), first)
    np.testing.assert_array_equal(mask_of(backend), second)
    backend.seed(6)
    assert 0.48 < (first == mask_of(backend)).mean() < 0.52


@pytest.mark.parametrize("case", RANDOM_CASES, ids=name_of)
def test_only_a_call_that_drops_consumes_state(backend, case):
    generator = opweld.Generator(1)
    tensors = backend.arrays(case.arguments((2, 3, 8), generator=generator))
    case.op(**tensors | {case.rate: 0.0})
    case.op(**tensors, training=False)
    opweld.explain(case.op, **tensors)
    with pytest.raises(TypeError):
        case.op(**tensors | {case.full[0]: backend.array(np.ones((2, 3, 8), np.int32))})
    assert generator.state == opweld.RandomState(1, 0)
    outputs, pullback = opweld.vjp(case.op, **tensors)
    pullback(*as_tuple(outputs))
    assert generator.state == opweld.RandomState(1, 1)


def test_a_torch_generator(torch_backend):
    masks = [
        mask_of(torch_backend, generator=torch.Generator(torch_backend.device).manual_seed(s))
        for s in (1, 1, 2)
    ]
    np.testing.assert_array_equal(masks[0], masks[1])
    assert 0.48 < (masks[0] == masks[2]).mean() < 0.52


@pytest.mark.parametrize("explicit", [False, True])
def test_eight_threads_get_eight_masks(backend, explicit):
    generator = opweld.Generator(3) if explicit else None
    x = backend.array(np.ones((9, 328 + 8 * explicit), np.float32))  # A shape with no plan yet.
    with ThreadPoolExecutor(8) as pool:
        outputs = [
            *pool.map(
                lambda _: backend.host(opweld.fused_residual_dropout_bias(x, generator=generator)),
                range(8),
            )
        ]
    assert len({out.tobytes() for out in outputs}) == 8
    assert all(set(np.unique(out)) == {0, 2} for out in outputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask(torch_backend, reentrant):
    x = torch_backend.array(ONES).requires_grad_()
    y = checkpoint(lambda x: opweld.fused_dropout_act_bias(x) ** 2, x, use_reentrant=reentrant)
    y.sum().backward()
    assert 0.48 < (y != 0).float().mean() < 0.52
    assert torch.equal(y != 0, x.grad != 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_refuses_a_generator_that_it_cannot_rewind(torch_backend, reentrant):
    x, generator = torch_backend.array(ONES).requires_grad_(), opweld.Generator(1)
    y = checkpoint(
        lambda x: opweld.fused_dropout_act_bias(x, generator=generator) ** 2,
        x,
        use_reentrant=reentrant,
    )
    with pytest.raises(RuntimeError, match="checkpointing does not rewind `generator`"):
        y.sum().backward()


def test_a_generator_can_be_saved_and_rewound():
    generator = opweld.Generator(-1)
    start = generator.advance()
    assert start == opweld.RandomState(2**64 - 1, 0)
    for twin in (copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))):
        assert twin.advance() == opweld.RandomState(2**64 - 1, 1)
    generator.state = start
    assert generator.advance() == start


@pytest.mark.parametrize(
    ("seed", "error"), [(1.5, TypeError), ("1", TypeError), (True, TypeError), (2**64, ValueError)]
)
def test_a_bad_seed(seed, error):
    with pytest.raises(error, match="`seed` must"):
        opweld.manual_seed(seed)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_generator_of_another_kind(rate):
    with pytest.raises(
        TypeError, match=r"`generator` must be an opweld\.Generator or RandomState, got numpy"
    ):
        opweld.fused_residual_dropout_bias(
            ONES, dropout_rate=rate, generator=np.random.default_rng()
        )
