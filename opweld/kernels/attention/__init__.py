"""Attention's kernels and its reference, for the built-in ops and for any `attention` entry."""

from __future__ import annotations

from ...runtime.abi import BACKEND
from ...runtime.plan import Call, NeedsCopy, Plan, Unsupported
from . import flash, hopper, math
from .indexed import Indexed as Indexed
from .problem import Problem
from .reference import Attention as Attention
from .settings import Band as Band
from .settings import Formulas as Formulas
from .settings import Settings as Settings

_BACKENDS = {"hopper": hopper, "flash": flash, "math": math}


def plan(
    call: Call, settings: Settings, formulas: Formulas | None = None
) -> Plan | NeedsCopy | Unsupported:
    """That of the kernel which the call names, for the op or for its gradient."""
    problem, backend = Problem(call, settings, formulas), _BACKENDS[call.attributes[BACKEND]]
    if problem.scattered and problem.deterministic:
        return Unsupported(
            f"the gradient of `{problem.scattered[0]}` is summed atomically, in no fixed order, "
            "and deterministic algorithms were asked for"
        )
    return backend.backward(problem) if problem.is_backward else backend.forward(problem)
