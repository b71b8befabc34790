"""The two ordering conventions that the native language and Paddle's share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from .diagnostics import Report, Span, brief

_Places = Sequence[tuple[str, Span]]


def check_intermediates(outputs: _Places, hidden: Collection[str], report: Report) -> None:
    """Warn of the first intermediate that stands before a public output."""
    for (name, span), (following, _) in pairwise(outputs):
        if name in hidden and following not in hidden:
            message = (
                f"the intermediate `{brief(name)}` comes before "
                f"the public output `{brief(following)}`"
            )
            report.warning(span, "intermediate-order", message, "list intermediates last")
            return


def check_gradients(differentiated: _Places, inputs: Sequence[str], report: Report) -> None:
    """Warn of the first gradient that is out of the order of the forward's inputs."""
    known = [(name, span) for name, span in differentiated if name in inputs]
    for (before, _), (name, span) in pairwise(known):
        if inputs.index(name) < inputs.index(before):
            message = (
                f"the gradient of `{brief(name)}` comes after that of `{brief(before)}`, "
                f"but the forward op takes `{brief(name)}` first"
            )
            report.warning(span, "gradient-order", message, "follow the order of the inputs")
            return
