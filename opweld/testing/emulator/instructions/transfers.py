"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..decoding import DTYPES, FLOATS, Function, Site, decodes
from ..ptx import Address, Operand, Variable
from ..scheduler import Mask, Step
from .floats import flush

CACHE_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::*", "L2::*")
SEMANTICS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "cluster", "gpu", "sys")

COMBINERS: dict[str, Function] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, bound: np.where(old >= bound, 0, old + 1),
    "dec": lambda old, bound: np.where((old == 0) | (old > bound), bound, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def _access(site: Site, address: Address) -> str:
    """Take the modifiers that every access may have, and give its space."""
    site.ignore(*CACHE_HINTS, *SEMANTICS, *SCOPES, "v2", "v4", "v8")
    space = site.space()
    is_argument = isinstance(address.base, Variable) and address.base.space == "local"
    return "local" if is_argument and space != "generic" else space


def _elements(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _as_bits(kind: str) -> str:
    if kind not in FLOATS:
        return kind
    return "b32" if kind.endswith("x2") else f"b{8 * DTYPES[kind].itemsize}"


@decodes("ld", "ldu")
def _load(site: Site) -> Step:
    block, pc, kind = site.block, site.pc, _as_bits(site.type)
    space = _access(site, site.operands[1])
    addresses = site.address(site.operands[1], space)
    targets = [site.write(element, kind) for element in _elements(site.operands[0])]
    dtype, count = DTYPES[kind], len(targets)

    def run(mask: Mask) -> None:
        threads = mask.nonzero()[0]
        values = block.load(pc, space, threads, addresses(threads), count * dtype.itemsize)
        values = values.view(dtype)
        for i, target in enumerate(targets):
            target[threads] = values[i::count]

    return run


@decodes("st")
def _store(site: Site) -> Step:
    block, pc, kind = site.block, site.pc, _as_bits(site.type)
    space = _access(site, site.operands[0])
    addresses = site.address(site.operands[0], space)
    sources = [site.read(element, kind) for element in _elements(site.operands[1])]
    item = f"V{len(sources) * DTYPES[kind].itemsize}"

    def run(mask: Mask) -> None:
        threads = mask.nonzero()[0]
        items = np.array(sources).T[threads].ravel().view(item)
        block.store(pc, space, threads, addresses(threads), items)

    return run


@decodes("atom", "red")
def _atomic(site: Site) -> Step:
    block, dtype = site.block, DTYPES[site.type]
    operands = site.operands if site.name == "atom" else [[], *site.operands]
    space = _access(site, operands[1])
    site.ignore("noftz")
    operation = site.take(*COMBINERS) or ""
    combine, bits = COMBINERS[operation], _as_bits(site.type)
    addresses = site.address(operands[1], space)
    targets = [site.write(element, bits) for element in _elements(operands[0])]
    sources = [
        [site.read(element, bits) for element in _elements(operand)]
        for operand in operands[2 : 4 if operation == "cas" else 3]
    ]
    width = len(sources[0]) * DTYPES[bits].itemsize

    def run(mask: Mask) -> None:
        threads = mask.nonzero()[0]
        values = [np.stack(source, axis=1)[threads].view(dtype) for source in sources]
        previous = np.empty_like(values[0])
        for region, offsets, part in block.locate(space, threads, addresses(threads), width, True):
            if region is block.shared:
                block.ordering.update(site.pc, offsets, width, threads[part])
            flushes = site.type == "f32" and region is not block.shared
            memory = region.bytes.view(dtype).reshape(-1, width // dtype.itemsize)
            accesses = np.arange(len(threads))[part]
            for turn in _turns(offsets):
                rows = offsets[turn] // width
                old = previous[accesses[turn]] = memory[rows]
                given = [old, *(value[accesses[turn]] for value in values)]
                memory[rows] = flush(combine(*map(flush, given))) if flushes else combine(*given)
        for target, column in zip(targets, previous.view(DTYPES[bits]).T, strict=False):
            target[threads] = column

    return run


def _turns(offsets: np.ndarray) -> Iterator[np.ndarray]:
    """Split accesses into rounds, in each of which no two have the same address."""
    left = np.arange(len(offsets))
    while len(left):
        _, first = np.unique(offsets[left], return_index=True)
        yield left[first]
        left = np.delete(left, first)
