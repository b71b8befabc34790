"""Check Paddle's backward entries against their forward ops, by name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..source import ordering
from ..source.diagnostics import Report, Severity, Span, brief, count
from .model import Catalog, Entry, Output, Parameter, Restated, Signature

_EXEMPT = "fused_attention_grad"
"""Paddle's own parser lets this one entry give gradients of things that are not inputs."""
MOST_NAMESAKES = 8


def check_links(catalog: Catalog, report: Report) -> None:
    for entry in (entry for entries in catalog.named.values() for entry in entries):
        if entry.backward:
            _check_backward_link(entry, catalog, report)
        if entry.forward:
            op = _forward_op(entry, entry.forward, catalog, report)
            strict = op is not None and entry.name != _EXEMPT
            for signature in entry.signatures:
                checker = _Gradient(entry.forward, "error" if strict else "warning", report)
                checker.check(signature)


def _unresolved(what: str, name: str, span: Span, report: Report) -> None:
    message = f"the {what} `{brief(name)}` is in none of the files given"
    report.warning(span, "unresolved-link", message, "give its file too, or correct the name")


def _check_backward_link(entry: Entry, catalog: Catalog, report: Report) -> None:
    link = entry.backward
    assert link is not None
    if not (targets := catalog.named.get(link.text, [])[-MOST_NAMESAKES:]):
        _unresolved("backward op", link.text, link.span, report)
    elif not any(target.is_backward for target in targets):
        message = f"`backward` names `{brief(link.text)}`, which is not a `backward_op`"
        report.error(link.span, "one-way-link", message)
    elif (forward := targets[-1].forward) and forward.name.text != entry.name:
        message = (
            f"`{brief(entry.name)}` names `{brief(link.text)}`, but that entry "
            f"({targets[-1].span}) differentiates `{brief(forward.name.text)}`"
        )
        report.warning(link.span, "one-way-link", message)


def _forward_op(entry: Entry, restated: Restated, catalog: Catalog, report: Report) -> Entry | None:
    """Find the op that `entry` differentiates, and hold the `forward` string to it."""
    name = restated.name
    if not (candidates := catalog.named.get(name.text, [])[-MOST_NAMESAKES:]):
        _unresolved("forward op", name.text, name.span, report)
        return None
    # Sparse ops reuse the dense ops' names, so take the namesake that fits.
    op = min(
        reversed(candidates),
        key=lambda candidate: (
            _link(candidate) != entry.name,
            len(list(_mismatches(restated, candidate))),
        ),
    )
    if _link(op) != entry.name:
        names = f"names `{brief(_link(op))}`" if op.backward else "names no `backward`"
        message = (
            f"nothing links to `{brief(entry.name)}`: it differentiates `{brief(op.name)}`, "
            f"but that op ({op.span}) {names}"
        )
        report.add("error" if op.backward else "warning", name.span, "one-way-link", message)
    mismatches = list(_mismatches(restated, op))
    for span, message in mismatches:
        report.error(span, "forward-mismatch", message)
    # By convention, a second-order entry renames `out_grad` to `grad_out`.
    if not mismatches and not op.is_backward:
        for _, stated, real in _groups(restated, op):
            for mine, theirs in zip(stated, real, strict=False):
                if mine.name != theirs.name:
                    message = (
                        f"`forward` says `{brief(mine.name)}` where `{brief(op.name)}` "
                        f"({theirs.span}) has `{brief(theirs.name)}`"
                    )
                    report.warning(mine.span, "forward-names", message, "they match by position")
    return op


def _link(op: Entry) -> str:
    return op.backward.text if op.backward else ""


def _groups(
    restated: Restated, op: Entry
) -> Iterator[tuple[str, Sequence[Parameter | Output], Sequence[Parameter | Output]]]:
    stated = restated.signature
    for real in op.signatures:
        yield "input", stated.inputs, real.inputs
        yield "attribute", stated.attributes, real.attributes
        yield "output", stated.results, real.results


def _mismatches(restated: Restated, op: Entry) -> Iterator[tuple[Span, str]]:
    owner = f"`{brief(op.name)}` ({op.span})"
    for what, stated, real in _groups(restated, op):
        if len(stated) > len(real) or (what == "output" and len(stated) < len(real)):
            longer, shorter = (stated, real) if len(stated) > len(real) else (real, stated)
            shared = {parameter.name for parameter in shorter}
            odd = next(
                (parameter for parameter in longer if parameter.name not in shared), longer[-1]
            )
            if longer is stated:
                has = count(len(real), what)
                yield odd.span, f"`forward` has the {what} `{brief(odd.name)}`; {owner} has {has}"
            else:
                yield restated.name.span, f"`forward` lacks the output `{odd.name}` of {owner}"
            continue
        for mine, theirs in zip(stated, real, strict=False):
            if not same_type(mine.type_name, theirs.type_name):
                message = (
                    f"`forward` has `{mine.type_name} {brief(mine.name)}` where {owner} has "
                    f"`{theirs.type_name} {brief(theirs.name)}`"
                )
                yield mine.span, message


def same_type(a: str, b: str) -> bool:
    """`Scalar` stands for any `Scalar(T)`."""
    return a.partition("(")[0] == b.partition("(")[0]


class _Gradient:
    """Holds a backward entry's arguments and outputs to its own `forward` string."""

    def __init__(self, restated: Restated, severity: Severity, report: Report) -> None:
        self.forward = restated.signature
        self.owner = f"`{brief(restated.name.text)}`"
        self.inputs = [tensor.name for tensor in self.forward.inputs]
        self.outputs = [result.name for result in self.forward.results]
        self.severity = severity
        self.report = report

    def check(self, backward: Signature) -> None:
        self._check_inputs(backward.inputs)
        self._check_attributes(backward.attributes)
        self._check_outputs(backward.results)

    def _check_inputs(self, inputs: Sequence[Parameter]) -> None:
        saved = [*self.inputs, *self.outputs]
        incoming = [f"{name}_grad" for name in self.outputs]
        for tensor in inputs:
            if tensor.name not in saved and tensor.name not in incoming:
                message = (
                    f"`{brief(tensor.name)}` is not an input of {self.owner}, "
                    "an output, or an output's gradient"
                )
                hint = self.report.suggest(tensor.name, saved + incoming)
                self.report.add(self.severity, tensor.span, "unknown-name", message, hint)
        for before, parameter in pairwise(inputs):
            if parameter.name in saved and before.name in incoming and before.name not in saved:
                message = (
                    f"the saved `{brief(parameter.name)}` follows the gradient `{before.name}`"
                )
                self.report.warning(
                    parameter.span, "gradient-order", message, "put saved tensors first"
                )

    def _check_attributes(self, attributes: Sequence[Parameter]) -> None:
        known = {attribute.name: attribute.type_name for attribute in self.forward.attributes}
        for attribute in attributes:
            if attribute.default:
                continue
            name = brief(attribute.name)
            if attribute.name not in known:
                message = f"`{name}` is not an attribute of {self.owner}, and has no default"
                hint = self.report.suggest(attribute.name, known)
                self.report.add(self.severity, attribute.span, "unknown-name", message, hint)
            elif not same_type(attribute.type_name, known[attribute.name]):
                here, there = attribute.type_name, known[attribute.name]
                message = f"`{name}` is {here} here, and {there} in {self.owner}"
                self.report.add(self.severity, attribute.span, "forward-mismatch", message)

    def _check_outputs(self, results: Sequence[Output]) -> None:
        gradients = [f"{name}_grad" for name in self.inputs]
        for result in results:
            if result.name in gradients:
                continue
            name, tensor = brief(result.name), result.name.removesuffix("_grad")
            if tensor == result.name:
                message = f"`{name}` is not the `_grad` of an input of {self.owner}"
            else:
                what = (
                    "an output, not an input," if tensor in self.outputs else "not a tensor input"
                )
                message = (
                    f"`{name}` is the gradient of `{brief(tensor)}`, "
                    f"which is {what} of {self.owner}"
                )
            hint = self.report.suggest(result.name, gradients)
            self.report.add(self.severity, result.span, "not-differentiable", message, hint)
        places = [(result.name.removesuffix("_grad"), result.span) for result in results]
        ordering.check_gradients(places, self.inputs, self.report)
