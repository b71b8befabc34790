"""A warp's matrix instructions: `mma`, `ldmatrix`, `stmatrix` and `movmatrix`.

All are made of 8x8 tiles, in which lane `4 * r + c` holds columns `2c` and `2c + 1` of row `r`:
a register's two halves for 16-bit elements, and two registers for float32. So one register of a
warp, read as 16-bit elements in the order of its lanes, is a tile in row-major order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..decoding import DTYPES, Site, decodes
from ..faults import UnmodelledError
from ..ordering import WARP
from ..ptx import Address
from ..scheduler import Mask, Step

_ROW_BYTES = 16
_FLOAT32_BITS_OF_A_DOUBLE = ~np.uint64(2**29 - 1)


def tiles_of(registers: Sequence[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """[register, thread] words, as [register, warp, row, column]."""
    return np.ascontiguousarray(registers).view(dtype).reshape(len(registers), -1, 8, 8)


def left_operand(registers: Sequence[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    """A, as [warp, 16, k]. Its tiles go down, then across."""
    tiles = tiles_of(registers, dtype).astype(np.float64)
    warps = tiles.shape[1]
    return tiles.reshape(-1, 2, warps, 8, 8).transpose(2, 1, 3, 0, 4).reshape(warps, 16, -1)


def accumulate(product: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
    """Add a [warp, 16, n] product to [register, thread] accumulators, or to nothing.

    Tensor cores truncate their sums, so the exact sum is rounded toward zero.
    """
    warps, _, n = product.shape
    total = product.reshape(warps, 2, 8, n // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    total = total.reshape(n // 2, warps * WARP)
    if previous is not None:
        total = total + previous
    return (total.view(np.uint64) & _FLOAT32_BITS_OF_A_DOUBLE).view(np.float64).astype(np.float32)


def element_type(site: Site, types: list[str]) -> np.dtype:
    if types not in (["f32", "f16", "f16"], ["f32", "bf16", "bf16"]):
        raise UnmodelledError(f"`{site.name}` on other than f16 or bf16, with f32 accumulators")
    return DTYPES[types[1]]


def _assign(targets: list[np.ndarray], values: np.ndarray, mask: Mask) -> None:
    for target, value in zip(targets, values, strict=True):
        np.copyto(target, value, where=mask)


@decodes("mma")
def _multiply(site: Site) -> Step:
    site.ignore("m16n8k16", "m16n8k8", "row", "col")
    dtype = element_type(site, site.types[:3])
    d = [site.write(register, "f32") for register in site.operands[0]]
    a, b, c = (
        [site.read(register, kind) for register in operand]
        for operand, kind in zip(site.operands[1:], ("b32", "b32", "f32"), strict=True)
    )

    def run(mask: Mask) -> None:
        # B's tiles are [n, k], and go along k.
        right = tiles_of(b, dtype).astype(np.float64).transpose(1, 0, 3, 2)
        product = left_operand(a, dtype) @ right.reshape(len(right), -1, 8)
        _assign(d, accumulate(product, np.array(c)), mask)

    return site.aligned(run)


def _tile_rows(
    site: Site, address: Address, count: int
) -> tuple[str, Callable[[Mask], tuple[np.ndarray, np.ndarray]]]:
    """The space, and a function from a mask to the threads that give a row and their addresses."""
    site.ignore("m8n8", f"x{count}")
    space = site.space()
    addresses = site.address(address, space)
    gives_a_row = np.arange(site.block.lanes) % WARP < 8 * count

    def rows(mask: Mask) -> tuple[np.ndarray, np.ndarray]:
        threads = (mask & gives_a_row).nonzero()[0]
        return threads, addresses(threads)

    return space, rows


@decodes("ldmatrix", types={"b16"})
def _load(site: Site) -> Step:
    targets = [site.write(register, "b32") for register in site.operands[0]]
    space, rows = _tile_rows(site, site.operands[1], len(targets))
    axes = (1, 0, 3, 2) if site.take("trans") else (1, 0, 2, 3)

    def run(mask: Mask) -> None:
        items = site.block.load(site.pc, space, *rows(mask), _ROW_BYTES)
        tiles = items.view(np.uint16).reshape(-1, len(targets), 8, 8).transpose(axes)
        words = tiles.ravel().view(np.uint32).reshape(len(targets), -1)
        for target, value in zip(targets, words, strict=True):
            target[mask] = value

    return site.aligned(run)


@decodes("stmatrix", types={"b16"})
def _store(site: Site) -> Step:
    sources = [site.read(register, "b32") for register in site.operands[1]]
    space, rows = _tile_rows(site, site.operands[0], len(sources))
    axes = (1, 0, 3, 2) if site.take("trans") else (1, 0, 2, 3)

    def run(mask: Mask) -> None:
        tiles = tiles_of([source[mask] for source in sources], np.uint16).transpose(axes)
        site.block.store(site.pc, space, *rows(mask), tiles.ravel().view(f"V{_ROW_BYTES}"))

    return site.aligned(run)


@decodes("movmatrix", types={"b16"})
def _transpose(site: Site) -> Step:
    site.ignore("m8n8", "trans")

    def transpose(register: np.ndarray) -> np.ndarray:
        return tiles_of([register], np.uint16).swapaxes(2, 3).ravel().view(np.uint32)

    return site.aligned(site.compute(transpose, "b32", "b32"))
