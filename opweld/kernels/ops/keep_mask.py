"""The plan and the reference of `attention_keep_mask`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...runtime.arguments import Divisor
from ...runtime.plan import Call, Launch, NeedsCopy, Plan, is_contiguous
from ...runtime.random import RandomState
from ...runtime.rules import cdiv
from ..attention import dropout

_THREADS = 256


def plan(call: Call) -> Plan | NeedsCopy:
    if strided := {name: x.shape for name, x in call.inputs.items() if not is_contiguous(x)}:
        return NeedsCopy(strided)
    rows, keys = call.outputs["keep"].shape
    return Plan(
        Path(__file__).with_suffix(".cu"),
        (Launch(call.op, cdiv(rows * keys, _THREADS), _THREADS),) if rows * keys else (),
        declarations=("static double dropout_rate(const auto& p) { return p.dropout_p; }",),
        arguments={"queries": call.attributes["queries"], "keys": Divisor(keys)},
    )


def reference(
    heads: NDArray[np.int32],
    rows: NDArray[np.int32],
    first_keys: NDArray[np.int32],
    queries: int,
    keys: int,
    dropout_p: float,
    rng: RandomState | None,
) -> NDArray[np.bool_]:
    keep = np.arange(keys) >= first_keys[:, None]
    for head, first in {*zip(heads.tolist(), first_keys.tolist(), strict=True)} if rng else ():
        assert rng is not None
        at = (heads == head) & (first_keys == first)
        span = range(int(rows[at].min()), int(rows[at].max()) + 1)
        drawn = dropout.keep_mask(
            rng, dropout_p, range(head, head + 1), span, queries, keys - first
        )
        keep[at, first:] = drawn[0, rows[at] - span.start]
    return keep
