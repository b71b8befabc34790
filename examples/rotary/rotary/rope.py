"""The launch plan and the NumPy references. The gradient is the same turn, the other way."""

import math
from pathlib import Path

import numpy as np

from opweld.kernels import views
from opweld.kernels.arrays import Floats
from opweld.runtime.plan import VECTOR_BYTES, Call, Launch, NeedsCopy, Plan
from opweld.runtime.rules import cdiv

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 256


def plan(call: Call) -> Plan | NeedsCopy:
    (output,) = call.outputs.values()
    rows, pairs = math.prod(output.shape[:-1]), call.symbols["P"]
    if rows * pairs == 0:
        return Plan(SOURCE, ())
    vector = VECTOR_BYTES // output.dtype.itemsize
    found = {}
    for name, operand in call.inputs.items():
        view = views.row_view(operand, operand.shape, -1, vector, ragged=False, broadcast=False)
        if view is None:
            return NeedsCopy({name: operand.shape})
        found[name] = view
    whole = pairs % vector == 0 and all(view.access == "aligned" for view in found.values())
    count = vector if whole else 1
    return Plan(
        SOURCE,
        (Launch(call.op, cdiv(rows * pairs // count, THREADS), THREADS),),
        views=found,
        declarations=(f"static constexpr int kPairs = {count};",),
        rows=rows,
        width=2 * pairs,
        notes=(f"a thread turns {count} of a head's {pairs} pairs",),
    )


def reference(x: Floats, cos: Floats, sin: Floats, pairs: str) -> Floats:
    _, positions, _, width = x.shape
    cos, sin = cos[:positions, None], sin[:positions, None]
    features = np.arange(width)
    first, second = features.reshape(2, -1) if pairs == "halves" else features.reshape(-1, 2).T
    y = np.empty_like(x)
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def reference_grad(cos: Floats, sin: Floats, y_grad: Floats, pairs: str) -> Floats:
    return reference(y_grad, cos, -sin, pairs)
