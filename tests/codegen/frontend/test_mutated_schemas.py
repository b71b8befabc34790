"""A damaged schema gives diagnostics, or code that imports, and never a traceback."""

import random

import pytest

from support.declarations import DIALECTS, FEATURES, valid
from support.mutations import exercise, mutate_file, mutate_value

SEEDS = {**DIALECTS, "features": FEATURES}


@pytest.mark.parametrize("mutate", [mutate_value, mutate_file])
@pytest.mark.parametrize("name", SEEDS)
def test_mutants(name, mutate):
    rng, original, accepted = random.Random(name), valid(SEEDS[name]), []
    for _ in range(300):
        text = mutate(rng, SEEDS[name])
        try:
            accepted.append(exercise(text, original) is not None)
        except Exception as error:
            error.add_note(ascii(text))
            raise
    assert 10 < sum(accepted) < 290, "the mutations must reach both outcomes"
