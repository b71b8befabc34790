"""A digest of all that a compiled call expands to, so that a cache never gives a stale graph."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from ...checking import check_inputs
from ...op import Op
from ...protocol import Tensors
from ...spec import Attributes
from ...tracing.tracer import trace
from . import autocast
from .arrays import ARRAYS

_RUNTIME = Path(__file__).parents[2]


def digest(op: Op, tensors: Tensors, attributes: Attributes, result: Any) -> str:
    """Kernels and references are left out: a graph calls them by name, as they are then."""
    op, tensors = op.flatten(tensors, attributes)
    results = result if isinstance(result, tuple) else (result,)
    outputs = [x for item in results for x in (item if isinstance(item, list) else [item])]
    facts: list[object] = [_code(_RUNTIME), _code(op.generated_folder)]
    facts += [
        (output.shape, output.stride(), output.dtype) for output in outputs if output is not None
    ]
    if op.body:
        metas = check_inputs(op, ARRAYS, autocast.cast(op, tensors))
        graph = trace(op, metas, op.check_attributes(*attributes)[0], ARRAYS.primitives)
        topology = graph.program.topology
        inner = [
            (step.op.package, _code(step.op.generated_folder)) for step in topology.steps if step.op
        ]
        facts += [topology.steps, topology.results, graph.parameters, inner]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def _code(folder: Path) -> str:
    sources = (path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()
