"""The calls that `build` and `bench` work on: large defaults, and the command line's options."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..codegen.ir.ops import Attribute, DType, Op
from ..codegen.source.diagnostics import Report
from ..codegen.source.project import UsageError
from ..runtime.dtype_names import DTYPE_NAMES
from ..testing.case_specs import CaseSpec, attribute_values, size_symbols, width_symbols
from ..testing.libraries import Subject

_SHAPES = {1: (2**24,), 2: (16384, 4096), 3: (16, 1024, 4096), 4: (4, 4096, 32, 128)}
"""The first input's default shape, by its rank."""
_OTHER_WIDTH, _OTHER_SIZE = 4096, 16
_FLAGS = {"true": True, "false": False}


@dataclass(frozen=True)
class Selection:
    """The options as they were typed. A name that is repeated gives a call for each value."""

    sizes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    attributes: Sequence[str] = ()
    without: Sequence[str] = ()
    length: int = 1

    def specs(self, subjects: Sequence[Subject], *, every_dtype: bool) -> list[CaseSpec]:
        ops = [subject.op for subject in subjects]
        optional = [tensor.name for op in ops for tensor in op.inputs if tensor.optional]
        symbols = [name for op in ops for name, _ in op.dtypes]
        for option, names, known in (
            ("--size", _pairs("--size", self.sizes), [n for op in ops for n in size_symbols(op)]),
            (
                "--set",
                _pairs("--set", self.attributes),
                [a.name for o in ops for a in o.attributes],
            ),
            (
                "--dtype",
                _pairs("--dtype", [dtype for dtype in self.dtypes if "=" in dtype]),
                symbols,
            ),
            ("--dtype", [dtype.rpartition("=")[2] for dtype in self.dtypes], DTYPE_NAMES),
            ("--without", self.without, optional),
        ):
            for name in (name for name in names if name not in known):
                hint = Report().suggest(name, set(known)) or "there is none to name"
                raise UsageError(f"{option}: `{name}` is unknown here; {hint}")
        return [spec for subject in subjects for spec in self._of(subject, every_dtype)]

    def _of(self, subject: Subject, every_dtype: bool) -> Iterator[CaseSpec]:
        op = subject.op
        options: dict[str, list[Any]] = {name: [size] for name, size in _default_sizes(op).items()}
        for name, texts in _pairs("--size", self.sizes).items():
            if name in options:
                options[name] = [_size(name, text, size_symbols(op)[name]) for text in texts]
        given = _pairs("--set", self.attributes)
        for attribute in op.attributes:
            values = [_attribute(attribute, text) for text in given.get(attribute.name, ())]
            usual = dict(op.typical).get(attribute.name)
            usual_values = attribute_values(attribute)[:1] if usual is None else [usual]
            options[attribute.name] = values or usual_values
        for i, (name, choices) in enumerate(op.dtypes):
            asked = [dtype.rpartition("=") for dtype in self.dtypes]
            picked = [dtype for symbol, _, dtype in asked if symbol == name or not (symbol or i)]
            half = DType("bfloat16", literal=True)
            offered = (
                choices if every_dtype and i == 0 else [half if half in choices else choices[0]]
            )
            options[name] = picked or list(offered)
        absent = frozenset(e.name for e in op.inputs if e.optional and e.name in self.without)
        errors, has_lists = [], any(tensor.is_list for tensor in op.inputs)
        combinations = list(itertools.product(*options.values()))
        for combination in combinations:
            chosen = dict(zip(options, combination, strict=True))
            spec = CaseSpec(subject, chosen, absent, further=({},) * (self.length - 1) * has_lists)
            try:
                spec = _fitted(spec, {*_pairs("--size", self.sizes), *given})
            except TypeError as error:  # A condition may rule out some of the default dtypes.
                errors.append(error)
                if not self.dtypes and len(errors) < len(combinations):
                    continue
                raise UsageError(f"{error}. Choose another with --dtype or --set") from None
            except ValueError as error:
                raise UsageError(f"{error}. Choose others with --size, --set or --dtype") from None
            yield spec


def _fitted(spec: CaseSpec, given: Collection[str]) -> CaseSpec:
    """The call, or else one whose other default sizes follow the first input, as a table's may."""
    try:
        spec.elements()
    except ValueError:
        op = spec.subject.op
        first = next(tensor for tensor in op.inputs if not tensor.optional)
        fixed = {*given, *(dim.size.text for dim in first.dims)}
        free = [name for name, many in size_symbols(op).items() if not many and name not in fixed]
        integers = (
            a for a in op.attributes if a.kind == "int" and not (a.is_list or a.has_default)
        )
        free += [attribute.name for attribute in integers if attribute.name not in fixed]
        for size in sorted(spec.metas[first.name].shape, reverse=True):
            other = replace(spec, values={**spec.values, **dict.fromkeys(free, size)})
            with suppress(ValueError):
                other.elements()
                return other
        raise
    return spec


def _default_sizes(op: Op) -> dict[str, Any]:
    widths = width_symbols(op)
    sizes: dict[str, Any] = {}
    dims = next(tensor for tensor in op.inputs if not tensor.optional).dims
    only_variadic = len(dims) == 1 and dims[0].variadic
    shape = _SHAPES.get(len(dims)) or (2,) * (len(dims) - 4) + _SHAPES[4]
    for dim, size in zip(dims, shape, strict=False):
        if dim.binds:
            sizes[dim.size.text] = (
                _SHAPES[2] if only_variadic else (size,) if dim.variadic else size
            )
    for name, variadic in size_symbols(op).items():
        size = _OTHER_WIDTH if name in widths else _OTHER_SIZE
        sizes.setdefault(name, (size,) if variadic else size)
        if (size := dict(op.typical).get(name, -1)) >= 0:
            sizes[name] = (size,) if variadic else size
    return sizes


def _pairs(option: str, texts: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"{option} takes NAME=VALUE, got `{text}`")
        found.setdefault(name.strip(), []).append(value.strip())
    return found


def _size(name: str, text: str, variadic: bool) -> Any:
    parts = text.split("x")
    if not all(part.isdecimal() and len(part) < 19 and int(part) for part in parts) or (
        len(parts) > 1 and not variadic
    ):
        expected = "sizes above 0, such as 8x2048" if variadic else "one size above 0"
        raise UsageError(f"--size: `{name}` takes {expected}, got `{text}`")
    return tuple(map(int, parts)) if variadic else int(text)


def _attribute(attribute: Attribute, text: str) -> Any:
    def item(text: str) -> Any:
        if attribute.kind == "bool":
            return _FLAGS[text.lower()]
        if attribute.kind == "group":
            raise ValueError(text)
        if attribute.kind == "enum":
            return dict(attribute.value_aliases).get(text, text)
        return {"int": int, "float": float}.get(attribute.kind, str)(text)

    if attribute.optional and text == "null":
        return None
    try:
        if attribute.is_list:
            return tuple(item(part.strip()) for part in text.strip("[]").split(",") if part)
        return item(text)
    except (KeyError, ValueError):
        raise UsageError(
            f"--set: `{attribute.name}` is {attribute.type_text}, got `{text}`"
        ) from None
