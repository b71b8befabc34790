"""Cast an attribute to its declared type, or say why it is not one."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .dtype_names import DTYPE_NAMES
from .meta import as_dtype
from .symbolic import Symbolic


def to_bool(op: str, name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise _wrong_type(op, name, "a bool", value)


def to_int(op: str, name: str, value: Any) -> int:
    if type(value) is not int and type(value) is not Symbolic:
        if type(value).__name__ == "SymInt":  # torch's, while tracing. `int()` would freeze it.
            return value
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise _wrong_type(op, name, "an int", value)
        value = int(value)
    if -0x8000_0000_0000_0000 <= value <= 0x7FFF_FFFF_FFFF_FFFF:
        return value
    raise ValueError(f"{op}: `{name}` must fit in 64 bits")


def to_float(op: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real | ml_dtypes.bfloat16):
        raise _wrong_type(op, name, "a float", value)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{op}: `{name}` is too large for a float") from None


def to_str(op: str, name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    raise _wrong_type(op, name, "a str", value)


def to_enum(op: str, name: str, value: object, spellings: Mapping[str, str]) -> str:
    if isinstance(value, str) and value in spellings:
        return spellings[value]
    expected = f"one of {', '.join(map(repr, spellings))}"
    if isinstance(value, str):
        raise ValueError(f"{op}: `{name}` must be {expected}, got {value!r}")
    raise _wrong_type(op, name, expected, value)


def to_dtype(op: str, name: str, value: object) -> np.dtype[Any]:
    try:
        if (dtype := as_dtype(value)).name in DTYPE_NAMES:
            return dtype
    except TypeError:
        pass
    raise _wrong_type(op, name, f"one of the dtypes {', '.join(DTYPE_NAMES)}", value)


def to_list(
    cast: Callable[..., Any], op: str, name: str, value: object, *more: Any
) -> tuple[Any, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise _wrong_type(op, name, "a list or tuple", value)
    return tuple(cast(op, f"{name}[{i}]", item, *more) for i, item in enumerate(value))


def _wrong_type(op: str, name: str, expected: str, value: object) -> TypeError:
    shown = f" {value!r}" if isinstance(value, str | numbers.Number) else ""
    return TypeError(f"{op}: `{name}` must be {expected}, got {type(value).__name__}{shown}")
