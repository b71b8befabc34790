"""Rewrite the statements of a function that an op can stand for, and leave the rest as it is."""

from __future__ import annotations

import ast
import copy
import sys
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch

from . import attention, fused, logits, mlp, originals
from .forms import helpers_of, kind_of_function
from .patterns import Bindings, Match, filled, parse
from .source import Source, UnreadableError, read


class Rule(NamedTuple):
    part: str
    pattern: str
    replacement: str
    dead: str = ""
    """A variable that the replacement does not assign, so that nothing may read it later."""


_STATEMENTS = (
    Rule(
        "residual + norm",
        "h = A + B; r = h; h = RMS_NORM(h)",
        "h, r = _fused.add_norm(RMS_NORM, A, B)",
    ),
    Rule(
        "residual + norm",
        "h = DROPOUT(h); h = LAYER_NORM(h + r)",
        "h = _fused.dropout_add_norm(DROPOUT, LAYER_NORM, h, r)",
    ),
    Rule(
        "adaLN", "h = BARE_NORM(X); h = h * (1 + S) + B", "h = _fused.modulate(BARE_NORM, X, S, B)"
    ),
    Rule(
        "adaLN",
        """
        if m.norm_type == "ada_norm_continuous":
            h = BARE_NORM(x, C)
        elif not m.norm_type == "ada_norm_single":
            h = BARE_NORM(x)
        if m.norm_type == "ada_norm_zero":
            h = h * (1 + S) + B
        """,
        """
        if m.norm_type == "ada_norm_zero":
            h = _fused.modulate(BARE_NORM, x, S, B)
        elif m.norm_type == "ada_norm_continuous":
            h = BARE_NORM(x, C)
        elif not m.norm_type == "ada_norm_single":
            h = BARE_NORM(x)
        """,
    ),
    Rule(
        "gated residual",
        "y = G.unsqueeze(1) * X; h = h + y",
        "h = _fused.add_gated(h, G.unsqueeze(1), X)",
        dead="y",
    ),
    Rule(
        "gated residual",
        "h = torch.cat([a, b], dim=2); g = g.unsqueeze(1); h = g * LINEAR(h); h = r + h",
        "g = g.unsqueeze(1); h = _fused.add_gated(r, g, _fused.linear_of_parts(LINEAR, a, b))",
    ),
    Rule(
        "gated residual",
        "g = g.unsqueeze(1); h = g * LINEAR(h); h = r + h",
        "g = g.unsqueeze(1); h = _fused.add_gated(r, g, LINEAR(h))",
    ),
    Rule(
        "linear + GELU",
        "h = LINEAR(X); h = TANH_GELU(h)",
        "h = _fused.linear_activation(LINEAR, TANH_GELU, X)",
    ),
)
_EXPRESSIONS = (
    Rule(
        "gated activation",
        "LINEAR3(ACTIVATION(LINEAR1(x)) * LINEAR2(x))",
        "_gated_mlp(LINEAR1, LINEAR2, ACTIVATION, LINEAR3, x)",
    ),
    Rule("gated activation", "ACTIVATION(G) * U", "_fused.gated(ACTIVATION, G, U)"),
    Rule("gated activation", "u * ACTIVATION(g)", "_fused.gated(ACTIVATION, g, u)"),
    Rule("linear + GELU", "TANH_GELU(LINEAR(X))", "_fused.linear_activation(LINEAR, TANH_GELU, X)"),
    Rule("adaLN", "BARE_NORM(X) * (1 + S) + B", "_fused.modulate(BARE_NORM, X, S, B)"),
    Rule(
        "adaLN",
        "BARE_NORM(X) * (1 + S)[:, None, :] + B",
        "_fused.modulate(BARE_NORM, X, S[:, None, :], B)",
    ),
    Rule("gated residual", "h + G.unsqueeze(1) * X", "_fused.add_gated(h, G.unsqueeze(1), X)"),
    Rule("head + loss", "HEAD(X)", "_head(HEAD, X, {has_loss})"),
    Rule("rotary", "ROTARY(Q, K, C, S)", "_swap(ROTARY)(Q, K, C, S)"),
    Rule("rotary", "PARTIAL_ROTARY(Q, K, C, S)", "_swap(PARTIAL_ROTARY)(Q, K, C, S)"),
    Rule(
        "rotary",
        "IMAGE_ROTARY(X, T, sequence_dim=1)",
        "_swap(IMAGE_ROTARY)(X, T, sequence_dim=1)",
    ),
    Rule("attention", "TABLE.get_interface(A, B)", "_swap(TABLE.get_interface(A, B))"),
)
_CALLEES = (
    Rule("attention", "ATTENTION", "_swap(ATTENTION)"),
    Rule("attention", "PROCESSOR", "_processor(PROCESSOR)"),
)


class Rewritten(NamedTuple):
    function: FunctionType
    parts: tuple[str, ...]


@cache
def rewrite(function: Any, members: frozenset[tuple[str, str]] = frozenset()) -> Rewritten | None:
    """None if no rule applies. `members` has the kind of each attribute of the first parameter."""
    source = read(function)
    rewriter = _Rewriter(source, dict(members))
    tree = rewriter.tree
    tree.body = rewriter.block(tree.body)
    if not rewriter.parts:
        return None
    names = {
        "_fused": fused,
        "_gated_mlp": mlp.gated_mlp,
        "_head": logits.head,
        "_is_grad_enabled": torch.is_grad_enabled,
        "_processor": _processor,
        "_swap": _swap,
    }
    if not names.keys().isdisjoint(getattr(node, "id", 0) for node in ast.walk(source.tree)):
        raise UnreadableError("it uses a name that rewritten code needs")
    return Rewritten(source.rebuilt(tree, names), tuple(dict.fromkeys(rewriter.parts)))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, source: Source, members: Mapping[str, str]) -> None:
        self.tree = copy.deepcopy(source.tree)
        self.parts: list[str] = []
        self._source, self._members = source, members
        self._is_in_loop = False
        has_labels = "labels" in source.parameters
        self._has_loss = "labels is not None" if has_labels else "_is_grad_enabled()"

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        while statements:
            count, new = 1, statements[:1]
            for rule in _STATEMENTS:
                patterns, match = parse(rule.pattern), Match(self._source, self._kind_of)
                run = statements[: len(patterns)]
                if match.block(patterns, run) and self._is_dead(rule, match.bindings, run[-1]):
                    count, new = len(run), self._replacement(rule, match.bindings, run[0])
                    break
            done += map(self.visit, new)
            statements = statements[count:]
        return done

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            return node  # Its names mean other things.
        if isinstance(node, ast.For | ast.While | ast.Try):
            self._is_in_loop = True  # It stays so: an earlier line may run again.
        if isinstance(node, ast.expr) and (new := self._expression(node, _EXPRESSIONS)):
            return new
        for name, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                setattr(node, name, self.block(value))
            elif isinstance(value, list):
                value[:] = (self.visit(x) if isinstance(x, ast.AST) else x for x in value)
            elif isinstance(value, ast.AST):
                is_callee = name == "func" and isinstance(value, ast.expr)
                new = self._expression(value, _CALLEES) if is_callee else None  # type: ignore[arg-type]
                setattr(node, name, new or self.visit(value))
        return node

    def _expression(self, node: ast.expr, rules: tuple[Rule, ...]) -> ast.expr | None:
        for rule in rules:
            pattern: Any = parse(rule.pattern)[0]
            if (match := Match(self._source, self._kind_of)).node(pattern.value, node):
                found = match.bindings.items()
                inner = {k: self.visit(v) if len(k) == 1 else v for k, v in found}
                statement: Any = self._replacement(rule, inner, node)[0]
                return statement.value
        return None

    def _replacement(self, rule: Rule, bindings: Bindings, place: ast.AST) -> list[ast.stmt]:
        self.parts.append(rule.part)
        return filled(rule.replacement.format(has_loss=self._has_loss), bindings, place)

    def _is_dead(self, rule: Rule, bindings: Bindings, last: ast.stmt) -> bool:
        if not rule.dead:
            return True
        name, code = ast.unparse(bindings[rule.dead]), self._source.function.__code__
        uses = (n for n in ast.walk(self._source.tree) if isinstance(n, ast.Name) and n.id == name)
        end = last.end_lineno, last.end_col_offset
        is_read_later = any((use.lineno, use.col_offset) > end for use in uses)
        return not (is_read_later or self._is_in_loop or name in code.co_cellvars)

    def _kind_of(self, node: ast.expr) -> str | None:
        own = self._source.parameters[:1]
        if isinstance(node, ast.Attribute) and [ast.unparse(node.value)] == own:
            return self._members.get(node.attr)
        return None if (found := self._source.resolve(node)) is None else _learn(found)


_SWAPS: dict[Any, Callable[..., Any]] = {}
"""What runs in the place of each function that is known. Others run as they are."""
_PROCESSORS: dict[Any, Callable[..., Any]] = {}


def _swap(function: Any) -> Any:
    return _SWAPS.get(function, function)


def _processor(processor: Any) -> Any:
    call = _PROCESSORS.get(type(processor).__call__) if callable(processor) else None
    return processor if call is None else lambda *args, **kwargs: call(processor, *args, **kwargs)


def _library(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _learn(found: Any) -> str | None:
    """A global's kind. What is to run in its place is noted."""
    if found is originals.attention:
        _SWAPS[found] = attention.attend
        return "ATTENTION"
    if found is _library("diffusers.models.attention_dispatch", "dispatch_attention_fn"):
        _SWAPS[found] = lambda *args, **kwargs: attention.dispatched(found, *args, **kwargs)
        return "ATTENTION"
    if found is _library("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"):
        if not (rewritten := _if_readable(found["sdpa"])):
            return None
        _SWAPS[found["sdpa"]] = rewritten.function
        return "TABLE"
    kind = kind_of_function(found)
    if kind == "IMAGE_ROTARY":
        _SWAPS[found] = lambda x, tables, sequence_dim: fused.image_rotary(found, x, tables)
    elif kind in ("ROTARY", "PARTIAL_ROTARY"):
        scope, helpers = helpers_of(found)

        def rotary(*args: Any) -> Any:
            is_same = not torch.compiler.is_compiling() and helpers.items() <= scope.items()
            return fused.rotary(found, kind == "ROTARY", *args) if is_same else found(*args)

        _SWAPS[found] = rotary
    return kind


def learn_processor(processor: Any) -> Rewritten | None:
    """Rewrite the class of one of diffusers' attention processors, which a module calls."""
    if rewritten := _if_readable(processor.__call__):
        _PROCESSORS[processor.__call__] = rewritten.function
    return rewritten


def _if_readable(function: Any) -> Rewritten | None:
    try:
        return rewrite(function)
    except UnreadableError:
        return None
