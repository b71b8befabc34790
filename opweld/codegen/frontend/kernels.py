"""Read the keys that say how an op runs: `kernel`, and the `layout` of its outputs."""

from __future__ import annotations

import keyword
import re
from collections.abc import Collection, Iterable

from ...runtime.abi import AUTO, BACKEND
from ..ir.ops import Attribute, Kernel
from ..source.diagnostics import brief
from ..source.fields import Fields
from ..source.nodes import Mapping, Scalar

_FUNCTION_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+\Z", re.ASCII)


def is_function_path(text: str) -> bool:
    return bool(_FUNCTION_PATH.match(text)) and not any(map(keyword.iskeyword, text.split(".")))


def function_path(fields: Fields, key: str) -> str:
    """A `module.function` path, relative to the library's package."""
    path = fields.scalar(key)
    return _checked_path(fields, key, path) if path else ""


def read_kernel(fields: Fields, attributes: Iterable[Attribute | None] | None) -> Kernel:
    """One plan function, or several by name. `attributes` is None if they are not known."""
    node = fields.get("kernel")
    if not isinstance(node, Mapping):
        return function_path(fields, "kernel")
    pairs = fields.scalar_mapping("kernel")
    kernels = tuple((name.text, _checked_path(fields, name.text, path)) for name, path in pairs)
    declared = list(attributes or ())
    if not node.pairs:
        fields.report.error(node.span, "missing-key", "`kernel` is empty; expected a plan function")
    elif attributes is not None and all(declared) and len(pairs) == len(node.pairs):
        choices = [AUTO, *dict(kernels)]
        backend = next((arg for arg in declared if arg and arg.name == BACKEND), None)
        if not backend or (
            sorted(backend.choices) != sorted(choices) or backend.optional or backend.is_list
        ):
            message = f"named kernels need an argument `{BACKEND}` that chooses among them"
            hint = f"declare `{BACKEND}: enum({brief(', '.join(choices))}) = {AUTO}`"
            fields.report.error(fields.node.pairs["kernel"][0].span, "signature", message, hint)
    return kernels


def read_layouts(fields: Fields, outputs: Collection[str], what: str) -> dict[str, tuple[int, ...]]:
    """Each output, to the order in memory of its last axes."""
    layouts = {}
    for name, node in fields.mapping("layout"):
        items = [item.text for item in fields.as_scalars(node, name.text)]
        if not fields.knows(name, "layout", outputs, what):
            continue
        if items and sorted(items) == sorted(str(axis) for axis in range(-len(items), 0)):
            layouts[name.text] = tuple(map(int, items))
        else:
            message = f"the layout of `{name.text}` must list each of its last axes once"
            hint = "count from the end, outermost in memory first, as in [-2, -3, -1]"
            fields.report.error(name.span, "wrong-form", message, hint)
    return layouts


def _checked_path(fields: Fields, key: str, path: Scalar) -> str:
    if not is_function_path(path.text):
        message = f"`{brief(key)}` is `{brief(path.text)}`; expected `module.function`"
        fields.report.error(path.span, "syntax", message, "as in `kernels.norm.forward`")
    return path.text
