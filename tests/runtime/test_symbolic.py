"""Traced code gives what its function would, or nothing."""

import functools
import math
import random
import struct

import numpy as np
import pytest

from opweld.runtime.symbolic import generalize, lift


@functools.cache
def remembered(n):
    return n * 3


FUNCTIONS = {
    "arithmetic": lambda a, b: (-(-a // 8) * b + 1, a % 3 - b, abs(a - b), a << 2 | 1, a / 2),
    "branches": lambda a, b: (
        min(a, b),
        max(a, 5),
        a if a - b else 0,
        a in (1, b),
        sorted([a, b])[0],
    ),
    "identities": lambda a, b: (a * 1, 0 + a, 0 - a, 1 // b, a * 0, a * True, a * 1.0, a - 0),
    "division": lambda a, b: (a // (b - 3), 7)[1],
    "pins": lambda a, b: (f"{a}", math.gcd(a, 6), len(range(b)), a.bit_length(), [0] * b),
    "cache": lambda a, b: (remembered(a), b),
    "containers": lambda a, b: ({"a": a}, (b, [a + 1])),
    "types": lambda a, b: (isinstance(a, int), a + np.int64(2), np.int64(2) * b, math.prod((a, b))),
    "bytes": lambda a, b: lift(b"".join, (lift(struct.pack, "<q", a * b), b"!")),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_code_agrees_with_the_function(name):
    def function(sizes):
        return FUNCTIONS[name](*sizes)

    rng, served = random.Random(0), 0
    for _ in range(20):
        sizes = [rng.randrange(1, 9), rng.randrange(4, 9)]
        code = generalize(function, sizes, rng.choice([{0}, {1}, {0, 1}]), function(sizes))
        assert code(sizes) == function(sizes)
        for other in ([a, b] for a in range(1, 9) for b in range(1, 9)):
            if (result := code(other)) is not None:
                assert result == function(other)
                served += other != sizes
    assert (served > 0) == (name != "pins")


def test_there_is_no_code_for_a_function_that_tells_symbols_from_sizes():
    assert generalize(lambda sizes: (type(sizes[0]) is int,), [3], {0}, (True,)) is None
