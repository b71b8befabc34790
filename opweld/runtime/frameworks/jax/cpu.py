"""Run a staged call's reference on XLA's CPU buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ...cpu import reference_runner
from ...planner import check_on_cpu
from ..numpy.framework import FRAMEWORK as NUMPY
from . import keys
from .staged import Staged, from_memory, to_memory


def run(call: Staged, *operands: Any) -> Sequence[Any]:
    op = call.op
    check_on_cpu(op, call.attributes)
    reference = reference_runner(op, NUMPY, call.checked)
    aliases = call.aliases(op.inplace)

    def callback(context: object, results: Sequence[Any], *buffers: Any) -> None:
        tensors: dict[str, Any] = dict(zip(op.inputs, call.metas, strict=True))
        for i, (name, order) in enumerate(call.orders):
            buffer = results[aliases[i]] if i in aliases else buffers[i]
            tensors[name] = from_memory(np.asarray(buffer), order)
        state = keys.state_of(np.asarray(buffers[-1])) if call.draws else None
        found = reference([*tensors.values()], [], call.attributes, state)
        outputs = dict(zip(op.output_names, found, strict=True))
        for (name, order), result in zip(call.results.items(), results, strict=True):
            if (output := outputs[name]) is None:
                raise call.left_out(name)
            np.asarray(result)[...] = to_memory(output, order)

    return buffer_callback(callback, call.result_metas, input_output_aliases=aliases)(*operands)
