"""Integer arithmetic, logic, and the instructions that rearrange bits."""

from __future__ import annotations

import functools

import numpy as np

from ..decoding import DTYPES, INTEGERS, Function, Site, decodes
from ..ptx import Register
from ..scheduler import Mask, Step

_LOW_WORD = 0xFFFFFFFF
_CARRY = Register("the carry flag", 1)


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Rounded toward zero. A division by zero gives all ones."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


_ELEMENTWISE: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _quotient,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": np.logical_not,
}


def _bits(site: Site) -> int:
    return 8 * DTYPES[site.type].itemsize


@decodes(*_ELEMENTWISE, types=INTEGERS)
def _elementwise(site: Site) -> Step:
    return site.compute(_ELEMENTWISE[site.name], *[site.type] * len(site.operands))


@decodes("mul", "mad", types=INTEGERS)
def _multiply(site: Site) -> Step:
    kind, bits = site.type, _bits(site)
    wide = f"{kind[0]}{2 * bits}"
    half = site.take("lo", "hi", "wide")

    def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if half == "lo":
            return a * b
        if bits == 64:
            return _high_product(a, b)
        whole = np.multiply(a, b, dtype=DTYPES[wide])
        return whole if half == "wide" else whole >> bits

    result = wide if half == "wide" else kind
    if site.name == "mul":
        return site.compute(product, result, kind, kind)
    return site.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


def _high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The upper half of a product of 64-bit integers, signed or not."""
    x, y = a.view(np.uint64), b.view(np.uint64)
    middle = (x >> 32) * (y & _LOW_WORD) + ((x & _LOW_WORD) * (y & _LOW_WORD) >> 32)
    other = (x & _LOW_WORD) * (y >> 32) + (middle & _LOW_WORD)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + (other >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@decodes("add.cc", "addc", "sub.cc", "subc", "mad.lo.cc", "mad.hi.cc", "madc.lo", "madc.hi")
def _with_carry(site: Site) -> Step:
    bits = _bits(site)
    operation, *modifiers = site.name.split(".")
    sets_carry = site.take("cc") or "cc" in modifiers
    carry = site.block.register(_CARRY)
    target = site.write(site.operands[0], f"u{bits}")
    sources = [site.read(operand, site.type) for operand in site.operands[1:]]

    def run(mask: Mask) -> None:
        *factors, b = (source.astype(object) for source in sources)
        a = np.prod(factors, axis=0) >> (bits if "hi" in modifiers else 0)
        a, b = a % 2**bits, b % 2**bits + (carry if operation.endswith("c") else 0)
        total = a - b if operation.startswith("sub") else a + b
        np.copyto(target, total % 2**bits, "unsafe", mask)
        if sets_carry:
            np.copyto(carry, total >> bits != 0, where=mask)

    return run


@decodes("shl", "shr")
def _shift(site: Site) -> Step:
    shift, bits = np.left_shift if site.name == "shl" else np.right_shift, _bits(site)
    if isinstance(amount := site.operands[2], int):
        return site.compute(lambda a, _: shift(a, min(amount, bits)), site.type, site.type, "u32")
    return site.compute(
        lambda a, b: shift(a, np.minimum(b, bits).astype(a.dtype)), site.type, site.type, "u32"
    )


def _join(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint64) << 32 | low


@decodes("shf")
def _funnel_shift(site: Site) -> Step:
    left, clamps = site.take("l", "r") == "l", site.take("clamp", "wrap") == "clamp"

    def shift(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        return _join(low, high) >> (32 - amount if left else amount)

    return site.compute(shift, *["u32"] * 4)


@decodes("prmt")
def _permute(site: Site) -> Step:
    places = np.arange(4, dtype=np.uint32)[:, None]

    def permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
        nibbles = selector >> 4 * places
        chosen = _join(low, high) >> 8 * (nibbles & 7) & 0xFF
        chosen = np.where(nibbles & 8, (chosen >> 7) * 0xFF, chosen)
        return np.bitwise_or.reduce(chosen << 8 * places)

    return site.compute(permute, *["u32"] * 4)


@decodes("lop3")
def _three_input_logic(site: Site) -> Step:
    rows = [row for row in range(8) if site.operands[4] >> row & 1]

    def evaluate(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        terms = (
            (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows
        )
        return functools.reduce(np.bitwise_or, terms, np.zeros_like(a))

    return site.compute(evaluate, *["u32"] * 5)


def _ones(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`count` low bits. NumPy shifts everything out when the count is the width or more."""
    return ~(~np.zeros((), dtype) << count.astype(dtype))


@decodes("bfe")
def _extract_field(site: Site) -> Step:
    bits = _bits(site)

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = np.minimum(start & 0xFF, bits), np.minimum(length & 0xFF, bits)
        spare = (bits - length).astype(a.dtype)
        return a >> start.astype(a.dtype) << spare >> spare

    return site.compute(extract, site.type, site.type, "u32", "u32")


@decodes("bfi")
def _insert_field(site: Site) -> Step:
    def insert(
        field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray
    ) -> np.ndarray:
        start = (start & 0xFF).astype(base.dtype)
        place = _ones(length & 0xFF, base.dtype) << start
        return base & ~place | field << start & place

    return site.compute(insert, site.type, site.type, site.type, "u32", "u32")


def _bit_length(a: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.bitwise_count(a).astype(np.int32)


@decodes("popc")
def _count_ones(site: Site) -> Step:
    return site.compute(np.bitwise_count, "u32", site.type)


@decodes("clz")
def _count_leading_zeros(site: Site) -> Step:
    bits = _bits(site)
    return site.compute(lambda a: bits - _bit_length(a), "u32", site.type)


@decodes("bfind")
def _find_highest_bit(site: Site) -> Step:
    bits, as_shift = _bits(site), site.take("shiftamt")

    def find(a: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, -1, bits - length if as_shift else length - 1)

    return site.compute(find, "s32", site.type)


@decodes("brev")
def _reverse_bits(site: Site) -> Step:
    def reverse(a: np.ndarray) -> np.ndarray:
        flipped = np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little")
        return flipped.view(a.dtype)

    return site.compute(reverse, site.type, site.type)
