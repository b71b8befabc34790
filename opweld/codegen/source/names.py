"""Which names a declaration may use, and how they are spelt in Python and C++."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection

from .diagnostics import Report, Span, brief
from .nodes import Scalar

MAX_NAME_LENGTH = 80

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*\Z")
_CONSTANTS = frozenset({"true", "false", "null", "inf"})


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Names that a library's package or generated modules already use.
PACKAGE_NAMES = _words(
    """
    annotations bool codegen explain float generated infer_meta int kernels manual_seed primitives
    raw runtime str testing tuple vjp
    """
)

# Types that generated signatures refer to.
_ANNOTATIONS = _words("Any Array DTypeLike GeneratorLike Literal Meta Sequence Value")

# C++ keywords, macros that the compiler defines, and the parameter struct's own members.
_TAKEN_IN_CPP = _words(
    """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
    decltype default delete do double dynamic_cast enum explicit export extern float friend goto
    inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private
    protected public register reinterpret_cast requires short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw typedef typeid typename typeof
    union unsigned using virtual void volatile wchar_t xor xor_eq NULL linux unix Choices Sizes
    Tile Variant frame kBytes kRandom opweld rng sizes
    """
)
_MACRO_PREFIX = re.compile(r"CUDA|cuda[A-Z]|CU_|NV_|OPWELD_")


def cpp_name(name: str) -> str:
    return f"{name}_" if name in _TAKEN_IN_CPP or _MACRO_PREFIX.match(name) else name


def camel_case(name: str) -> str:
    return "".join(part[:1].upper() + part[1:] for part in name.split("_"))


def usable_name(text: str) -> str:
    """The nearest thing to `text` that is an identifier."""
    usable = brief(re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_"))
    return usable if usable[:1].isalpha() else f"x{usable}"


def check_name(name: Scalar, what: str, report: Report, reserved: Collection[str] = ()) -> bool:
    """Whether `name` can be an identifier in generated code. `what` is its role, as in "an op"."""
    text = name.text
    if not _NAME.match(text):
        reason = "expected ASCII letters, digits and `_`, starting with a letter"
        hint = f"use `{usable_name(text)}`"
    elif len(text) > MAX_NAME_LENGTH:
        reason, hint = f"it is longer than the limit of {MAX_NAME_LENGTH} characters", ""
    elif keyword.iskeyword(text):
        reason, hint = "it is a Python keyword", f"use `{text}_`"
    elif text in _CONSTANTS or text in _ANNOTATIONS or text in reserved:
        reason, hint = "the name is reserved", f"use `{text}_`"
    else:
        return True
    report.error(name.span, "invalid-name", f"`{brief(text)}` cannot name {what}: {reason}", hint)
    return False


class Namespace:
    """Names that must differ from each other, also once they are spelt for generated code."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._taken: dict[str, tuple[str, str, Span]] = {}

    def __contains__(self, name: str) -> bool:
        return cpp_name(name) in self._taken

    def claim(self, name: str, what: str, span: Span, spelling: str | None = None) -> bool:
        spelling = spelling or cpp_name(name)
        if spelling not in self._taken:
            self._taken[spelling] = name, what, span
            return True
        first, role, place = self._taken[spelling]
        clash = "is already" if first == name else f"is spelt like `{first}` in generated code,"
        message = f"`{name}` ({what}) {clash} the name of {role} at {place}"
        self._report.error(span, "duplicate-name", message, "rename one of them")
        return False
