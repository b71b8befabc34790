"""Draw calls from a declaration: make many at random, and drop those that InferMeta refuses."""

from __future__ import annotations

import ast
import random
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..codegen.formula.scores import ATTENDED
from ..codegen.ir.ops import Expr, Op
from .case_specs import CaseSpec, attribute_values, other_dtypes, size_symbols, width_symbols
from .coverage import choices_of, covering, is_empty, settings_of, untried
from .faults import Fault, blamed_on
from .libraries import Subject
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
_ATTENTION_AXES = ((0, 1, 1, 1, 2), (1, 2, 2, 4), (0, 1, 5, 40, 70, 140, 140), (3, 8, 16, 16, 24))
"""Those of the queries, keys and values. They cross a tile's edge, and suit the tensor cores."""
_MAX_ELEMENTS = 40_000
_NARROW = 1026
_POOL = 12
"""How many valid calls are made for each one that is kept."""
_ATTEMPTS = 20_000
_FRESH_ATTEMPTS = 2_000
"""After these, calls are made from those that were accepted."""
_LARGEST_LIMIT = 1e300
"""Twice this is still finite."""


def draw(subject: Subject, count: int, seed: int) -> list[CaseSpec]:
    """`count` calls, or more if it takes more to use every dtype, flag and enum value."""
    return covering(valid_calls(subject, count, seed), count)


def tallest(subject: Subject, seed: int) -> CaseSpec | None:
    """The largest call whose rows are narrow, with as many optional inputs as any."""
    widths = width_symbols(subject.op)

    def is_narrow(spec: CaseSpec) -> bool:
        return all(np.ravel(spec.values[name])[-1:].sum() <= _NARROW for name in widths)

    tall = (spec for spec in valid_calls(subject, 1, seed) if is_narrow(spec))
    return max(
        tall,
        key=lambda spec: (spec.elements() > _MAX_ELEMENTS // 2, -len(spec.absent), spec.elements()),
        default=None,
    )


def valid_calls(
    subject: Subject, count: int, seed: int, elements: int = _MAX_ELEMENTS
) -> list[CaseSpec]:
    """Several times `count` calls at random, whose tensors have at most so many `elements`."""
    op = subject.op
    rng = random.Random(f"{op.name} {seed}")
    pool, last_error = _pool(subject, count, elements, rng, {})
    # Values at a condition's limits can be extreme, so they serve only where ordinary ones do not.
    if (missing := untried(op, pool)) and (values := _values_near_limits(op)):
        more, _ = _pool(subject, count, elements, rng, values)
        pool += [spec for spec in more if missing.keys() & choices_of(spec)]
    if not pool:
        raise Fault(
            "InferMeta",
            f"no small call that was drawn meets the declaration of `{op.name}`; pass one "
            f"that does to `opweld.testing.check_call`. The last refusal: {last_error}",
        )
    return pool


def _pool(
    subject: Subject,
    count: int,
    largest: int,
    rng: random.Random,
    more_values: Mapping[str, list[Any]],
) -> tuple[list[CaseSpec], str]:
    """The calls that were accepted, and why the last of the others was refused."""
    named = _named_sizes(subject.op)
    pool: list[CaseSpec] = []
    large: list[tuple[int, CaseSpec]] = []
    last_error = ""
    missing = untried(subject.op, ())
    empty: list[tuple[CaseSpec, set[Hashable]]] = []
    for attempt in range(_ATTEMPTS):
        spec = _random_spec(subject, rng, named if attempt % 2 else [], more_values)
        if pool and attempt >= _FRESH_ATTEMPTS:
            # An empty call that makes a missing choice is a short step from one that counts.
            leads = [lead for lead, settings in empty if not settings.isdisjoint(missing)]
            spec = _crossed(rng.choice(leads if leads and attempt % 3 else pool), spec, rng)
        with blamed_on("InferMeta", vars(subject.function)["op"]):
            try:
                elements = spec.elements()
            except (TypeError, ValueError) as error:
                last_error = str(error)
                continue
        if elements > largest:
            large.append((elements, spec))
        elif attempt < _FRESH_ATTEMPTS or not (pool and is_empty(spec)):
            pool.append(spec)
            empty += [(spec, set(settings_of(spec)))] if is_empty(spec) else []
            for choice in choices_of(spec):
                missing.pop(choice, None)
        # Where valid calls are rare, a choice that is still missing may only be rarer.
        is_searching = missing and _FRESH_ATTEMPTS <= attempt < 3 * _FRESH_ATTEMPTS
        if len(pool) >= _POOL * max(count, 24) and not is_searching:
            break
    if not pool:  # The declaration itself asks for large tensors.
        large.sort(key=lambda pair: pair[0])
        pool = [spec for size, spec in large[: _POOL * count] if size < 100 * _MAX_ELEMENTS]
    return pool, last_error


def _conditions(op: Op) -> list[Expr]:
    return [*op.rules, *(value for _, value in op.lets)]


def _named_numbers(op: Op) -> list[Any]:
    nodes = (node for rule in _conditions(op) for node in ast.walk(rule.tree))
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [constant for constant in constants if type(constant) in (int, float)]


def _named_sizes(op: Op) -> list[int]:
    """Numbers in the op's conditions, such as the 96 in `H % 96 == 0`, and their neighbours."""
    numbers = (number for number in _named_numbers(op) if isinstance(number, int) and number > 2)
    return sorted(
        {size for number in numbers for size in (number, number + 1, 2 * number, 3 * number)}
    )


def _values_near_limits(op: Op) -> dict[str, list[Any]]:
    """For each number that a condition reads, values at, between and past those that they name."""
    limits = {0, *(number for number in _named_numbers(op) if number < _LARGEST_LIMIT)}
    limits.add(2 * max(limits) + 1)
    points = sorted({sign * limit for limit in limits for sign in (1, -1)})
    floats = [*map(float, points), *((a + b) / 2 for a, b in pairwise(points))]
    by_kind: dict[str, list[Any]] = {"float": floats, "int": sorted(set(map(round, floats)))}
    read = {name for rule in _conditions(op) for name in rule.names}
    return {
        attribute.name: by_kind[attribute.kind]
        for attribute in op.attributes
        if attribute.name in read and attribute.kind in by_kind and not attribute.is_list
    }


def _random_values(op: Op, rng: random.Random, named: list[int], dtypes: bool) -> dict[str, Any]:
    """The sizes, and if asked the dtypes."""
    widths = width_symbols(op)
    values: dict[str, Any] = {name: rng.choice(choices) for name, choices in op.dtypes if dtypes}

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
        shapes += [values[name]] if variadic else []
    for tensor in op.inputs if op.attention else ():
        if tensor.name in ATTENDED:
            axes = zip(tensor.dims, _ATTENTION_AXES, strict=True)
            values |= {dim.size.text: rng.choice(sizes) for dim, sizes in axes if dim.binds}
    return values


def _random_spec(
    subject: Subject, rng: random.Random, named: list[int], more_values: Mapping[str, list[Any]]
) -> CaseSpec:
    op = subject.op
    values = _random_values(op, rng, named, dtypes=True)
    for attribute in op.attributes:
        options = (
            attribute_values(attribute)
            + other_dtypes(attribute, op)
            + named * (attribute.kind == "int" and not attribute.is_list)
        )
        options += more_values.get(attribute.name, ())
        if op.composite and attribute.kind == "float" and not attribute.is_list:
            options.append(0.0)  # A body is apt to branch on it.
        values[attribute.name] = options[0] if rng.random() < 0.3 else rng.choice(options)
    further = []
    for _ in range(rng.choice((0, 1, 2, 2)) if any(t.is_list for t in op.inputs) else 0):
        # Only a formula's kernel takes a list of several dtypes.
        other = _random_values(op, rng, named, dtypes=bool(op.formula))
        varying = subject.by_position if rng.random() < 0.6 else set()
        further.append({name: value for name, value in other.items() if name in varying})
    plain = rng.random() < 0.4  # Fast paths want every input contiguous at once.
    return CaseSpec(
        subject,
        values,
        frozenset(tensor.name for tensor in op.inputs if tensor.optional and rng.random() < 0.35),
        {tensor.name: rng.choice(LAYOUTS) for tensor in op.inputs if not plain},
        {
            tensor.name: rng.getrandbits(8)
            for tensor in op.inputs
            if any(dim.broadcast for dim in tensor.dims) and rng.random() < 0.6
        },
        seed=100 * rng.randrange(1000),
        further=tuple(further),
    )


def _crossed(valid: CaseSpec, other: CaseSpec, rng: random.Random) -> CaseSpec:
    """A call with some choices of another. It meets strict rules far more often than a new one."""
    names = [*other.values, *sorted(valid.absent ^ other.absent)]
    taken = set(rng.sample(names, rng.randint(1, max(len(names) // 2, 1)))) if names else set()
    return replace(
        other,
        values={name: (other if name in taken else valid).values[name] for name in valid.values},
        absent=valid.absent ^ (taken - other.values.keys()),
    )


def _related(shape: tuple[int, ...], rng: random.Random) -> tuple[int, ...]:
    """Two shapes that an op takes are seldom independent: one tends to divide the other."""
    return tuple(rng.choice((size, size, 1, size // 2 or 1)) for size in shape)
