"""Test ops from their declarations.

@pytest.mark.parametrize("op", opweld.testing.op_names(mylib))
def test_op(op):
    opweld.testing.check_op(mylib, op)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import checks, kernel_checks, libraries
from .composites import case_of
from .faults import Fault
from .libraries import Location
from .results import Result
from .tensors import tensor

__all__ = ["Fault", "Result", "check_call", "check_op", "op_names", "tensor"]


def op_names(library: Location) -> list[str]:
    """The ops of a library, which is a folder or an imported package."""
    return [op.name for op in libraries.declarations(library).ops]


def check_op(
    library: Location,
    op: str,
    *,
    calls: int = 24,
    seed: int = 0,
    kernels: bool = True,
    require_kernels: bool = False,
) -> Result:
    """Check an op on calls that are drawn from its declaration.

    Its shapes are held to InferMeta, its gradient to finite differences, and its kernels to its
    reference. With no GPU the kernels run on an emulator. The result says if some could not be run,
    and with `require_kernels` that is a failure.

    Raises:
        AssertionError: With the smallest failing call, as code.
    """
    __tracebackhide__ = True
    if calls < 1:
        raise ValueError(f"`calls` must be 1 or more, got {calls}")
    (subject,) = libraries.subjects([library], [op])
    try:
        result = checks.check_subject(subject, calls, seed, kernel_checks.level(kernels))
        if require_kernels:
            checks.require_kernels(result)
        return result
    except Fault as fault:
        raise fault.with_traceback(None) from fault.__cause__


def check_call(function: Callable[..., Any], /, **arguments: Any) -> Result:
    """Make the same checks on one call, whose tensors are NumPy arrays."""
    return checks.check_case(case_of(function, arguments), kernel_checks.level())
