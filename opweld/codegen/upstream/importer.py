"""Turn an upstream entry into native ones, marking whatever upstream does not say."""

from __future__ import annotations

import keyword
import re
from dataclasses import dataclass, field
from typing import Any, cast

from ..frontend.keys import FORMAT
from ..frontend.library import load_documents
from ..ir.ops import Attribute, AttributeKind
from ..source.diagnostics import Report, printable
from ..source.marks import MARK
from ..source.nodes import read_bytes
from ..source.printing import Inline, dump_entries
from .defaults import evaluate
from .model import Catalog, Entry, Parameter, Result, Signature

_TENSOR = f"{MARK}[{MARK}]"
_DROPPED_KEYS = {
    "inplace": "the in-place form",
    "view": "sharing an input's storage",
    "invoke": "delegating to another op",
    "composite": "the decomposition",
    "data_transform": "converting inputs before the call",
    "support_tensor": "giving an attribute as a tensor",
}


class NoEquivalentError(Exception):
    """The op cannot be declared natively. Each argument is one reason."""


@dataclass
class Imported:
    forward: dict[str, Any]
    backward: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    """What was left out or changed."""


def import_op(entry: Entry, signature: Signature, catalog: Catalog) -> Imported:
    imported = _Importer(entry, signature, catalog, trial=False).run()
    # With its marks filled by stand-ins, the native reader has the last word on names and order.
    trial = _Importer(entry, signature, catalog, trial=True).run()
    report = Report()
    load_documents([read_bytes(as_file([trial], "trial").encode(), "", report)], report)
    if errors := [each.message for each in report.diagnostics if each.severity == "error"]:
        raise NoEquivalentError(*(re.sub(r" at :\d+:\d+", "", message) for message in errors))
    return imported


def as_file(ops: list[Imported], library: str, forward: bool = True, backward: bool = True) -> str:
    """A native file with the ops' forward entries, their backward entries, or both."""
    blocks = []
    for op in ops:
        if forward:
            comments = "".join(f"# {printable(note)}\n" for note in op.notes)
            blocks.append(comments + dump_entries([op.forward]))
        if backward and op.backward:
            blocks.append(dump_entries([op.backward]))
    body = "\n".join(re.sub(r"(?m)^(?=.)", "  ", block) for block in blocks)
    name = f"library: {library}\n" if forward else ""
    return f"format: {FORMAT}\n{name}ops:{'' if blocks else ' []'}\n{body}"


def _native_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


class _Importer:
    def __init__(self, entry: Entry, signature: Signature, catalog: Catalog, trial: bool) -> None:
        self.entry = entry
        self.signature = signature
        self.catalog = catalog
        self.trial = trial
        self.notes: list[str] = []
        self.obstacles: list[str] = []

    def _mark(self, stand_in: Any, mark: str = MARK) -> Any:
        return stand_in if self.trial else mark

    def run(self) -> Imported:
        entry, signature = self.entry, self.signature
        if entry.name.endswith("_"):
            self.obstacles.append("its trailing `_` marks an op that works in place")
        if not signature.inputs:
            self.obstacles.append("it has no tensor input")
        parameters = [each for each in signature.parameters if each.type.kind != "generator"]
        generators = [each for each in signature.parameters if each not in parameters]
        for each in generators:
            if each.name != "generator" or not each.keyword_only:
                self.notes.append(f"`{each.name}` becomes the keyword-only `generator`")
        tensors: list[Parameter | Result] = [*signature.inputs, *signature.results]
        forward = {
            "op": entry.name,
            "args": {self._name(each.name): self._type(each) for each in parameters},
            "output": self._outputs(),
            "optional": Inline(_native_name(each.name) for each in tensors if each.optional),
            "intermediate": Inline(
                _native_name(r.name) for r in signature.results if r.intermediate
            ),
            "keyword_only": Inline(_native_name(p.name) for p in parameters if p.keyword_only),
            "random": generators and self._mark("true"),
            **self._bodies(),
        }
        if self.obstacles:
            raise NoEquivalentError(*self.obstacles)
        self._note_dropped_keys(entry)
        backward = self._gradient()
        if backward:
            forward["backward"] = backward["backward_op"]
        elif self.catalog.dialect == "OneFlow":
            forward["backward"] = self._mark(None)
            if f"{entry.name}_grad" in self.catalog.named:
                self.notes.append(f"the file has `{entry.name}_grad`, but links no gradients")
        return Imported(forward, backward, self.notes)

    def _bodies(self) -> dict[str, str]:
        return dict.fromkeys(("kernel", "reference"), self._mark("module.function"))

    def _note_dropped_keys(self, entry: Entry) -> None:
        for key, what in _DROPPED_KEYS.items():
            if key in entry.node.pairs:
                self.notes.append(
                    f"`{key}` of `{entry.name}` is left out: {what} has no equivalent"
                )

    def _name(self, name: str) -> str:
        if (native := _native_name(name)) != name:
            self.notes.append(f"`{name}` is a Python keyword, so it is written `{native}`")
        return native

    def _type(self, parameter: Parameter) -> str:
        name, (kind, is_list, or_tensor) = parameter.name, parameter.type
        if kind == "other" or (kind == "tensor" and is_list):
            self.obstacles.append(f"the argument `{name}` is a {parameter.spelling}")
            return ""
        if kind == "tensor":
            return self._mark("float32[1]", _TENSOR)
        if or_tensor:
            self.notes.append(f"`{name}` ({parameter.spelling}) can no longer be a tensor")
        if parameter.repeat:
            self.notes.append(f"`{name}` ({parameter.spelling}) can no longer be a single number")
        # A `Scalar` may be an integer, a float or a flag, and the file does not say which.
        declared = f"{self._mark('float') if kind == 'number' else kind}{'[]' * is_list}"
        if parameter.default is None:
            return declared
        if (default := evaluate(parameter)) is None:
            self.notes.append(
                f"the default of `{name}`, `{parameter.default.text}`, cannot be read"
            )
        elif default.converted:
            self.notes.append(
                f"`{name}` defaults to `{parameter.default.text}`, which C++ converts"
            )
        if default is None or (kind == "number" and self.trial):
            return f"{declared} = {self._mark('null')}"
        spelt_as = cast(AttributeKind, "float" if kind == "number" else kind)
        attribute = Attribute(
            name, spelt_as, parameter.span, has_default=True, default=default.value
        )
        return f"{declared} = {attribute.type_text.partition(' = ')[2]}"

    def _outputs(self) -> Any:
        results = self.signature.results
        tensor = self._mark("float32[1]", _TENSOR)
        taken = [each.name for each in self.signature.parameters]
        unnamed = "result" if "out" in taken else "out"
        if [each.spelling for each in results] == ["TensorTuple"]:
            self.notes.append("it returns a TensorTuple, whose length the file does not give")
            return self._mark({unnamed: tensor})
        if not results:
            self.obstacles.append("it returns nothing")
        for each in results:
            if each.spelling != "Tensor":
                self.obstacles.append(f"the output `{each.name or unnamed}` is a {each.spelling}")
        return {self._name(each.name or unnamed): tensor for each in results}

    def _gradient(self) -> dict[str, Any] | None:
        if not (link := self.entry.backward):
            return None
        head = {"backward_op": link.text, "forward": self.entry.name}
        found = self.catalog.named.get(link.text, [])
        entry = next(
            (e for e in found[::-1] if e.forward and e.forward.name.text == head["forward"]), None
        )
        if entry and (stated := self._stated_gradient(entry)):
            return {**head, **stated, **self._bodies()}
        if entry is None:
            self.notes.append(f"the files given have no `{link.text}` that differentiates it")
        first = _native_name(self.signature.inputs[0].name)
        return {**head, "saves": self._mark(None), "grads": self._mark(first), **self._bodies()}

    def _stated_gradient(self, entry: Entry) -> dict[str, Any] | None:
        assert entry.forward is not None
        stated, real, backward = entry.forward.signature, self.signature, entry.signatures[0]
        # Paddle matches the `forward` string to the op by position.
        inputs = {a.name: b.name for a, b in zip(stated.inputs, real.inputs, strict=False)}
        outputs = {a.name: b for a, b in zip(stated.results, real.results, strict=False)}
        tensors = {**inputs, **{name: each.name for name, each in outputs.items()}}
        differentiated = [each.name.removesuffix("_grad") for each in backward.results]
        if not differentiated or not inputs.keys() >= set(differentiated):
            self.notes.append(f"the outputs of `{entry.name}` are not gradients of the inputs")
            return None
        for each in backward.inputs:
            output = outputs.get(each.name.removesuffix("_grad"))
            if each.name not in tensors and (output is None or output.intermediate):
                self.notes.append(f"`{each.name}` of `{entry.name}` has no equivalent")
        attributes = [each.name for each in stated.attributes]
        for each in backward.attributes:
            if each.name not in attributes:
                self.notes.append(
                    f"`{each.name}` of `{entry.name}` is not in the forward op: left out"
                )
        if entry.backward:
            self.notes.append(f"the second-order gradient `{entry.backward.text}` is left out")
        self._note_dropped_keys(entry)
        read = [each.name for each in backward.inputs if each.name not in entry.unread]
        return {
            "saves": Inline(_native_name(tensors[name]) for name in read if name in tensors),
            "grads": Inline(_native_name(inputs[name]) for name in differentiated),
        }
