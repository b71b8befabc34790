"""The decoders, one module for each family of instructions."""

from . import (
    barriers,
    bulk_copies,
    comparisons,
    control,
    conversions,
    copies,
    floats,
    integers,
    matrices,
    mbarriers,
    transfers,
    warps,
    wgmma,
)

__all__ = [
    "barriers",
    "bulk_copies",
    "comparisons",
    "control",
    "conversions",
    "copies",
    "floats",
    "integers",
    "matrices",
    "mbarriers",
    "transfers",
    "warps",
    "wgmma",
]
