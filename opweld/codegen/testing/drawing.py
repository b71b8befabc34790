"""Draw calls from a declaration: make many at random, drop those that InferMeta refuses, and keep
the few that between them cover the most."""

from __future__ import annotations

import ast
import math
import random
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from ..ir import Op
from .faults import Fault, blamed_on
from .libraries import Subject
from .recipes import Recipe, attribute_values, size_symbols, width_symbols
from .tensors import LAYOUTS

# Around the sizes of a vector, a warp and a block. Even ones serve ops that refuse odd widths.
WIDTHS = (
    *(1, 2, 3, 5, 6, 7, 8, 9, 12, 16, 17, 31, 33, 34, 48, 64, 66, 100, 127, 128, 130),
    *(255, 256, 258, 768, 1024, 1025, 1026, 2050, 4096, 4099),
)
_LEADING = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 33, 133, 1031)
_COMPOSITE_WIDTHS = (1, 2, 3, 5, 6, 8, 12, 16, 17, 24, 33)
_COMPOSITE_LEADING = (0, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8)
"""Small, as a composite's work can far outgrow its tensors, and it has no tile of its own."""
_MAX_ELEMENTS = 40_000
_POOL = 12
"""How many valid calls are made for each one that is kept."""
_ATTEMPTS = 20_000


def draw(subject: Subject, count: int, seed: int) -> list[Recipe]:
    """`count` calls, or more if it takes more to use every dtype, flag and enum value."""
    return _covering(valid_calls(subject, count, seed), count)


def valid_calls(subject: Subject, count: int, seed: int) -> list[Recipe]:
    """Several times `count` calls, at random."""
    rng = random.Random(f"{subject.op.name} {seed}")
    named = _named_sizes(subject.op)
    pool: list[Recipe] = []
    large: list[tuple[int, Recipe]] = []
    refusal = ""
    for attempt in range(_ATTEMPTS):
        recipe = _random_recipe(subject, rng, named if attempt % 2 else [])
        with blamed_on("InferMeta", vars(subject.function)["op"]):
            try:
                elements = recipe.elements()
            except (TypeError, ValueError) as error:
                refusal = str(error)
                continue
        if elements > _MAX_ELEMENTS:
            large.append((elements, recipe))
        else:
            pool.append(recipe)
        if len(pool) >= _POOL * max(count, 24):
            break
    if not pool:  # The declaration itself asks for large tensors.
        large.sort(key=lambda each: each[0])
        pool = [each for size, each in large[: _POOL * count] if size < 100 * _MAX_ELEMENTS]
    if not pool:
        raise Fault(
            "InferMeta",
            f"no small call that was drawn meets the declaration of `{subject.op.name}`; pass one "
            f"that does to `opweld.testing.check_call`. The last refusal: {refusal}",
        )
    return pool


def _named_sizes(op: Op) -> list[int]:
    """Numbers in the op's conditions, such as the 96 in `H % 96 == 0`, and their neighbours."""
    numbers = {
        node.value
        for rule in (*op.rules, *(value for _, value in op.lets))
        for node in ast.walk(rule.tree)
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value > 2
    }
    return sorted({size for each in numbers for size in (each, each + 1, 2 * each, 3 * each)})


def _random_recipe(subject: Subject, rng: random.Random, named: list[int]) -> Recipe:
    op = subject.op
    widths = width_symbols(op)
    values: dict[str, Any] = {name: rng.choice(choices) for name, choices in op.dtypes}

    def size(wide: bool) -> int:
        if named and rng.random() < 0.3:
            return rng.choice(named)
        if op.composite:
            return rng.choice(_COMPOSITE_WIDTHS if wide else _COMPOSITE_LEADING)
        return rng.choice(WIDTHS if wide else _LEADING)

    shapes: list[tuple[int, ...]] = []
    for name, variadic in size_symbols(op).items():
        if variadic and shapes and rng.random() < 0.85:
            values[name] = shapes[-1] if rng.random() < 0.7 else _related(shapes[-1], rng)
        elif variadic:
            rank = rng.choice((0, 1, 1, 2, 2, 3, 4))
            values[name] = tuple(size(name in widths and i == rank - 1) for i in range(rank))
        else:
            values[name] = size(name in widths)
        shapes += [values[name]] * variadic
    for each in op.attributes:
        options = attribute_values(each) + named * (each.kind == "int" and not each.is_list)
        if op.composite and each.kind == "float" and not each.is_list:
            options.append(0.0)  # A body is apt to branch on it.
        values[each.name] = options[0] if rng.random() < 0.3 else rng.choice(options)
    plain = rng.random() < 0.4  # Fast paths want every input contiguous at once.
    return Recipe(
        subject,
        values,
        frozenset(each.name for each in op.inputs if each.optional and rng.random() < 0.35),
        {each.name: rng.choice(LAYOUTS) for each in op.inputs if not plain},
        {
            each.name: rng.getrandbits(8)
            for each in op.inputs
            if any(dim.broadcast for dim in each.dims) and rng.random() < 0.6
        },
        seed=100 * rng.randrange(1000),
    )


def _related(shape: tuple[int, ...], rng: random.Random) -> tuple[int, ...]:
    """Two shapes that an op takes are seldom independent: one tends to divide the other."""
    return tuple(rng.choice((size, size, 1, size // 2 or 1)) for size in shape)


def _covering(pool: list[Recipe], count: int) -> list[Recipe]:
    candidates = [(each, list(_choices(each)), list(_traits(each))) for each in pool]
    missing = {choice for _, choices, _ in candidates for choice in choices}
    used: Counter[Hashable] = Counter()
    chosen: list[Recipe] = []

    def novelty(i: int) -> tuple[int, float]:
        _, choices, traits = candidates[i]
        fresh = sum(1 / (1 + used[each]) ** 2 for each in (*choices, *traits))
        return len(missing.intersection(choices)), fresh

    while candidates and (missing or len(chosen) < count):
        recipe, choices, traits = candidates.pop(max(range(len(candidates)), key=novelty))
        missing.difference_update(choices)
        used.update((*choices, *traits))
        chosen.append(recipe)
    return chosen


def _is_empty(recipe: Recipe) -> bool:
    return any(0 in each.shape for each in recipe.metas.values())


def _choices(recipe: Recipe) -> Iterator[Hashable]:
    """What some call must have. An empty call runs no kernel, so it counts for nothing else."""
    op = recipe.subject.op
    if _is_empty(recipe):
        yield "empty"
        return
    for name, _ in op.dtypes:
        yield name, recipe.values[name]
    for attribute in op.attributes:
        value = recipe.values[attribute.name]
        every_value = attribute.kind in ("bool", "enum", "dtype")
        yield attribute.name, value if every_value else value == attribute.default
    for each in op.inputs:
        yield each.name, each.name in recipe.absent


def _traits(recipe: Recipe) -> Iterator[Hashable]:
    """What it is good to vary."""
    if _is_empty(recipe):
        return
    name, first = next(iter(recipe.metas.items()))
    *leading, width = first.shape or (1,)
    rows = math.prod(leading)
    ragged = width % 8 != 0
    yield "width", width.bit_length() // 3, ragged
    yield "rows", rows.bit_length() // 3, first.ndim
    yield "tail", first.dtype, ragged, width > 8 and rows > 1
    yield "plain", first.dtype, ragged, not recipe.layouts
    for name, meta in recipe.metas.items():
        if math.prod(meta.shape) > 8:
            yield "layout", name, recipe.layouts.get(name, "contiguous")
        yield "broadcast", name, name in recipe.collapsed
