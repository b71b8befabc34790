"""Choose among an op's named kernels, by its `backend` attribute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from .abi import AUTO, BACKEND
from .plan import Plan, Unsupported

_More = TypeVar("_More")


class RefusalError(ValueError):
    """A valid call that the kernels asked for cannot serve."""


def choose(
    op: str,
    kernels: Mapping[str, str],
    backend: str,
    attempt: Callable[[str], tuple[Plan | Unsupported, _More]],
) -> tuple[Plan, _More]:
    """The named kernel's plan, or for `auto` the first that serves and does not defer to the rest.

    Its notes say why each other kernel was passed over.
    """
    reasons = dict.fromkeys(
        kernels, "an earlier kernel serves" if backend == AUTO else f"`{BACKEND}` is {backend!r}"
    )
    candidates = list(kernels) if backend == AUTO else [backend]
    chosen = None
    for name in candidates:
        plan, more = attempt(name)
        if isinstance(plan, Unsupported):
            reasons[name] = plan.reason
        elif not plan.defers:
            chosen = name, plan, more
            break
        else:
            reasons[name] = plan.defers
            chosen = chosen or (name, plan, more)
    if chosen is None:
        why = "; ".join(_refusal(name, reasons[name]) for name in candidates)
        raise RefusalError(f"{op}: {why}")
    name, plan, more = chosen
    others = (f"`{each}` was passed over: {why}" for each, why in reasons.items() if each != name)
    return replace(plan, notes=(*plan.notes, *others)), more


def check_on_cpu(op: str, kernels: Mapping[str, str], backend: str) -> None:
    """The reference stands in for the last kernel, which is the most general."""
    if backend not in (AUTO, list(kernels)[-1]):
        raise RefusalError(f"{op}: {_refusal(backend, 'the inputs are in host memory')}")


def _refusal(name: str, reason: str) -> str:
    return f"{BACKEND} {name!r} cannot serve this call: {reason}"
