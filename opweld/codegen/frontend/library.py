"""Load a library: its files, their entries, and the links between forward and backward."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..ir.ops import Library, Op
from ..source.diagnostics import Report, brief
from ..source.fields import Fields, within_limits
from ..source.names import PACKAGE_NAMES, Namespace, camel_case, check_name
from ..source.nodes import Document, Mapping, Node, Scalar, Sequence, read_file
from ..source.placeholders import report_placeholders
from . import backward, forward, keys
from .attention import derive_attention, read_attention
from .derive import derive
from .formulas import read_compute
from .forward import Forward
from .keys import FORMAT
from .twins import with_twin


class Declared(NamedTuple):
    fields: Fields
    op: Op | None
    """None if the entry has a fault."""


@dataclass(frozen=True)
class Loaded:
    library: Library | None
    """None if there was an error."""
    entries: int
    declared: tuple[Declared, ...]


def load(paths: Iterable[Path], report: Report) -> Loaded:
    """Read the files of one library, and report all their faults."""
    return load_documents([read_file(path, report) for path in paths], report)


def load_documents(documents: list[Document | None], report: Report) -> Loaded:
    """The same for files already parsed. None stands for one that could not be."""
    errors = report.errors
    loader = _Loader(report, complete=all(documents))
    for document in filter(None, documents):
        loader.add_file(document)
    ops = loader.link()
    clean = loader.complete and report.errors == errors
    return Loaded(
        Library(loader.library, ops) if clean else None, loader.entries, tuple(loader.declared)
    )


class _Loader:
    def __init__(self, report: Report, complete: bool) -> None:
        self.report = report
        self.complete = complete
        """Every entry was found. Otherwise a link to a missing one proves nothing."""
        self.library = ""
        self.entries = 0
        self.names = Namespace(report)
        self.declared: list[Declared] = []
        self.forwards: dict[str, Forward] = {}
        self.backwards: dict[str, tuple[Fields, Scalar]] = {}

    def add_file(self, document: Document) -> None:
        document.report_repeats(self.report)
        root = document.root
        if not isinstance(root, Mapping):
            message = "expected a mapping with the keys `format`, `library` and `ops`"
            self.report.error(root.span, "wrong-form", message)
            self.complete = False
            return
        fields = Fields(root, "the file", keys.FILE, self.report)
        fields.require("format")
        if (version := fields.scalar("format")) and version.text not in (
            f"{FORMAT}",
            f"{FORMAT}.0",
        ):
            message = f"this opweld reads format {FORMAT}, not `{brief(version.text)}`"
            self.report.error(version.span, "unknown-format", message, "upgrade opweld")
            self.complete = False
            return
        if (name := fields.scalar("library")) and check_name(name, "a library", self.report):
            if self.library not in ("", name.text):
                message = f"this library is already named `{self.library}`, not `{name.text}`"
                self.report.error(name.span, "duplicate-name", message)
            self.library = self.library or name.text
        entries = fields.get("ops")
        if "ops" not in root.pairs:
            fields.require("ops")
            self.complete = False
        elif entries and not isinstance(entries, Sequence):
            fields.wrong_form(entries, "ops", "a list, each entry starting with `- op:`")
            self.complete = False
        forwards_before = len(self.forwards)
        for entry in entries.items if isinstance(entries, Sequence) else ():
            self._add_entry(entry)
        if len(self.forwards) > forwards_before:
            fields.require("library")

    def _add_entry(self, entry: Node) -> None:
        self.entries += 1
        pairs = entry.pairs if isinstance(entry, Mapping) else {}
        key = "backward_op" if "backward_op" in pairs else "op"
        if (
            not isinstance(entry, Mapping)
            or key not in pairs
            or not isinstance(name := pairs[key][1], Scalar)
        ):
            message = "expected an entry that starts with `op: <name>` or `backward_op: <name>`"
            hint = self.report.suggest(next(iter(pairs)), ("op", "backward_op")) if pairs else ""
            self.report.error(entry.span, "missing-key", message, hint)
            self.complete = False
            return
        if not within_limits(entry, self.report):
            self.complete = False
            return
        errors = self.report.errors
        report_placeholders(entry, self.report)
        self._claim(name, "an op")
        allowed = [*(keys.BACKWARD if key == "backward_op" else keys.FORWARD)]
        fields = Fields(entry, f"the entry `{brief(name.text)}`", allowed, self.report)
        if key == "backward_op":
            self.backwards.setdefault(name.text, (fields, name))
            return
        read = forward.read_forward(fields, name)
        if read.op and fields.get("compute"):
            read = replace(read, op=read_compute(fields, read.op, read.scope))
        elif read.op and fields.get("attention"):
            read = replace(read, op=read_attention(read))
        for alias, _ in fields.scalar_mapping("aliases"):
            if read.op and alias.text in read.op.aliases:
                self._claim(alias, "an alias of an op")
        self.forwards.setdefault(
            name.text, read if errors == self.report.errors else replace(read, op=None)
        )

    def _claim(self, name: Scalar, what: str) -> None:
        if not check_name(name, what, self.report, PACKAGE_NAMES):
            return
        if not name.text[0].islower():  # Capitals are for the generated classes.
            message = f"`{name.text}` cannot name {what}: expected a small first letter"
            self.report.error(name.span, "invalid-name", message, f"use `{name.text.lower()}`")
        # File systems may ignore case, and class names drop the underscores.
        self.names.claim(name.text, what, name.span, camel_case(name.text.lower()))

    def link(self) -> tuple[Op, ...]:
        gradients = {}
        for fields, key in self.backwards.values():
            gradient = backward.read_backward(fields, key, self._forward_of(fields, key))
            gradients[key.text] = gradient
            self.declared.append(Declared(fields, gradient.op if gradient else None))
        ops: dict[str, Op | None] = {}
        for name, op in self.forwards.items():
            self.declared.append(Declared(op.fields, op.op))
            link = None if op.fields.get("composite") else op.fields.scalar("backward")
            linked = op.op
            if link and link.text == "auto":
                linked = self._derive(op, link) or linked
            elif link and op.fields.get("attention"):
                message = "the gradient of `attention` is derived"
                self.report.error(link.span, "wrong-form", message, "write `backward: auto`")
            elif link:
                self._check_backward_link(op, link)
                linked = linked and replace(linked, gradient=gradients.get(link.text))
            ops[name] = linked
        return tuple(
            with_twin(op, self.forwards[name].fields, ops) for name, op in ops.items() if op
        )

    def _derive(self, entry: Forward, link: Scalar) -> Op | None:
        if not (entry.fields.get("compute") or entry.fields.get("attention")):
            message = "`backward: auto` needs a formula to differentiate"
            hint = "give the op a `compute`, or name a `backward_op`"
            self.report.error(link.span, "not-differentiable", message, hint)
        if not (entry.op and (entry.op.formula or entry.op.attention)):
            return None
        self._claim(Scalar(link.span, f"{entry.op.name}_grad"), "a derived gradient")
        differentiate = derive if entry.op.formula else derive_attention
        return differentiate(entry.op, link.span, entry.names, self.report)

    def _forward_of(self, fields: Fields, name: Scalar) -> Forward | None:
        if not (link := fields.scalar("forward")):
            return None
        if link.text not in self.forwards:
            if self.complete:
                fields.knows(link, "forward", self.forwards, "an op of this library")
            return None
        target = self.forwards[link.text]
        if (back := target.fields.text("backward")) != name.text:
            names = f"names `{brief(back)}`" if back else "names no `backward`"
            message = (
                f"nothing links to `{brief(name.text)}`: it differentiates `{link.text}`, "
                f"but that op ({target.name.span}) {names}"
            )
            self.report.error(
                link.span, "one-way-link", message, f"give it `backward: {brief(name.text)}`"
            )
            return replace(target, op=None)
        return target

    def _check_backward_link(self, op: Forward, link: Scalar) -> None:
        if link.text not in self.backwards:
            if self.complete:
                op.fields.knows(link, "backward", self.backwards, "a `backward_op` of this library")
            return
        fields, name = self.backwards[link.text]
        target = fields.text("forward")
        if target != op.name.text and target in self.forwards:
            message = (
                f"`{brief(op.name.text)}` names `{link.text}`, "
                f"but that entry ({name.span}) differentiates `{target}`"
            )
            self.report.error(link.span, "one-way-link", message)
