"""Whether `torch.compile` is tracing the caller, asked without importing torch.

Write `tracing.dynamo_is_loaded() and tracing.is_compiling()`. Dynamo runs the first and takes its
answer as a constant. Tracing it would copy `sys.modules`, which fails if another thread imports.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import modules

is_compiling: Callable[[], bool] = bool
"""Becomes torch's own function, which Dynamo knows by its identity."""


def dynamo_is_loaded() -> bool:
    global is_compiling
    if is_compiling is bool:
        if "torch._dynamo" not in modules:
            return False
        is_compiling = modules["torch.compiler"].is_dynamo_compiling
    return True


vars(dynamo_is_loaded)["_dynamo_marked_constant"] = True  # `assume_constant_result`
