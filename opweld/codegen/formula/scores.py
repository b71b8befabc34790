"""Read the formulas of an `attention` entry, which work on one score and index their inputs."""

from __future__ import annotations

import ast

from ..ir.graph import Kind, Node
from ..ir.ops import Attribute, Tensor
from ..source.syntax import RejectedError
from .calls import ALONG_ROW
from .kinds import kinds_of
from .parse import Parser

ATTENDED = ("query", "key", "value")
_NOT_POINTWISE = (*ALONG_ROW, "columns", "concat", "dropout", "interleave")


class ScoreParser(Parser):
    def result(self) -> Node | None:
        """The last line's value. The lines before it may name others."""
        *lines, last = self._parsed.tree.body
        for line in lines:
            self._statement(line)
        if not isinstance(last, ast.Expr):
            message = "the last line must be the value, with no name"
            self._report.error(self._parsed.span(last), "unsupported-expression", message)
            return None
        try:
            return self._value(last.value, 0)
        except RejectedError:
            return None

    def _value(self, node: ast.expr, depth: int) -> Node:
        match node:
            case ast.Subscript(ast.Name() as name, index) if tensor := self._tensor(name):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return self._read(tensor, node, indices, depth + 1)
            case ast.Name() if tensor := self._tensor(node):
                return self._read(tensor, node, [], depth + 1)
            case ast.Subscript(value):
                self._value(value, depth + 1)
                self._reader.refuse(value, "only an input can be indexed, and {} is not one")
            case ast.Call(ast.Name(name) as function) if name in _NOT_POINTWISE:
                hint = f"use `{name}imum(a, b)`" if name in ("max", "min") else ""
                self._reader.refuse(function, "this formula sees one score, so it has no {}", hint)
        found = super()._value(node, depth)
        if found.op == "cast" and not found.value.dtype.literal:
            self._reader.refuse(node, "{} must name its dtype here, as in `cast(v, int64)`")
        tested = self._reader.args.get(found.value) if found.op == "present" else None
        if isinstance(tested, Attribute) and (
            tested.is_list or tested.kind not in ("int", "float")
        ):
            self._reader.refuse(node, "{} must name an input or a number here")
        return found

    def _tensor(self, name: ast.Name) -> Tensor | None:
        found = None if name.id in self.scope else self._reader.args.get(name.id)
        return found if isinstance(found, Tensor) else None

    def _read(self, tensor: Tensor, node: ast.expr, indices: list[ast.expr], depth: int) -> Node:
        reader, name = self._reader, tensor.name
        if name in ATTENDED:
            reader.refuse(node, "a formula cannot read {}", "`s` is the scaled product")
        if len(indices) != len(tensor.dims) or any(isinstance(i, ast.Slice) for i in indices):
            message = f"{{}} must give one integer for each axis of `{tensor.type_text}`"
            reader.refuse(node, message, "as in `bias[h, i, j]`")
        hint = "round it, as in `cast(v, int64)`"
        args = tuple(reader.integer(self._operand(index, depth), hint) for index in indices)
        kind: Kind = max(kinds_of(tensor.dtype, reader.op))
        return self._f.graph.node("read", args, kind, name)
