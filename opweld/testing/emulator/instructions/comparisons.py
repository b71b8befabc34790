"""Comparisons, and the choices that follow from them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..decoding import DTYPES, FLOATS, Function, Site, decodes
from ..ptx import Pair
from ..scheduler import Mask, Step
from .floats import flush

_RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    # For unsigned integers.
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    # True if either is a NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
_CONNECTIVES: dict[str, Function] = {
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
}
_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
}


def _comparison(site: Site) -> tuple[Callable[[], Mask], Callable[[Mask], Mask]]:
    """The relation between the sources, and what joins it to a last predicate if there is one."""
    relation = site.choose(_RELATIONS)
    a, b = (site.read(operand, site.type) for operand in site.operands[1:3])
    compare = (lambda: relation(flush(a), flush(b))) if site.take("ftz") else lambda: relation(a, b)
    if connective := _CONNECTIVES.get(site.take(*_CONNECTIVES) or ""):
        other = site.predicate(site.operands[3])
        return compare, lambda truth: connective(truth, other())
    return compare, lambda truth: truth


@decodes("setp")
def _set_predicate(site: Site) -> Step:
    compare, join = _comparison(site)
    if not isinstance(site.operands[0], Pair):
        target = site.write(site.operands[0], "pred")
        return lambda mask: np.copyto(target, join(compare()), where=mask)
    targets = [site.write(register, "pred") for register in site.operands[0]]

    def run(mask: Mask) -> None:
        truth = compare()
        # A packed type compares its two halves; any other gives the opposite as well.
        results = join(truth if truth.ndim == 2 else np.array([truth, ~truth]))
        for target, result in zip(targets, results, strict=True):
            np.copyto(target, result, where=mask)

    return run


@decodes("set")
def _set_value(site: Site) -> Step:
    compare, join = _comparison(site)
    kind = site.types[0]
    target = site.write(site.operands[0], kind)
    if kind not in FLOATS and site.type.endswith("x2"):
        target = target.view(np.uint16).reshape(-1, 2).T
    true = np.array(1 if kind in FLOATS else -1).astype(target.dtype)
    false = np.zeros_like(true)
    return lambda mask: np.copyto(target, np.where(join(compare()), true, false), where=mask)


@decodes("selp")
def _select(site: Site) -> Step:
    kind = f"b{8 * DTYPES[site.type].itemsize}"
    return site.compute(lambda a, b, first: np.where(first, a, b), kind, kind, kind, "pred")


@decodes("testp")
def _test_class(site: Site) -> Step:
    return site.compute(site.choose(_CLASSES), "pred", site.type)
