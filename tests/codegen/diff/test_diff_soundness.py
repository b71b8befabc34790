"""When `diff` finds no break, generated code agrees: old calls still pass, with the same result."""

import contextlib
import itertools
import random

from opweld import Meta
from opweld.codegen.diff.native import compare_ops
from support.declarations import HEADER, read
from support.mutations import generated

CHOICES = {
    "T": ["[float32]", "[float16, float32]"],
    "x": [
        "T[*B, H]",
        "T[H, *B]",
        "T[*B, N, H]",
        "T[N, H]",
        "T[H, N]",
        "T[H, H]",
        "T[H]",
        "T[2, H]",
    ],
    "w": [
        "T[H]",
        "T[~H]",
        "T[K]",
        "T[*K]",
        "T[H + n]",
        "T[~*B, ~H]",
        "T[N]",
        "acc(T)[H]",
        "T[K, K]",
    ],
    "y": ["T[H]", "T[D]", "T[*x.shape]", "T[H * n]", "acc(T)[H]", "T[K if present(w) else H]"],
    "D": ["H", "H + 1", "H * n", "x.ndim"],
    "rule": [
        *("true", "H > 1", "H >= 2", "H >= 1", "1 < H < 3", "H == 2", "H != 2", "H % 2 == 0"),
        *("H in (1, 2)", "H > n", "n > 0", "n >= 0 or H > 2", "K > 1", "w.ndim == 1 and H > 1"),
        *("present(w)", "not present(w) or H > 1", "D > 1", "x.dtype == float32", "T == float32"),
    ],
}
TEMPLATE = """\
  - op: f
    dtypes: {{T: {T}}}
    args: {{x: '{x}', w: '{w}', n: int = 1}}
    output: {{y: '{y}'}}
    optional: [w]
    let: {{D: '{D}'}}
    require: ['{rule}']
    kernel: a.b
    reference: a.b
"""
SHAPES = [(), (1,), (2,), (3,), (1, 2), (2, 2), (2, 3), (3, 2), (2, 1, 2)]
CALLS = [
    (Meta(x, dtype), None if w is None else Meta(w, dtype), n)
    for x, w, dtype, n in itertools.product(SHAPES, [None, *SHAPES], ["float16", "float32"], [0, 1])
]


ROUNDS = 100


def behaviour(library):
    results = {}
    with generated(library) as lib:
        for call in CALLS:
            with contextlib.suppress(ValueError, TypeError):
                results[call] = lib.infer_meta.f(*call).y
    return results


def test_a_change_that_passes_keeps_every_old_call():
    rng, passed = random.Random(0), 0
    while passed < ROUNDS:
        old = {key: rng.choice(options) for key, options in CHOICES.items()}
        new = old | {key: rng.choice(CHOICES[key]) for key in rng.sample(list(CHOICES), 2)}
        before, after = (read(HEADER + TEMPLATE.format(**fields))[0] for fields in (old, new))
        if not before or not after or before == after:
            continue
        if not any(change.breaks for change in compare_ops(before.ops[0], after.ops[0])):
            passed += 1
            assert behaviour(before).items() <= behaviour(after).items(), (old, new)
