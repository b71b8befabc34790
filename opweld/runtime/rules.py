"""What generated InferMeta calls: bind symbols, hold tensors to them, and word the errors.

A size may be symbolic, so none is hashed or passed to `int()`, and every decision about one goes
through the `require` of the current `Scope`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .bodies import by_name, resolve
from .meta import DTypeLike, Meta, Size, as_dtype
from .meta import acc as acc

_Value = TypeVar("_Value")

Require = Callable[[Any, Callable[[], str]], None]
"""Takes a condition on sizes and a function that words its failure."""


def _require(condition: Any, message: Callable[[], str]) -> None:
    if not condition:
        raise ValueError(message())


class Scope:
    """A context that supplies a backend's `require`, and records the symbols bound inside it."""

    def __init__(self, require: Require = _require) -> None:
        self.require = require
        self.symbols: dict[str, Any] = {}
        self.positions: list[dict[str, Any]] = []
        """The symbols at each position of a call's lists."""

    def __enter__(self) -> Scope:
        self._token = _SCOPE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _SCOPE.reset(self._token)


_SCOPE: ContextVar[Scope | None] = ContextVar("opweld_scope", default=None)


class OrOne(NamedTuple):
    """An axis that broadcasts: it has this size, or 1, or is missing from the front."""

    size: Size


def or_ones(sizes: Iterable[Size]) -> list[OrOne]:
    return [OrOne(size) for size in sizes]


def prod(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def cdiv(a: Size, b: Size) -> Size:
    return -(-a // b)


def broadcast(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    """The shape that all of these broadcast to, by NumPy's rule."""

    def join(a: Size, b: Size) -> Size:
        if a == 1 or b == 1 or a == b:
            return b if a == 1 else a
        raise _MismatchError(f"{' and '.join(_show(tuple(s)) for s in shapes)} do not broadcast")

    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return tuple(reduce(join, sizes) for sizes in zip(*padded, strict=True))


class _MismatchError(ArithmeticError):
    """Like a division by zero, it leaves a rule with no value."""


def length(items: Sequence[Any]) -> int:
    return len(items)


def minimum(*values: Size) -> Size:
    return reduce(lambda a, b: min(a, b) if _plain(a, b) else (a + b - abs(a - b)) // 2, values)


def maximum(*values: Size) -> Size:
    return reduce(lambda a, b: max(a, b) if _plain(a, b) else (a + b + abs(a - b)) // 2, values)


def _plain(a: Size, b: Size) -> bool:
    """Whether two values can be compared without pinning a symbolic size down."""
    return (
        isinstance(a, float) or isinstance(b, float) or (isinstance(a, int) and isinstance(b, int))
    )


def common_length(op: str, lists: Mapping[str, Any]) -> int:
    """That of the lists that are present, or 0."""
    first, length = "", 0
    for name, items in lists.items():
        if items is None:
            continue
        if not isinstance(items, list | tuple):
            raise TypeError(f"{op}: `{name}` must be a list of tensors, got {type(items).__name__}")
        if first and len(items) != length:
            raise ValueError(
                f"{op}: `{name}` must have {length} tensors, like `{first}`, got {len(items)}"
            )
        first, length = first or name, len(items)
    return length


def listed(metas: Sequence[Meta] | None) -> list[Meta] | None:
    return None if metas is None else [*metas]


def repeated(meta: Meta | None, like: Sequence[Meta]) -> list[Meta] | None:
    return None if meta is None else [meta] * len(like)


def unless_like(gradient: Any, other: Any) -> Any:
    """A gradient is left out if another with the same values has its dtype too."""
    if isinstance(gradient, Sequence) and other:
        return [*map(unless_like, gradient, other)]
    return None if gradient and other and gradient.dtype == other.dtype else gradient


def unmet(op: str, rule: str, /, **values: object) -> ValueError:
    got = ", ".join(
        f"`{name}` of shape {_show(value.shape)}"
        if isinstance(value, Meta)
        else f"`{name}` = {_show(value)}"
        for name, value in values.items()
    )
    return ValueError(f"{op}: requires {rule}" + (f", got {got}" if got else ""))


def _show(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    return repr(value) if isinstance(value, str) else str(value)


class Checker:
    """The checks of one call to one op's InferMeta."""

    def __init__(self, op: str, /, **required: Meta) -> None:
        self._op = op
        self._scope = _SCOPE.get() or Scope()
        self._bound: dict[str, tuple[Any, str, Meta | None]] = {}  # value, and where it came from
        for name, meta in required.items():
            self._expect_meta(name, meta)

    def __enter__(self) -> Checker:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, ZeroDivisionError | IndexError | _MismatchError):
            known = self._explain(self._bound)
            raise ValueError(f"{self._op}: a shape rule has no value{known}: {error}") from error

    def bind(self, symbol: str, value: _Value, origin: str, meta: Meta | None = None) -> _Value:
        """Give `symbol` a value, unless it has one. Returns the value that it has."""
        bound: _Value = self._bound.setdefault(symbol, (value, origin, meta))[0]
        self._scope.symbols[symbol] = bound
        return bound

    def bind_dtype(
        self, symbol: str, name: str, meta: Meta, choices: Iterable[DTypeLike]
    ) -> np.dtype[Any]:
        self._expect_meta(name, meta)
        if symbol in self._bound:
            self.dtype(name, meta, self._bound[symbol][0], symbol)
        elif meta.dtype.name not in (allowed := dict.fromkeys(as_dtype(c).name for c in choices)):
            earlier = [f"`{origin}` is {value}" for value, origin, _ in self._bound.values()]
            derived = any(not isinstance(choice, str) for choice in choices)
            why = f" (as {' and '.join(earlier)})" if derived and earlier else ""
            raise TypeError(
                f"{self._op}: `{name}` must have dtype {' or '.join(allowed)}{why}, "
                f"got {meta.dtype}"
            )
        return self.bind(symbol, meta.dtype, name)

    def dtype(self, name: str, meta: Meta, expected: DTypeLike, symbol: str = "") -> None:
        self._expect_meta(name, meta)
        if meta.dtype != as_dtype(expected):
            origin = self._bound[symbol][1] if symbol in self._bound else symbol
            why = f" (from `{origin}`)" if origin else ""
            raise TypeError(
                f"{self._op}: `{name}` must have dtype {expected}{why}, got {meta.dtype}"
            )

    def rank(
        self, name: str, meta: Meta, pattern: str, exactly: int | None = None, at_least: int = 0
    ) -> None:
        if meta.ndim < at_least or exactly not in (None, meta.ndim):
            rank = f"{at_least} or more" if exactly is None else exactly
            raise ValueError(
                f"{self._op}: `{name}` must have shape {pattern}, of rank {rank}, "
                f"got {_show(meta.shape)}"
            )

    def shape(self, name: str, meta: Meta, pattern: str, expected: Sequence[Size]) -> None:
        def message() -> str:
            broadcasts = any(isinstance(size, OrOne) for size in expected)
            sizes = tuple(size.size if isinstance(size, OrOne) else size for size in expected)
            text = pattern.replace("~", "")
            words = re.findall(r"\w+", pattern)
            known = self._explain(words)
            value = (
                "" if known and all(word in self._bound for word in words) else f" = {_show(sizes)}"
            )
            verb = "broadcast to" if broadcasts else "have"
            value = "" if _show(sizes) == text else value
            want = f"{verb} shape {text}{value}{known}"
            return f"{self._op}: `{name}` must {want}, got {_show(meta.shape)}"

        missing = len(expected) - meta.ndim
        _require(
            missing >= 0 and all(isinstance(size, OrOne) for size in expected[:missing]), message
        )
        for given, size in zip(meta.shape, expected[missing:], strict=True):
            if isinstance(size, OrOne):
                self._scope.require((given == size.size) | (given == 1), message)
            else:
                self._scope.require(given == size, message)

    def positions(
        self,
        at: Callable[..., dict[str, Any]],
        lists: Collection[str],
        optional: Collection[str],
        /,
        **args: Any,
    ) -> list[dict[str, Any]]:
        """Check each position of the lists by `at`, which also gives the outputs there."""
        given = {name: args[name] for name in lists if args[name] is not None}
        for name in (name for name in lists if name not in given and name not in optional):
            raise TypeError(f"{self._op}: `{name}` must be a list of tensors, got None")
        found, self._scope.positions = [], []
        for i in range(common_length(self._op, given)):
            entries = {name: items[i] for name, items in given.items()}
            try:
                for name, meta in entries.items():
                    self._expect_meta(name, meta)
                with Scope(self._scope.require) as scope:
                    found.append(at(**args | entries))
            except (TypeError, ValueError) as error:
                named, count = re.subn(f"`({'|'.join(lists)})`", rf"`\1[{i}]`", str(error))
                error.args = (named if count else f"{named}, at position {i} of the lists",)
                raise
            self._scope.positions.append(scope.symbols)
        return found

    def like(self, name: str, meta: Any, output: str, expected: Any) -> None:
        """Hold a saved output, or an output's gradient, to that output."""
        if isinstance(expected, list):
            common_length(self._op, {output: expected, name: [] if meta is None else meta})
            for i, own in enumerate(expected):
                self.like(f"{name}[{i}]", meta[i], f"{output}[{i}]", own)
            return
        if expected is None:
            _require(
                not meta,
                lambda: f"{self._op}: `{name}` must be None, as the call has no `{output}`",
            )
            return
        self._expect_meta(name, meta)
        self.dtype(name, meta, expected.dtype, output)
        self.shape(name, meta, f"like `{output}`", expected.shape)

    def require(self, condition: Any, rule: str, /, **values: object) -> None:
        self._scope.require(condition, lambda: str(unmet(self._op, rule, **values)))

    def output(self, name: str, shape: Sequence[Size], dtype: DTypeLike) -> Meta:
        if any(isinstance(size, int) and size < 0 for size in shape):
            known = self._explain(self._bound)
            raise ValueError(f"{self._op}: `{name}` would have shape {_show(tuple(shape))}{known}")
        return Meta(shape, dtype)

    def delegate(self, package: str | None, path: str, outputs: Any, /, **args: object) -> Any:
        """Ask the op's own `infer_meta` function."""
        names = outputs._fields
        metas = by_name(self._op, path, resolve(self._op, package, path)(**args), names)
        for name, meta in metas.items():
            items = meta if isinstance(meta, list) else [meta]
            if not all(isinstance(item, Meta | None) for item in items):
                raise TypeError(f"{self._op}: `{path}` must give a Meta for `{name}`, got {meta!r}")
        return outputs._make(map(metas.get, names))

    def _expect_meta(self, name: str, meta: object) -> None:
        if not isinstance(meta, Meta):
            got = "None" if meta is None else type(meta).__name__
            raise TypeError(
                f"{self._op}: `{name}` must be a tensor (in `infer_meta`, a Meta), got {got}"
            )

    def _explain(self, symbols: Iterable[str]) -> str:
        """As in " with H = 1024 (from `x`, shape [8, 1024])"."""
        by_origin: dict[str, list[str]] = {}
        for symbol in dict.fromkeys(symbols):
            if symbol in self._bound:
                value, origin, meta = self._bound[symbol]
                source = f"`{origin}`" + (f", shape {_show(meta.shape)}" if meta else "")
                by_origin.setdefault(source, []).append(f"{symbol} = {_show(value)}")
        parts = [f"{', '.join(values)} (from {source})" for source, values in by_origin.items()]
        return f" with {' and '.join(parts)}" if parts else ""
