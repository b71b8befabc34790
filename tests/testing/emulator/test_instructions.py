"""Instructions that the row kernels do not use give what Python does."""

from fractions import Fraction

import numpy as np
from small_kernels import array, launch

THREADS = 64


def run(name, rows, *inputs):
    results = array(np.zeros((rows, THREADS), inputs[0].dtype))
    launch("instructions.cu", name, *map(array, inputs), results, threads=THREADS)
    return results.get()


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def collatz_steps(n):
    return 0 if n <= 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def integers(a, b):
    dividend, divisor = signed(a, 32), signed(b | 1, 32)
    quotient = int(Fraction(dividend, divisor))
    words = [
        quotient,
        dividend - quotient * divisor,
        dividend >> b % 32,
        a << b % 32 >> 32,
        sum((a >> 8 * (b >> 4 * i & 7) & 255) << 8 * i for i in range(4)),
        int(f"{a % 2**32:032b}"[::-1], 2),
    ]
    found = [
        a * b >> 64,
        signed(a, 64) * signed(b, 64) >> 64,
        *(word % 2**32 for word in words),
        64 - (a >> b % 64).bit_length(),
        signed(a, 8),
        collatz_steps(a % 64),
    ]
    return [value % 2**64 for value in found]


def test_integers_and_a_call_that_diverges():
    a, b = np.random.default_rng(0).integers(0, 2**64, (2, THREADS), np.uint64)
    assert run("integers", 11, a, b).T.tolist() == list(map(integers, a.tolist(), b.tolist()))


def test_floating_point():
    x = 3 * np.random.default_rng(0).standard_normal(THREADS)
    *functions, residue, single, floor, truncated = run("functions", 7, x)
    np.testing.assert_allclose(functions, [np.exp(x), np.log(abs(x)), np.sin(1e9 * x)], rtol=5e-16)
    assert residue.tolist() == [Fraction(value) ** 2 - Fraction(value * value) for value in x]
    np.testing.assert_allclose(single, np.exp(x.astype(np.float32).astype(float)), rtol=2e-7)
    assert (floor <= x).all() and (x < np.nextafter(floor.astype(np.float32), np.inf)).all()
    np.testing.assert_array_equal(truncated, np.trunc(1e9 * x).clip(-(2**31), 2**31 - 1))


def test_collectives_and_printf(capsys):
    x = np.random.default_rng(0).integers(-99, 99, THREADS, np.int32)
    t = np.arange(THREADS)
    want = [
        x[np.where(t % 8 >= 3, t - 3, t)],
        x[np.where(t % 8 < 5, t + 3, t)],
        x[t // 16 * 16 + 5],
        ((x > 0) << t % 32).reshape(-1, 32).sum(axis=1).astype(np.int32).repeat(32),
        x.reshape(-1, 16).sum(axis=1).repeat(16),
        np.full(THREADS, (x > 0).sum()),
    ]
    np.testing.assert_array_equal(run("collectives", 6, x), want)
    assert capsys.readouterr().out == "thread 1 has 0.5\n"


def test_pairs_of_halves():
    a, b = np.random.default_rng(0).standard_normal((2, 2 * THREADS)).astype(np.float16)
    got = run("halves", 8, a.view(np.uint32), b.view(np.uint32))
    want = [
        np.maximum(a.astype(float) * b + a, 0),
        np.maximum(a, b),
        np.exp2(a.astype(float)),
        a < b,
        np.where(a < b, np.nan, 0),
        a < b,
        np.minimum(a, b),
        a.reshape(-1, 8, 8).swapaxes(1, 2).ravel(),
    ]
    np.testing.assert_array_equal(got.view(np.float16), np.array(want, np.float16))


def test_a_barrier_that_one_warp_only_arrives_at_and_atomics_that_collide():
    x, sums = np.arange(128, dtype=np.float32), array(np.ones(8, np.float32))
    launch("instructions.cu", "hand_over", array(x), sums)
    np.testing.assert_array_equal(sums.get(), 1 + x.reshape(-1, 8).sum(axis=0))


def test_a_warps_matrix_product():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, (16, n)).astype(np.float16) for n in (16, 8))
    c = array(np.zeros((16, 8), np.float32))
    launch("instructions.cu", "product", array(a), array(b), c, threads=32)
    np.testing.assert_array_equal(c.get(), a.astype(float) @ b.astype(float))
