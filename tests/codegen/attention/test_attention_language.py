"""What `opweld check` says of an `attention` entry, and the bounds that it finds for a mask."""

import random

import numpy as np
import pytest

from opweld.codegen.emit import describe, scoring_source
from opweld.kernels import formula
from support.declarations import edit, only, valid
from support.libraries import ROOT

ENTRY = """
format: 1
library: mine
ops:
  - op: variant
    dtypes: {T: [float16, float32]}
    args:
      query: T[B, H, L, D]
      key: T[B, G, S, D]
      value: T[B, G, S, D]
      decay: acc(T)[H]
      n: int = 3
    output:
      out: T[B, H, L, D]
    attention:
      score: s - decay[h] * n
      mask: j <= i
    backward: auto
"""
SCORE, MASK = "s - decay[h] * n", "j <= i"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (SCORE, "s - decay * n", "`decay` must give one integer for each axis of `acc(T)[H]`"),
        (SCORE, "s - decay[h, n]", "one integer for each axis"),
        (SCORE, "s - decay[h / n]", "expected an integer, but `h / n` is floating-point"),
        (SCORE, "s - query[b, h, i, 0]", "a formula cannot read `query[b, h, i, 0]`"),
        (SCORE, "max(s, decay[n])", "sees one score, so it has no `max`"),
        (SCORE, "s[n]", "only an input can be indexed"),
        (SCORE, "cast(s, T)", "must name its dtype here"),
        (SCORE, "s > decay[n]", "`score` must be a number"),
        (SCORE, "score = s", "the last line must be the value"),
        (SCORE, "s - decay[head]", "`head` is unbound"),
        (MASK, "s > 0", "`mask` cannot read `s`"),
        (MASK, "i - j", "`mask` must be a condition"),
        (MASK, f"{MASK}\n      scale: decay[0]", "`scale` cannot read `decay`"),
        (MASK, f"{MASK}\n      dropout: 2", "a dropout's rate must lie in [0, 1]"),
        ("mask:", "masks:", "`masks` is not a key of `attention`"),
        (SCORE, "s * n", "the formula never reads `decay`"),
        ("n: int", "i: int", "`i` (the query in `attention`) is already the name of an argument"),
        ("value: T[B, G", "value: T[B, H", "`value` must be `T[B, G, S, D]`"),
        ("query: T[B, H, L, D]", "query: T[B, H, L, D, E]", "`query` must have four plain axes"),
        ("key:", "keys:", "`attention` needs the required inputs"),
        ("acc(T)[H]", "T[*E]", "`decay` must have a fixed number of axes"),
        ("acc(T)[H]", "float64[H]", "`decay` may be float64 when `query` is not"),
        ("backward: auto", "backward: mine", "the gradient of `attention` is derived"),
        ("backward: auto", "reference: a.b", "`reference` cannot go with `attention`"),
        ("backward: auto", "layout: {out: [-1, -2]}", "`layout` must end with -1"),
    ],
)
def test_a_misuse_gets_one_located_message(old, new, words):
    assert words in only(edit(ENTRY, old, new)).message


def test_the_examples_are_shown_as_they_were_declared():
    library = valid((ROOT / "examples" / "attention_variants" / "ops.yaml").read_text())
    for op in library.ops:
        shown = "".join(f"  {line}\n" for line in describe.declaration(op).splitlines())
        assert valid(f"format: 1\nlibrary: again\nops:\n{shown}").ops == (op,)


def _integer(rng, depth):
    if not depth:
        return rng.choice(["i", "j", "i", "j", "n", "h", str(rng.randint(-9, 9))])
    a, b, c = (_integer(rng, rng.randrange(depth)) for _ in range(3))
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} // n)", "({} % n)", "({} % 7)", "abs({})"]
    forms += ["(-{})", "minimum({}, {})", "maximum({}, {})", "clip({}, {}, {})", "({} // (j + {}))"]
    return rng.choice([*forms, "({} if {} < {} else j)"]).format(a, b, c)


def _condition(rng, depth):
    if not depth:
        relation = rng.choice(["<", "<=", ">", ">=", "==", "!="])
        return f"{_integer(rng, 2)} {relation} {rng.choice([_integer(rng, 2), '2.5', 'i / 2'])}"
    forms = ["({} and {})", "({} or {})", "(not {})", "({} if {} else {})"]
    return rng.choice(forms).format(*(_condition(rng, rng.randrange(depth)) for _ in range(3)))


def _evaluated(source, root, **values):
    lines = source.returning(root)
    scope = {"_np": np, "_formula": formula, "_rows": formula.Scalars("float32"), **values}
    with np.errstate(all="ignore"):
        exec("def f():\n" + "".join(f"    {line}\n" for line in lines), scope)
        return scope["f"]()


def coverage(mask, first_i, first_j, size, n=3):
    """What the bounds say that a tile may show and hide, and what it does."""
    (op,) = valid(edit(ENTRY, MASK, mask)).ops
    source, scoring = scoring_source.Python(op), op.attention
    i, j = np.ogrid[first_i : first_i + size, first_j : first_j + size]
    given = {"i": i, "j": j, "n": n, "h": np.int64(2)}
    given |= {"first_i": i.min(), "last_i": i.max(), "first_j": j.min(), "last_j": j.max()}
    seen, *bounds = (_evaluated(source, x, **given) for x in (scoring.mask, *scoring.coverage))
    return tuple(map(bool, bounds)), (np.any(seen), not np.all(seen))


def test_the_bounds_of_any_mask_hold():
    rng, decided = random.Random(0), 0
    for _ in range(300):
        mask, tile = _condition(rng, rng.randrange(3)), [rng.randrange(30) for _ in range(2)]
        bounds, truth = coverage(mask, *tile, rng.randint(1, 6), rng.choice([-4, 0, 3, 8]))
        assert bounds[0] >= truth[0] and bounds[1] >= truth[1], (mask, tile)
        decided += not all(bounds)
    assert decided > 100


@pytest.mark.parametrize("mask", ["j <= i", "abs(i - j) < n", "i // 8 == j // 8 or j < n"])
def test_those_of_the_usual_masks_are_exact(mask):
    for first_i, first_j in np.ndindex(5, 5):
        bounds, truth = coverage(mask, 4 * first_i, 4 * first_j, 4)
        assert bounds == truth
