"""The functions that a formula may call, and the chain rule for those of one argument.

Each is also a function of its name in `kernels/formula.py` and in `opweld/formula.cuh`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from ..ir.graph import Graph, Node

Apply = Callable[..., Node]

ELEMENTWISE: dict[str, Callable[[Apply, Node, Node, Node], Node]] = {
    "abs": lambda f, x, y, g: f(
        "where", f(">", x, 0), g, f("where", f("<", x, 0), f("*", g, -1), 0)
    ),
    "erf": lambda f, x, y, g: f(
        "*", f("*", g, f("exp", f("neg", f("*", x, x)))), 2 / math.sqrt(math.pi)
    ),
    "exp": lambda f, x, y, g: f("*", g, y),
    "gelu": lambda f, x, y, g: f("gelu_gradient", x, g),
    "log": lambda f, x, y, g: f("/", g, x),
    "relu": lambda f, x, y, g: f("relu_gradient", x, g),
    "rsqrt": lambda f, x, y, g: f("*", f("*", f("*", f("*", g, y), y), y), -0.5),
    "sigmoid": lambda f, x, y, g: f("*", g, f("*", y, f("-", 1, y))),
    "silu": lambda f, x, y, g: f("silu_gradient", x, g),
    "sqrt": lambda f, x, y, g: f("/", f("*", g, 0.5), y),
    "tanh": lambda f, x, y, g: f("*", g, f("-", 1, f("*", y, y))),
}
"""Each function y(x), to the gradient of x given the gradient g of y. `f` makes a node."""

ARITY = {
    **dict.fromkeys((*ELEMENTWISE, "sum", "mean", "max", "present"), 1),
    **dict.fromkeys(("minimum", "maximum", "dropout"), 2),
    "where": 3,
}


def power(graph: Graph, base: Node, exponent: Node) -> Node:
    """Small whole powers and square roots need no `pow`, which is many times slower."""
    value = exponent.value if exponent.op == "number" else None
    if value in (0.5, -0.5):
        return graph.apply("sqrt" if value > 0 else "rsqrt", base)
    if value not in (-4, -3, -2, -1, 0, 1, 2, 3, 4):
        return graph.apply("pow", base, exponent)
    if value == 0:
        return graph.apply("where", graph.apply("==", base, base), 1, 1)
    product = reduce(lambda a, b: graph.apply("*", a, b), [base] * int(abs(value)))
    return product if value > 0 else graph.apply("/", 1, product)
