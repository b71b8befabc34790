"""Find, from the planner itself, the widths on both sides of every change of strategy."""

import functools
import re

from . import planning
from .cases import BY_NAME

_WIDTHS = sorted({round(8 * 1.18**i) for i in range(58)})


def strategy(case, dtype, width, device):
    """What decides which code runs, short of the tile's exact numbers."""
    found = []
    arguments = case.arguments((2, width), dtype)
    for planned in planning.plans(case, arguments, device):
        tile = dict(re.findall(r"\.(\w+) = ([\w:]+)", planned.plan.declarations[0]))
        lanes = int(tile["lanes"])
        reduction = (lanes >= 32) + (lanes > 32) + (lanes > 256)
        flags = (tile[name] != "0" for name in ("staged_bytes", "staged_stores", "prefetch"))
        found.append((tile["sweep"], tile["shared_sums"], reduction, tile["groups"] == "1", *flags))
    return found


@functools.cache
def widths(name, dtype, device):
    """For each strategy, aligned and ragged, the first and the last sampled width that takes it."""
    first, last = {}, {}
    for width in _WIDTHS:
        for columns in (width - width % 8, width | 1):
            for direction, kind in enumerate(strategy(BY_NAME[name], dtype, columns, device)):
                first.setdefault((direction, columns % 2, kind), columns)
                last[direction, columns % 2, kind] = columns
    return sorted({*first.values(), *last.values()})
