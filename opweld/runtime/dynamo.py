"""Whether `torch.compile` is tracing the caller, asked without importing torch.

Write `dynamo.is_loaded() and dynamo.is_compiling()`. Dynamo runs the first and takes its answer as
a constant. Tracing it would copy `sys.modules`, which fails if another thread imports.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from sys import modules
from typing import Any

is_compiling: Callable[[], bool] = bool
"""It becomes torch's own function, which Dynamo knows by its identity."""
graph: Any = None
"""It becomes `frameworks.torch.dynamo`, which puts a call into Dynamo's graph."""


def is_loaded() -> bool:
    global graph, is_compiling
    if is_compiling is bool:
        if "torch._dynamo" not in modules:
            return False
        graph = import_module(".frameworks.torch.dynamo", __package__)
        is_compiling = modules["torch.compiler"].is_dynamo_compiling
    return True


vars(is_loaded)["_dynamo_marked_constant"] = True  # This is what `assume_constant_result` does.
