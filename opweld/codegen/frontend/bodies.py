"""Hold the functions that an entry names to the way that the runtime will call them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..ir.ops import Op
from ..source.diagnostics import Report, Severity, brief
from ..source.fields import Fields
from ..source.nodes import Mapping, Scalar
from .kernels import is_function_path
from .library import Declared
from .sources import NotFoundError, Sources

_Fault = tuple[str, str]
"""What the function does wrong, and a hint."""

_Convention = Callable[[ast.arguments, Op, Report], Iterator[_Fault]]


def _plan(parameters: ast.arguments, op: Op, report: Report) -> Iterator[_Fault]:
    positional = [arg.arg for arg in (*parameters.posonlyargs, *parameters.args)]
    if not positional and not parameters.vararg:
        yield "takes no positional parameter", "a launch plan takes one `Call`"
    for name in _required(parameters):
        if name not in positional[:1]:
            yield f"needs `{name}`, which it will not be given", "a launch plan takes one `Call`"


def _reference(parameters: ast.arguments, op: Op, report: Report) -> Iterator[_Fault]:
    offered = [*(arg.name for arg in op.args), *(["rng"] if op.random else [])]
    offered += ["needs"] if op.forward else []
    needed = [] if op.forward else [tensor.name for tensor in op.inputs]
    return _by_keyword(parameters, op, offered, needed, report)


def _infer_meta(parameters: ast.arguments, op: Op, report: Report) -> Iterator[_Fault]:
    names = [arg.name for arg in op.args]
    return _by_keyword(parameters, op, names, names, report)


def _composite(parameters: ast.arguments, op: Op, report: Report) -> Iterator[_Fault]:
    names = [*(arg.name for arg in op.args), *(["rng"] if op.random else [])]
    return _by_keyword(parameters, op, names, names, report)


def _twin(parameters: ast.arguments, op: Op, report: Report) -> Iterator[_Fault]:
    names = [*(arg.name for arg in op.args), *(["generator"] if op.random else [])]
    return _by_keyword(parameters, op, names, names, report)


CONVENTIONS: dict[str, _Convention] = {
    "kernel": _plan,
    "reference": _reference,
    "infer_meta": _infer_meta,
    "composite": _composite,
    "twin": _twin,
}
"""Each key that names a function, to the check of that function's parameters."""


def check_bodies(
    entries: Iterable[Declared], folder: Path, report: Report, severity: Severity = "error"
) -> None:
    sources = Sources(folder)
    for fields, op in entries:
        for key, path in _functions(fields):
            try:
                function = sources.find(path.text)
            except NotFoundError as error:
                message = f"`{key}` names `{brief(path.text)}`, but {error}"
                hint = report.suggest(error.name, error.others)
                report.add(severity, path.span, "missing-function", message, hint)
                continue
            if function and op:
                for fault, hint in CONVENTIONS[key](function.node.args, op, report):
                    message = f"`{path.text}` ({function.path}:{function.node.lineno}) {fault}"
                    report.add(severity, path.span, "wrong-parameters", message, hint)


def _functions(fields: Fields) -> Iterator[tuple[str, Scalar]]:
    for key in CONVENTIONS:
        node = fields.get(key)
        named = key == "kernel" and isinstance(node, Mapping)
        for path in [value for _, value in fields.mapping(key)] if named else [node]:
            if isinstance(path, Scalar) and is_function_path(path.text):
                yield key, path


def _by_keyword(
    parameters: ast.arguments, op: Op, offered: Sequence[str], needed: Sequence[str], report: Report
) -> Iterator[_Fault]:
    positional_only = [arg.arg for arg in parameters.posonlyargs]
    named = [arg.arg for arg in (*parameters.args, *parameters.kwonlyargs)]
    unused = [name for name in offered if name not in named]
    required = _required(parameters)
    for name in positional_only:
        if name in required or name in offered:
            yield f"takes `{name}` only by position", "it is called by keyword: remove the `/`"
    for name in named:
        if name in required and name not in offered:
            yield (
                f"takes `{name}`, which `{op.name}` does not give it",
                report.suggest(name, unused),
            )
    for name in needed:
        if name in unused and name not in positional_only and not parameters.kwarg:
            yield f"has no parameter for the argument `{name}` of `{op.name}`", f"add `{name}`"


def _required(parameters: ast.arguments) -> list[str]:
    positional = [*parameters.posonlyargs, *parameters.args]
    keywords = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
    return [
        *(arg.arg for arg in positional[: len(positional) - len(parameters.defaults)]),
        *(arg.arg for arg, default in keywords if default is None),
    ]
