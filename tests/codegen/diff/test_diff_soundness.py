"""When `diff` finds no break, generated code agrees: the old version's callers still work."""

import contextlib
import itertools
import random
from functools import cache

import pytest

from opweld.codegen.diff.native import compare_libraries
from support.callers import INTERFACES, broken, callers, installed
from support.versions import ENTANGLED, TRAITS, versions

NEVER_PASS = ("library", "new input", "new output", "autocast")
DRAWS = [
    pytest.param(
        seed,
        traits,
        id=f"{' and '.join(traits)} {seed}",
        marks=() if seed == 1 and traits in ENTANGLED else pytest.mark.slow,
    )
    for seed in range(1, 16)
    for traits in (*zip(TRAITS), *ENTANGLED)
]


@cache
def judged(seed, *traits):
    """Each version by its text, and each change from one to another with whether it passes."""
    libraries = versions(traits, random.Random(f"{traits} {seed}"), variety=0.15 if seed else 0)
    return libraries, {
        (old, new): not any(
            change.breaks for _, change in compare_libraries(libraries[old], libraries[new])
        )
        for old, new in itertools.permutations(libraries, 2)
    }


@contextlib.contextmanager
def trial(libraries, seed):
    """A function that gives the first caller of one version that another breaks, or None."""
    with contextlib.ExitStack() as stack:
        version = cache(lambda text: stack.enter_context(installed(libraries[text])))
        working = cache(lambda text: callers(version(text), random.Random(seed)))
        yield lambda old, new: next(broken(working(old), version(new)), None)


def hold_to_the_callers(verdicts, first_break):
    for (old, new), passes in verdicts.items():
        if passes:
            assert first_break(old, new) is None, f"from {old}\nto {new}"


@pytest.mark.parametrize("trait", TRAITS)
def test_a_change_that_passes_keeps_every_caller(trait):
    libraries, verdicts = judged(0, trait)
    assert len(libraries) == len(TRAITS[trait])
    with trial(libraries, 0) as first_break:
        hold_to_the_callers(verdicts, first_break)
        assert any(first_break(*pair) for pair, passes in verdicts.items() if not passes)
    assert any(verdicts.values()) == (trait not in NEVER_PASS)


def test_every_interface_is_called():
    called = set()
    for library in judged(0, "body")[0].values():
        with installed(library) as version:
            called |= {caller.func for caller, _ in callers(version, random.Random(0))}
    assert called == INTERFACES


def test_a_fair_share_of_the_changes_pass():
    verdicts = [passes for trait in TRAITS for passes in judged(0, trait)[1].values()]
    assert sum(verdicts) > len(verdicts) / 6


@pytest.mark.parametrize(("seed", "traits"), DRAWS)
def test_it_does_so_among_drawn_traits(seed, traits):
    libraries, verdicts = judged(seed, *traits)
    with trial(libraries, seed) as first_break:
        hold_to_the_callers(verdicts, first_break)
