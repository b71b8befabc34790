"""The pointwise functions of formulas: each one's type, derivative, CUDA and NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from ..ir.graph import COMPARISONS, Node

_ROOT = math.sqrt(8 / math.pi)

Jvp = Callable[..., Node]
"""From `(f, t, y, *arguments)` to one argument's share of the tangent of the result `y`, where `t`
is that argument's tangent and `f(op, *operands)` makes a node. It must be linear in `t`."""


class Function(NamedTuple):
    types: Literal["float", "number", "integer", "comparison", "logic"]
    """`float` converts its arguments, and `number` only brings them to one kind."""
    jvp: tuple[Jvp | None, ...]
    """A rule for each argument, or None where there is none."""
    cuda: str = ""
    """An expression of the scalars `a`, `b` and `c`, where `T` is the dtype in memory."""
    numpy: str = ""
    """A function's name. An operator has neither this nor `cuda`."""
    public: bool = True
    """A formula may call it by name."""
    linear: bool = False
    """It only scales its last argument, so it is its own transpose."""

    @property
    def arity(self) -> int:
        return len(self.jvp)


def _flat(f: Jvp, *_: Node) -> Node:
    return f("number", 0.0)


def _times(slope: Jvp) -> Jvp:
    return lambda f, t, y, *args: f("*", t, slope(f, y, *args))


def _only(condition: Jvp) -> Jvp:
    """The argument is the result where the condition holds, and is not chosen elsewhere."""
    return lambda f, t, y, *args: f("where", condition(f, *args), t, 0.0)


def _extreme(reaches: str) -> Jvp:
    """A tie is shared equally."""
    return lambda f, t, y, a, b: f(
        "where", f(reaches, a, b), f("*", t, f("where", f("==", a, b), 0.5, 1.0)), 0.0
    )


def _pow_by_base(f: Jvp, y: Node, a: Node, b: Node) -> Node:
    slope = f("*", b, f("**", a, b.value - 1 if b.op == "number" else f("-", b, 1)))
    return slope if b.op == "number" else f("where", f("==", b, 0), 0, slope)


def _unary(slope: Jvp, cuda: str, numpy: str) -> Function:
    return Function("float", (_times(slope),), cuda, numpy)


def _gelu_bend(f: Jvp, a: Node) -> Node:
    square = f("minimum", f("*", a, a), 1e4)
    density = f("*", f("exp", f("*", square, -0.5)), 1 / math.sqrt(2 * math.pi))
    return f("*", density, f("-", 2, square))


def _gated_bend(linear: float, cubic: float) -> Jvp:
    """The second derivative of a * sigmoid(linear * a + cubic * a ** 3)."""

    def bend(f: Jvp, a: Node) -> Node:
        a = f("clip", a, -1e3, 1e3)
        square = f("*", f("*", a, a), cubic)
        u, slope = f("*", a, f("+", square, linear)), f("+", f("*", square, 3), linear)
        up, down = f("sigmoid", u), f("sigmoid", f("neg", u))
        skew = f("*", f("*", a, f("-", down, up)), f("*", slope, slope))
        return f("*", f("*", up, down), f("+", f("+", f("*", slope, 2), f("*", square, 6)), skew))

    return bend


def _activation(name: str, struct: str, bend: Jvp) -> dict[str, Function]:
    """Its gradient is one function, which shares the work of the value and the slope."""
    gradient = f"{name}_gradient"
    value = Function(
        "float",
        (lambda f, t, y, a: f(gradient, a, t),),
        f"{struct}<T>::value(a)",
        f"_formula.{name}",
    )
    return {name: value, gradient: _scaling(gradient, f"{struct}<T>::gradient(a, b)", bend)}


def _scaling(name: str, cuda: str, bend: Jvp | None = None) -> Function:
    """`b` times a slope at `a`, whose own slope is `bend`."""
    by_place = _times(lambda f, y, a, b: f("*", b, bend(f, a))) if bend else _flat
    rules = by_place, lambda f, t, y, a, b: f(name, a, t)
    return Function("float", rules, cuda, f"_formula.{name}", public=False, linear=True)


def _hidden(types: Literal["integer", "logic"], arity: int, cuda: str, numpy: str) -> Function:
    return Function(types, (None,) * arity, cuda, numpy, public=False)


FUNCTIONS: dict[str, Function] = {
    "+": Function("number", (lambda f, t, *_: t,) * 2, public=False),
    "-": Function("number", (lambda f, t, *_: t, lambda f, t, *_: f("neg", t)), public=False),
    "neg": Function("number", (lambda f, t, *_: f("neg", t),), public=False),
    "*": Function(
        "number", (_times(lambda f, y, a, b: b), _times(lambda f, y, a, b: a)), public=False
    ),
    "/": Function(
        "float",
        (
            lambda f, t, y, a, b: f("/", t, b),
            lambda f, t, y, a, b: f("*", f("/", f("neg", t), b), y),
        ),
        public=False,
    ),
    "pow": Function(
        "float",
        (
            _times(_pow_by_base),
            _times(lambda f, y, a, b: f("where", f("==", a, 0), 0, f("*", y, f("log", a)))),
        ),
        "::pow(a, b)",
        "_np.power",
        public=False,
    ),
    "floor_divide": _hidden("integer", 2, "floor_quotient(a, b)", "_np.floor_divide"),
    "remainder": _hidden("integer", 2, "floor_remainder(a, b)", "_np.remainder"),
    **dict.fromkeys(COMPARISONS, Function("comparison", (None, None), public=False)),
    "logical_and": _hidden("logic", 2, "a && b", "_np.logical_and"),
    "logical_or": _hidden("logic", 2, "a || b", "_np.logical_or"),
    "logical_not": _hidden("logic", 1, "!a", "_np.logical_not"),
    "abs": Function("number", (lambda f, t, y, a: f("abs_gradient", a, t),), "::abs(a)", "_np.abs"),
    "abs_gradient": _scaling("abs_gradient", "a > 0 ? b : a < 0 ? -b : 0"),
    "sign": Function("number", (_flat,), "a > 0 ? 1 : a < 0 ? -1 : a", "_np.sign"),
    "floor": Function("number", (_flat,), "whole_below(a)", "_formula.floor"),
    "round": Function("number", (_flat,), "nearest_whole(a)", "_np.round"),
    "minimum": Function(
        "number", (_extreme("<="), _extreme(">=")), "Min::combine(a, b)", "_np.minimum"
    ),
    "maximum": Function(
        "number", (_extreme(">="), _extreme("<=")), "Max::combine(a, b)", "_np.maximum"
    ),
    "clip": Function(
        "number",
        (
            _only(lambda f, a, b, c: f("logical_and", f("<=", b, a), f("<=", a, c))),
            _only(lambda f, a, b, c: f("logical_and", f("<", a, b), f("<=", b, c))),
            _only(lambda f, a, b, c: f("logical_or", f(">", a, c), f(">", b, c))),
        ),
        "Min::combine(Max::combine(a, b), c)",
        "_np.clip",
    ),
    "stop_gradient": Function("number", (_flat,), "a", "_formula.stop_gradient"),
    "exp": _unary(lambda f, y, a: y, "Math<T>::exp(a)", "_np.exp"),
    "expm1": _unary(lambda f, y, a: f("exp", a), "::expm1(a)", "_np.expm1"),
    "log": Function("float", (lambda f, t, y, a: f("/", t, a),), "::log(a)", "_np.log"),
    "log1p": Function(
        "float", (lambda f, t, y, a: f("/", t, f("+", a, 1)),), "::log1p(a)", "_np.log1p"
    ),
    "sqrt": Function(
        "float", (lambda f, t, y, a: f("*", f("/", t, y), 0.5),), "::sqrt(a)", "_np.sqrt"
    ),
    # One factor at a time: the cube of the result may overflow where the gradient does not.
    "rsqrt": Function(
        "float",
        (lambda f, t, y, a: f("*", f("*", f("*", f("*", t, -0.5), y), y), y),),
        "::rsqrt(a)",
        "_formula.rsqrt",
    ),
    "sin": _unary(lambda f, y, a: f("cos", a), "::sin(a)", "_np.sin"),
    "cos": _unary(lambda f, y, a: f("neg", f("sin", a)), "::cos(a)", "_np.cos"),
    "tanh": _unary(lambda f, y, a: f("-", 1, f("*", y, y)), "::tanh(a)", "_np.tanh"),
    "erf": _unary(
        lambda f, y, a: f("*", f("exp", f("neg", f("*", a, a))), 2 / math.sqrt(math.pi)),
        "::erf(a)",
        "_formula.erf",
    ),
    "sigmoid": _unary(
        lambda f, y, a: f("*", y, f("-", 1, y)), "Math<T>::sigmoid(a)", "_formula.sigmoid"
    ),
    "softplus": _unary(
        lambda f, y, a: f("sigmoid", a),
        "Relu<T>::value(a) + ::log1p(Math<T>::exp(::abs(a), -1))",
        "_formula.softplus",
    ),
    # A NaN is passed on, as it is in the forward.
    "relu": Function(
        "float",
        (_only(lambda f, a: f("logical_not", f("<=", a, 0))),),
        "Relu<T>::value(a)",
        "_formula.relu",
    ),
    **_activation("gelu", "Gelu", _gelu_bend),
    **_activation("gelu_tanh", "GeluTanh", _gated_bend(_ROOT, _ROOT * 0.044715)),
    **_activation("silu", "Silu", _gated_bend(1.0, 0.0)),
}
