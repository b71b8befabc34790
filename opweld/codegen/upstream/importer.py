"""Turn an upstream entry into native ones, marking whatever upstream does not say."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from ..frontend.keys import FORMAT
from ..frontend.library import load_documents
from ..ir.ops import Attribute, AttributeKind
from ..source.diagnostics import Report, printable
from ..source.names import camel_case
from ..source.nodes import read_bytes
from ..source.placeholders import PLACEHOLDER
from ..source.printing import Inline, dump_entries
from .defaults import evaluate
from .legacy_aliases import Aliases, choose_aliases, left_out
from .model import Catalog, Entry, Output, Parameter, Signature

_TENSOR = f"{PLACEHOLDER}[{PLACEHOLDER}]"
_DROPPED_KEYS = {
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

    @property
    def name(self) -> str:
        return str(self.forward["op"])

    @property
    def names(self) -> list[str]:
        """The op's, and its gradient's."""
        return [self.name, self.backward["backward_op"]] if self.backward else [self.name]


def import_op(entry: Entry, signature: Signature, catalog: Catalog) -> Imported:
    imported = _Importer(entry, signature, catalog, filled=False).run()
    # The native reader checks the names and their order, on a copy whose placeholders are filled.
    filled = _Importer(entry, signature, catalog, filled=True).run()
    if faults := _faults(filled, {}):
        raise NoEquivalentError(*faults)
    if legacy := catalog.legacy.get(entry.name):
        names = {parameter.name: _native_name(parameter.name) for parameter in signature.parameters}
        aliases, notes = choose_aliases(entry.name, names, legacy, partial(_faults, filled))
        imported.forward["aliases"] = aliases
        imported.notes += notes
    return imported


def _faults(filled: Imported, aliases: Aliases) -> list[str]:
    text = as_file([Imported({**filled.forward, "aliases": aliases}, filled.backward)], "filled")
    report = Report()
    load_documents([read_bytes(text.encode(), "", report)], report)
    errors = (diagnostic for diagnostic in report.diagnostics if diagnostic.severity == "error")
    return [re.sub(r" at :\d+:\d+", "", error.message) for error in errors]


def op_spelling(name: str) -> str:
    """No two ops of a library, or their aliases, may have the same one."""
    return camel_case(name.lower())


def drop_taken_aliases(ops: list[Imported], existing: Iterable[str]) -> None:
    """Leave out each op's alias that clashes with another of `ops`, or with an existing name."""
    names = [*existing, *(name for op in ops for name in op.names)]
    taken = {op_spelling(name): name for name in names}
    for op in ops:
        aliases = op.forward.get("aliases", {})
        for alias in [alias for alias, target in aliases.items() if target == op.name]:
            if other := taken.get(op_spelling(alias)):
                del aliases[alias]
                op.notes.append(left_out(alias, f"the library also has `{other}`"))
            taken.setdefault(op_spelling(alias), alias)


def as_entries(ops: list[Imported], forward: bool = True, backward: bool = True) -> str:
    """A list at no indent of the ops' forward entries, their backward entries, or both."""
    blocks = []
    for op in ops:
        if forward:
            comments = "".join(f"# {printable(note)}\n" for note in op.notes)
            blocks.append(comments + dump_entries([op.forward]))
        if backward and op.backward:
            blocks.append(dump_entries([op.backward]))
    return "\n".join(blocks)


def as_file(ops: list[Imported], library: str, forward: bool = True, backward: bool = True) -> str:
    """A native file that holds those entries."""
    body = re.sub(r"(?m)^(?=.)", "  ", as_entries(ops, forward, backward))
    name = f"library: {library}\n" if forward else ""
    return f"format: {FORMAT}\n{name}ops:{'' if body else ' []'}\n{body}"


def _native_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def _is_list(result: Output) -> bool:
    return result.type_name == "Tensor[]"


class _Importer:
    def __init__(self, entry: Entry, signature: Signature, catalog: Catalog, filled: bool) -> None:
        self.entry = entry
        self.signature = signature
        self.catalog = catalog
        self.filled = filled
        self.notes: list[str] = []
        self.unsupported: list[str] = []

    def _placeholder(self, example: Any, placeholder: str = PLACEHOLDER) -> Any:
        return example if self.filled else placeholder

    def run(self) -> Imported:
        entry, signature = self.entry, self.signature
        if not signature.inputs:
            self.unsupported.append("it has no tensor input")
        parameters = [
            parameter for parameter in signature.parameters if parameter.type.kind != "generator"
        ]
        generators = [
            parameter for parameter in signature.parameters if parameter not in parameters
        ]
        for generator in generators:
            if generator.name != "generator" or not generator.keyword_only:
                self.notes.append(f"`{generator.name}` becomes the keyword-only `generator`")
        outputs = self._outputs()
        inplace = self._inplace(outputs)
        written = inplace.values() if isinstance(inplace, dict) else ()
        results = [r for r in signature.results if _native_name(r.name) not in written]
        tensors: list[Parameter | Output] = [*signature.inputs, *results]
        forward = {
            "op": self._op_name(),
            "args": {self._name(parameter.name): self._type(parameter) for parameter in parameters},
            "output": outputs,
            "optional": Inline(_native_name(tensor.name) for tensor in tensors if tensor.optional),
            "intermediate": Inline(_native_name(r.name) for r in results if r.intermediate),
            "inplace": inplace,
            "keyword_only": Inline(_native_name(p.name) for p in parameters if p.keyword_only),
            "aliases": {},
            "random": generators and self._placeholder("true"),
            **self._bodies(),
            "infer_meta": self._placeholder("module.function"),
        }
        if not self._needs_infer_meta(results):
            del forward["infer_meta"]
        if sum(tensor.type.is_list for tensor in signature.inputs) > 1:
            self.notes.append("its lists must now have one length")
        if self.unsupported:
            raise NoEquivalentError(*self.unsupported)
        self._note_dropped_keys(entry)
        backward = self._gradient()
        if backward:
            forward["backward"] = backward["backward_op"]
        elif self.catalog.dialect == "OneFlow":
            forward["backward"] = self._placeholder(None)
            if f"{entry.name}_grad" in self.catalog.named:
                self.notes.append(f"the file has `{entry.name}_grad`, but links no gradients")
        return Imported(forward, backward, self.notes)

    def _op_name(self) -> str:
        """Names in one library must differ by more than an underscore."""
        name = self.entry.name
        if name.endswith("_") and name[:-1] in self.catalog.named:
            return f"{name}inplace"
        return name

    def _inplace(self, outputs: Any) -> Any:
        """Both dialects end the name of an op that works in place with `_`."""
        entry, inputs = self.entry, {tensor.name: tensor for tensor in self.signature.inputs}
        if not (self.signature.results or self.unsupported):
            self.notes.append("it returns nothing, and the file does not say what it writes to")
            return self._placeholder(None)
        if not (entry.name.endswith("_") and inputs and outputs):
            if entry.inplace:
                self.notes.append(f"its form that works in place is `--op {entry.name}_`")
            return None
        if self._op_name() != entry.name:
            self.notes.append(f"`{entry.name}` is written `{self._op_name()}`")
        if self.catalog.dialect == "OneFlow":
            return {_native_name(next(iter(inputs))): next(iter(outputs))}
        results = {result.name: result for result in self.signature.results}
        pairs = {}
        for source, result in entry.inplace:
            is_alike = inputs[source].type.is_list == _is_list(results[result])
            if is_alike and not results[result].intermediate:
                pairs[_native_name(source)] = _native_name(result)
            else:
                self.notes.append(f"`{result}` is a new tensor, and is not written into `{source}`")
        return pairs

    def _needs_infer_meta(self, results: list[Output]) -> bool:
        """Whether a list is returned whose length no input gives."""
        inputs = self.signature.inputs
        has_length = any(tensor.type.is_list and not tensor.optional for tensor in inputs)
        return any(map(_is_list, results)) and not has_length

    def _tensor(self, is_list: bool) -> str:
        tensor = self._placeholder("float32[1]", _TENSOR)
        return f"list({tensor})" if is_list else str(tensor)

    def _bodies(self) -> dict[str, str]:
        return dict.fromkeys(("kernel", "reference"), self._placeholder("module.function"))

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
        if kind == "other":
            self.unsupported.append(f"the argument `{name}` is a {parameter.type_name}")
            return ""
        if kind == "tensor":
            return self._tensor(is_list)
        if or_tensor:
            self.notes.append(f"`{name}` ({parameter.type_name}) can no longer be a tensor")
        if parameter.repeat:
            self.notes.append(f"`{name}` ({parameter.type_name}) can no longer be a single number")
        # A `Scalar` may be an integer, a float or a flag, and the file does not say which.
        declared = self._placeholder("float") if kind == "number" else kind
        declared += "[]" if is_list else ""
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
        if default is None or (kind == "number" and self.filled):
            return f"{declared} = {self._placeholder('null')}"
        spelt_as = cast(AttributeKind, "float" if kind == "number" else kind)
        attribute = Attribute(
            name, spelt_as, parameter.span, has_default=True, default=default.value
        )
        return f"{declared} = {attribute.type_text.partition(' = ')[2]}"

    def _outputs(self) -> Any:
        results = self.signature.results
        taken = [parameter.name for parameter in self.signature.parameters]
        unnamed = "result" if "out" in taken else "out"
        if [result.type_name for result in results] == ["TensorTuple"]:
            self.notes.append("it returns a TensorTuple, whose length the file does not give")
            return self._placeholder({unnamed: self._tensor(False)})
        if not results and any(tensor.type.is_list for tensor in self.signature.inputs):
            return self._placeholder({unnamed: self._tensor(False)})
        if not results:
            self.unsupported.append("it returns nothing")
        for result in results:
            if result.type_name not in ("Tensor", "Tensor[]"):
                self.unsupported.append(
                    f"the output `{result.name or unnamed}` is a {result.type_name}"
                )
        return {self._name(r.name or unnamed): self._tensor(_is_list(r)) for r in results}

    def _gradient(self) -> dict[str, Any] | None:
        if not (link := self.entry.backward):
            return None
        name = self._op_name()
        own = link.text if name == self.entry.name else f"{name}_grad"
        head, names = (
            {"backward_op": own, "forward": name},
            (self.entry.name, self.entry.name.rstrip("_")),
        )
        found = self.catalog.named.get(link.text, [])
        entry = next((e for e in found[::-1] if e.forward and e.forward.name.text in names), None)
        if entry and (stated := self._stated_gradient(entry)):
            return {**head, **stated, **self._bodies()}
        if entry is None:
            self.notes.append(f"the files given have no `{link.text}` that differentiates it")
        first = _native_name(self.signature.inputs[0].name)
        return {
            **head,
            "saves": self._placeholder(None),
            "grads": self._placeholder(first),
            **self._bodies(),
        }

    def _stated_gradient(self, entry: Entry) -> dict[str, Any] | None:
        assert entry.forward is not None
        stated, real, backward = entry.forward.signature, self.signature, entry.signatures[0]
        # Paddle matches the `forward` string to the op by position.
        inputs = {a.name: b.name for a, b in zip(stated.inputs, real.inputs, strict=False)}
        outputs = {a.name: b for a, b in zip(stated.results, real.results, strict=False)}
        tensors = {**inputs, **{name: output.name for name, output in outputs.items()}}
        differentiated = [result.name.removesuffix("_grad") for result in backward.results]
        if not differentiated or not inputs.keys() >= set(differentiated):
            self.notes.append(f"the outputs of `{entry.name}` are not gradients of the inputs")
            return None
        for tensor in backward.inputs:
            output = outputs.get(tensor.name.removesuffix("_grad"))
            if tensor.name not in tensors and (output is None or output.intermediate):
                self.notes.append(f"`{tensor.name}` of `{entry.name}` has no equivalent")
        attributes = [attribute.name for attribute in stated.attributes]
        for attribute in backward.attributes:
            if attribute.name not in attributes:
                self.notes.append(
                    f"`{attribute.name}` of `{entry.name}` is not in the forward op: left out"
                )
        if entry.backward:
            self.notes.append(f"the second-order gradient `{entry.backward.text}` is left out")
        self._note_dropped_keys(entry)
        read = [tensor.name for tensor in backward.inputs if tensor.name not in entry.unread]
        return {
            "saves": Inline(_native_name(tensors[name]) for name in read if name in tensors),
            "grads": Inline(_native_name(inputs[name]) for name in differentiated),
        }
