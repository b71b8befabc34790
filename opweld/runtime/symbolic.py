"""Turn a pure function of sizes into straight-line code, by running it once on symbolic sizes.

A `Symbolic` has a real value, so the function takes its usual path. Arithmetic on it is recorded as
a line of Python, and each comparison as a guard. Any other use, such as `int()`, hashing or
formatting, pins it: that adds a guard on its value. So the code gives what the function would for
all sizes that pass its guards, whatever the function does with them.
"""

from __future__ import annotations

import numbers
import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from .straight_line import define

_Result = TypeVar("_Result")
_NAME = re.compile(r"\bv\d+\b")
_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PINNING = "index int float round floor ceil trunc hash repr str format divmod rdivmod invert"
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}


class Symbolic:
    """A number, or some bytes, that depends on the sizes."""

    __slots__ = ("is_pinned", "name", "trace", "value")
    __array_ufunc__ = None  # A NumPy scalar then leaves the operation to this class.

    def __init__(self, trace: _SizeTrace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.is_pinned = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance` answers as it does for the value."""
        return type(self.value)

    def pin(self) -> Any:
        if not self.is_pinned:
            self.trace.guard(f"{self.name} == {self.trace.code(self.value)}")
            self.is_pinned = True
        return self.value

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking for what the value lacks pins nothing.
        return getattr(self.pin(), name)

    def __bool__(self) -> bool:
        return _compare("ne", self, 0)

    def __neg__(self) -> Any:
        return _compute("sub", 0, self)

    def __pos__(self) -> Symbolic:
        return self

    def __abs__(self) -> Any:
        return lift(abs, self)


def _is_live(value: object) -> bool:
    return type(value) is Symbolic and not value.is_pinned


def concrete(value: Any) -> Any:
    """The real value, through any tuples. It adds no guard."""
    if type(value) is Symbolic:
        return value.value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(concrete, value))
    return value


def _first_live(value: object) -> Any:
    if isinstance(value, tuple):
        return next((found for item in value if (found := _first_live(item)) is not None), None)
    return value if _is_live(value) else None


def lift(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call a pure function. On symbolic arguments, the call is recorded as one line."""
    result = function(*concrete(args))
    if (live := _first_live(args)) is None:
        return result
    code = live.trace.code
    return live.trace.assign(f"{code(function)}({', '.join(map(code, args))})", result)


def _compute(name: str, left: Any, right: Any) -> Any:
    a, b = concrete(left), concrete(right)
    if not (isinstance(a, numbers.Real) and isinstance(b, numbers.Real)):
        return NotImplemented
    result, sign = getattr(operator, f"__{name}__")(a, b), _ARITHMETIC[name]
    if (live := _first_live((left, right))) is None:
        return result
    if _is_live(right) and sign in ("/", "//", "%"):
        bool(right)  # This guard stays even if the quotient is never used.
    if type(result) is int and not (_is_live(left) and _is_live(right)):
        constant = b if live is left else a
        if constant == _IDENTITIES.get(sign) and (live is left or sign in ("+", "*")):
            return live
        if constant == 0 and sign == "*":
            return 0
    return live.trace.assign(f"{live.trace.code(left)} {sign} {live.trace.code(right)}", result)


def _compare(name: str, left: Symbolic, right: Any) -> Any:
    if not isinstance(concrete(right), numbers.Real | bytes):
        return NotImplemented
    holds = bool(getattr(operator, name)(left.value, concrete(right)))
    if (live := _first_live((left, right))) is None:
        return holds
    if name in ("eq", "ne") and holds == (name == "eq") and _is_live(left) != _is_live(right):
        live.pin()
    elif (first := live.trace.code(left)) != (second := live.trace.code(right)):
        condition = f"{first} {_COMPARISONS[name]} {second}"
        live.trace.guard(condition if holds else f"not {condition}")
    return holds


def _add_methods() -> None:
    def add(name: str, method: Callable[..., Any]) -> None:
        setattr(Symbolic, f"__{name}__", method)

    for name in _ARITHMETIC:
        add(name, lambda self, other, name=name: _compute(name, self, other))
        add(f"r{name}", lambda self, other, name=name: _compute(name, other, self))
    for name in _COMPARISONS:
        add(name, lambda self, other, name=name: _compare(name, self, other))
    for name in _PINNING.split():
        add(name, lambda self, *args, name=name: getattr(self.pin(), f"__{name}__")(*args))


_add_methods()


class _SizeTrace:
    def __init__(self) -> None:
        self.values: dict[str, Symbolic] = {}
        """Each expression that has been computed, so that it is computed once."""
        self.lines: dict[str, str | None] = {}
        """Each line, to the name that it assigns. A guard assigns none."""
        self.constants: dict[str, Any] = {}

    def assign(self, code: str, value: Any) -> Any:
        if code not in self.values:
            name = f"v{len(self.values)}"
            self.values[code] = Symbolic(self, name, value)
            self.lines[f"{name} = {code}"] = name
        return self.values[code]

    def guard(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return None"] = None

    def code(self, value: Any) -> str:
        """An expression for a value, which may hold symbolic ones in tuples."""
        if _first_live(value) is None:
            if type(value := concrete(value)) is int:
                return f"({value})"
            self.constants[name := f"c{len(self.constants)}"] = value
            return name
        if type(value) is Symbolic:
            return value.name
        items = f"({', '.join(map(self.code, value))},)"
        return items if type(value) is tuple else f"new({self.code(type(value))}, {items})"

    def function(self, result: str) -> Callable[[Sequence[int]], Any]:
        """The guards, and those other lines that they or the result need."""
        body, needed = [f"return {result}"], set(_NAME.findall(result))
        for line, name in reversed(self.lines.items()):
            if name is None or name in needed:
                body.insert(0, line)
                needed.update(_NAME.findall(line))
        return define("bind_sizes", "sizes", body, new=tuple.__new__, **self.constants)


def _matched(traced: Any, expected: Any) -> Any:
    """The traced result, with the expected one's parts wherever they do not depend on the sizes."""
    if type(traced) is Symbolic and traced.value == expected:
        return traced
    if isinstance(expected, tuple) and type(traced) is type(expected):
        parts = (_matched(*pair) for pair in zip(traced, expected, strict=True))
        return tuple.__new__(type(expected), parts)
    if traced is expected or traced == expected:  # This pins whatever lies in another container.
        return expected
    raise ValueError("the function treats a symbolic size otherwise than a real one")


def generalize(
    function: Callable[[Sequence[int]], _Result],
    sizes: Sequence[int],
    varying: Collection[int],
    expected: _Result,
) -> Callable[[Sequence[int]], _Result | None] | None:
    """Code for `function` in which the sizes at the `varying` positions may change.

    The code gives None where a guard fails. `expected` is `function(sizes)`, and there is no code
    if tracing does not give that, as when the function hands a size to a library that refuses it.
    """
    trace = _SizeTrace()
    if fixed := [i for i in range(len(sizes)) if i not in varying]:
        select = operator.itemgetter(*fixed)
        trace.guard(f"{trace.code(select)}(sizes) == {trace.code(select(sizes))}")
    traced = [trace.assign(f"sizes[{i}]", n) if i in varying else n for i, n in enumerate(sizes)]
    try:
        return trace.function(trace.code(_matched(function(traced), expected)))
    except Exception:  # The real sizes have been served, so this only costs later calls time.
        return None
    finally:
        for value in trace.values.values():  # One that the function has kept is now a constant.
            value.is_pinned = True
