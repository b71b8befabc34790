"""Find what a formula computes, or is given, and never uses."""

from __future__ import annotations

import ast
from collections.abc import Collection

from ..ir.ops import Attribute, Op
from ..source.diagnostics import Report
from ..source.syntax import Parsed


def report_unused(parsed: Parsed[ast.Module], op: Op) -> None:
    """Warn of each dead line, and of each argument that no output depends on."""
    live = {output.name for output in op.outputs}
    for statement in reversed(parsed.tree.body):
        match statement:
            case ast.Assign([ast.Name() as target]) | ast.AugAssign(ast.Name() as target):
                if target.id not in live:
                    message = f"this value of `{target.id}` reaches no output"
                    parsed.report.warning(parsed.span(target), "unused", message, "remove the line")
                    continue
                if isinstance(statement, ast.Assign):
                    live.remove(target.id)
                live |= _reads(statement.value, {tensor.name for tensor in op.inputs})
    report_unread(op, live, parsed.report)


def report_unread(op: Op, live: Collection[str], report: Report) -> None:
    settings = _read_by_declaration(op)
    for arg in op.args:
        if arg.name not in live and not (isinstance(arg, Attribute) and arg.name in settings):
            message = f"the formula never reads `{arg.name}`"
            report.warning(arg.span, "unused", message, "use it, or remove it")


def _reads(value: ast.expr, inputs: Collection[str]) -> set[str]:
    """To ask whether an input is present is not to read it."""
    nodes = [*ast.walk(value)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    tested = (call.args[0] for call in calls if ast.unparse(call.func) == "present")
    unread = {*(call.func for call in calls), *(x for x in tested if ast.unparse(x) in inputs)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in unread}


def _read_by_declaration(op: Op) -> set[str]:
    """The names that decide a call's results from outside the formula."""
    tensors = (*op.inputs, *op.outputs)
    rules = [
        op.random,
        *(value for _, value in op.lets),
        *(tensor.when for tensor in tensors),
        *(dim.size for tensor in tensors for dim in tensor.dims),
    ]
    dtypes = {tensor.dtype.name for tensor in tensors}
    return dtypes | {name for rule in rules if rule for name in rule.names}
