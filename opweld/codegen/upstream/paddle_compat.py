"""Read Paddle's `op_compat.yaml`, the table of legacy names, and hold it to the ops.

Paddle's generators pass over a name or a key that they do not know, so those are warnings.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from ..source.diagnostics import Report, brief, count, quoted
from ..source.fields import Fields, within_limits
from ..source.nodes import Document, Mapping, Node, Scalar, Sequence
from .model import Catalog, Entry, LegacyNames
from .paddle_links import MOST_NAMESAKES
from .text import MalformedError, Piece

FILE = "op_compat.yaml"

_SECTIONS = {
    "inputs": "an input",
    "outputs": "an output",
    "attrs": "an attribute",
    "scalar": "an attribute",
    "int_array": "an attribute",
}
"""Each key that lists the op's names, to what those must be."""
_LIST_KEYS = ("manual_signature", "complex_promote", "drop_empty_grad")
_OWN_KEYS = (*_SECTIONS, *_LIST_KEYS, "extra", "get_expected_kernel_type")
_TENSOR_NAME_KEYS = ("tensor_name", "tensors_name")
_TENSOR_KEYS = ("data_type", "support_tensor", *_TENSOR_NAME_KEYS)
_EXTRA_KEYS = ("inputs", "outputs", "attrs")

_RENAMING = re.compile(r"\w++\s*+(?:\([^()]++\))?")
_EXTRA_ATTRIBUTE = re.compile(r"\S++\s++(\w++)")
_MOST_LISTED = 5


def is_table(document: Document) -> bool:
    """Whether it holds legacy names. A file of the usual name does, unless it holds signatures."""
    root = document.root
    items = root.items if isinstance(root, Sequence) else []
    signatures = tables = 0
    for pairs in (item.pairs for item in items if isinstance(item, Mapping)):
        if "args" in pairs or "signature" in pairs:
            signatures += 1
        elif "op" in pairs:
            name = pairs["op"][1]
            renames = isinstance(name, Scalar) and "(" in name.text
            tables += renames or any(key in pairs for key in _OWN_KEYS)
    return tables > signatures or (not signatures and root.span.source.path.endswith(FILE))


def read_table(document: Document, catalog: Catalog, report: Report) -> None:
    """Add a table to a catalog that already has its ops."""
    if not isinstance(document.root, Sequence):
        message = "expected a list of legacy names, each entry starting with `- op :`"
        report.error(document.root.span, "wrong-form", message)
        return
    first: dict[str, Scalar] = {}
    for node in document.root.items:
        catalog.count += 1
        if not (name := _read_entry(node, catalog, report)):
            continue
        if (earlier := first.setdefault(name.text, name)) is not name:
            message = f"`{brief(name.text)}` has a second entry; the first is at {earlier.span}"
            report.warning(name.span, "duplicate-name", message, "the two are merged")
    absent = [name for name in first.values() if name.text not in catalog.named]
    _report_absent(absent, catalog, report)


def _report_absent(names: list[Scalar], catalog: Catalog, report: Report) -> None:
    """One warning stands for them all, since the table also covers Paddle's other op files."""
    if not names:
        return
    listed = quoted(brief(name.text) for name in names[:_MOST_LISTED])
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    message = (
        f"the legacy names of {count(len(names), 'op')} in none of the files given "
        f"are not checked: {listed}{more}"
    )
    suggestion = report.suggest(names[0].text, catalog.named) if len(names) == 1 else ""
    hint = suggestion or "give the op's file too, or correct the name"
    report.warning(names[0].span, "unresolved-link", message, hint)


def _read_entry(node: Node, catalog: Catalog, report: Report) -> Scalar | None:
    """Give the op's name, if the entry has one."""
    pairs = node.pairs if isinstance(node, Mapping) else {}
    head = pairs["op"][1] if "op" in pairs else None
    if not isinstance(node, Mapping) or not isinstance(head, Scalar) or head.is_null:
        message = "expected an entry that starts with `op : <name>` or `op : <name> (<legacy>)`"
        hint = report.suggest(next(iter(pairs)), ("op",)) if pairs and head is None else ""
        start = next((key for key, _ in pairs.values()), node)
        report.error(start.span, "missing-key", message, hint)
        return None
    if not within_limits(node, report):
        return None
    try:
        name, legacy = _renaming(Piece.of(head), report)
        keys = ("op", "backward", *_OWN_KEYS)
        fields = Fields(node, f"the entry `{brief(name.text)}`", keys, report, unknown="warning")
        _TableEntry(fields, name.text, catalog).read(legacy)
    except MalformedError as error:
        report.error(*error.args)
        return None
    return name


def _renaming(text: Piece, report: Report) -> tuple[Scalar, str]:
    """Read `name` or `name (legacy)`, as leniently as Paddle does. No legacy name reads as ""."""
    if not _RENAMING.fullmatch(text.text):
        found = f"`{brief(text.text)}`" if text.text else "nothing"
        message = f"expected `name` or `name (legacy_name)`, found {found}"
        report.warning(text.span, "odd-syntax", message)
    name, rest = text.partition("(")
    return name.scalar, rest.partition(")")[0].text if rest else ""


class _TableEntry:
    def __init__(self, fields: Fields, op: str, catalog: Catalog) -> None:
        self.fields = fields
        self.report = fields.report
        self.catalog = catalog
        self.owner = f"`{brief(op)}`"
        self.legacy = catalog.legacy.setdefault(op, LegacyNames())
        # Sparse ops reuse the dense ops' names, so a name is known if any namesake has it.
        self.ops = catalog.named.get(op, [])[-MOST_NAMESAKES:]
        signatures = [signature for entry in self.ops for signature in entry.signatures]
        self.is_checked = bool(self.ops) and len(signatures) == len(self.ops)
        self.known = {
            "inputs": [tensor.name for found in signatures for tensor in found.inputs],
            "outputs": [result.name for found in signatures for result in found.results],
            "attrs": [attribute.name for found in signatures for attribute in found.attributes],
        }

    def read(self, legacy_op: str) -> None:
        fields = self.fields
        self.legacy.op = legacy_op or self.legacy.op
        extra = self._extra_attributes()
        for key in self.known:
            renamed = self.legacy.outputs if key == "outputs" else self.legacy.arguments
            for name, legacy in fields.scalar_mapping(key):
                if legacy.is_null:
                    message = f"`{brief(name.text)}` has no legacy name"
                    self.report.warning(name.span, "missing-key", message, "write `name : Legacy`")
                else:
                    renamed[name.text] = legacy.text
                if key != "attrs" or extra.isdisjoint((name.text, legacy.text)):
                    self._check_name(name, key, self.known[key])
        for key in ("scalar", "int_array"):
            for name, node in fields.mapping(key):
                self._check_name(name, key, self.known["attrs"])
                self._read_tensor_form(name.text, node)
        self._read_backward()
        fields.scalar_mapping("get_expected_kernel_type")
        for key in _LIST_KEYS:
            fields.scalars(key)

    def _section(self, key: str, node: Node, allowed: Collection[str]) -> Fields | None:
        if not isinstance(node, Mapping):
            self.fields.wrong_form(node, key, f"a mapping with keys among {quoted(allowed)}")
            return None
        owner = f"`{brief(key)}` of {self.owner}"
        return Fields(node, owner, allowed, self.report, unknown="warning")

    def _extra_attributes(self) -> set[str]:
        """The attributes that the entry itself declares, as `type name = default`."""
        node = self.fields.get("extra")
        if not node or not (extra := self._section("extra", node, _EXTRA_KEYS)):
            return set()
        lists = {key: extra.scalars(key) for key in _EXTRA_KEYS}
        return {found[1] for item in lists["attrs"] if (found := _EXTRA_ATTRIBUTE.match(item.text))}

    def _read_tensor_form(self, attribute: str, node: Node) -> None:
        if form := self._section(attribute, node, _TENSOR_KEYS):
            values = {key: form.text(key) for key in _TENSOR_KEYS}
            self.legacy.tensors += [values[key] for key in _TENSOR_NAME_KEYS if values[key]]

    def _check_name(self, name: Scalar, key: str, known: Collection[str]) -> None:
        if not self.is_checked or name.text in known:
            return
        home = next((other for other, names in self.known.items() if name.text in names), None)
        if home:
            hint = f"it is {_SECTIONS[home]}: list it under `{home}`"
        else:
            hint = self.report.suggest(name.text, dict.fromkeys(known))
        self._report_unknown(name, key, _SECTIONS[key], hint)

    def _read_backward(self) -> None:
        """The list names the op's gradient, then that one's gradient, and so on."""
        if not (text := self.fields.scalar("backward")):
            return
        whole = Piece.of(text)
        items = [whole.cut(*item.span()) for item in re.finditer("[^,]+", whole.text)]
        chains = [self._gradients(op, len(items)) for op in self.ops]
        known = dict.fromkeys(name for names, _ in chains for name in names)
        for order, item in enumerate(items):
            name, legacy = _renaming(item, self.report)
            if legacy:
                self.legacy.gradients[name.text] = legacy
            is_certain = all(is_whole or order < len(names) for names, is_whole in chains)
            if self.ops and is_certain and name.text not in known:
                hint = self.report.suggest(name.text, known) if known else "it has no `backward`"
                self._report_unknown(name, "backward", "a backward op", hint)

    def _gradients(self, op: Entry, orders: int) -> tuple[list[str], bool]:
        """An op's first gradients by order, and whether the files given hold their entries."""
        names: list[str] = []
        while op.backward and len(names) < orders:
            names.append(op.backward.text)
            if op.backward.text not in self.catalog.named:
                return names, False
            op = self.catalog.named[op.backward.text][-1]
        return names, True

    def _report_unknown(self, name: Scalar, key: str, what: str, hint: str) -> None:
        message = f"`{key}` names `{brief(name.text)}`, which is not {what} of {self.owner}"
        self.report.warning(name.span, "unknown-name", message, hint or "remove it")
