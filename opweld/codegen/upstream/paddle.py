"""Read one entry of Paddle's op files, and check it by itself."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from ..source import ordering
from ..source.diagnostics import Report, brief
from ..source.fields import Fields, within_limits
from ..source.nodes import Mapping, Node, Scalar
from .model import Entry, Signature
from .paddle_signatures import read_args, read_forward, read_output
from .text import MalformedError, Piece, check_identifier, is_identifier

KEYS = (
    "op", "backward_op", "forward", "args", "output", "infer_meta", "kernel", "backward",
    "optional", "intermediate", "inplace", "view", "invoke", "composite", "no_need_buffer",
    "data_transform", "support_dygraph_mode", "support_tensor", "traits", "interfaces",
)  # fmt: skip
_SUBKEYS = {
    "infer_meta": ("func", "param", "spmd_rule", "local_shape", "global_shape"),
    "kernel": ("func", "param", "data_type", "backend", "layout", "force_backend"),
    "data_transform": ("skip_transform", "support_trans_dtype"),
}
_SELECTORS = {"Place": "backend", "DataLayout": "layout", "DataType": "data_type"}
"""An attribute type, to the key of `kernel` that must be given with it."""

_STORAGE = ("dense", "selected_rows", "sparse_coo", "sparse_csr")
_KERNEL = re.compile(r"(?P<name>\w++)\s*+(?:\{(?P<storage>[^{}]*+)\})?[\s,]*+")


def read_entry(node: Node, report: Report) -> Entry | None:
    pairs = node.pairs if isinstance(node, Mapping) else {}
    key = "backward_op" if "backward_op" in pairs else "op"
    name = pairs[key][1] if key in pairs else None
    if not isinstance(node, Mapping) or not isinstance(name, Scalar):
        message = "expected an entry that starts with `op : <name>` or `backward_op : <name>`"
        hint = report.suggest(next(iter(pairs)), ("op", "backward_op")) if pairs else ""
        report.error(node.span, "missing-key", message, hint)
        return None
    check_identifier(name, "an op", report)
    if not within_limits(node, report):
        return Entry(name.text, name.span, node, ())
    fields = Fields(node, f"the entry `{brief(name.text)}`", KEYS, report)
    return _PaddleReader(fields, name).read(is_backward=key == "backward_op")


class _PaddleReader:
    def __init__(self, fields: Fields, name: Scalar) -> None:
        self.fields = fields
        self.report = fields.report
        self.name = name
        self.owner = f"`{brief(name.text)}`"
        self._pairs: dict[str, list[tuple[str, str]]] = {"inplace": [], "view": []}
        self.sections = {key: self._section(key) for key in _SUBKEYS}

    def read(self, is_backward: bool) -> Entry:
        fields, report = self.fields, self.report
        fields.require("args", *(["forward"] if is_backward else []))
        if "output" not in fields.node.pairs:  # It may be null.
            fields.require("output")
        if not any(map(fields.get, ("kernel", "invoke", "composite"))):
            message = f"{self.owner} has no `kernel`, `invoke` or `composite`"
            report.warning(self.name.span, "missing-key", message)
        args, output, forward = map(fields.scalar, ("args", "output", "forward"))
        parameters = read_args(args, report) if args else None
        results = read_output(output, report) if output else ()
        self._check_calls()
        entry = Entry(
            self.name.text,
            self.name.span,
            fields.node,
            (),
            in_python=fields.text("support_dygraph_mode").lower() != "false",
            is_backward=is_backward,
            backward=fields.scalar("backward"),
            forward=read_forward(forward, report) if forward and is_backward else None,
        )
        if parameters is None or results is None:
            return entry
        signature = self._apply_names(Signature(parameters, results))
        self._check_kernel(signature)
        inputs = [tensor.name for tensor in signature.inputs]
        unread = self._names(fields, "no_need_buffer", inputs, "an input")
        pairs = tuple(self._pairs["inplace"])
        return replace(entry, signatures=(signature,), unread=frozenset(unread), inplace=pairs)

    def _section(self, key: str) -> Fields | None:
        node = self.fields.get(key)
        if not isinstance(node, Mapping):
            self.fields.mapping(key)  # Reports any other form.
            return None
        section = Fields(node, f"`{key}` of {self.owner}", _SUBKEYS[key], self.report)
        if "func" in _SUBKEYS[key]:
            section.require("func")
        return section

    def _pieces(self, fields: Fields, key: str) -> list[Piece]:
        """The items of a comma-separated string."""
        try:
            return Piece.of(text).split() if (text := fields.scalar(key)) else []
        except MalformedError as error:
            self.report.error(*error.args)
            return []

    def _knows(self, name: Piece, key: str, known: Collection[str], what: str) -> bool:
        return name.text in known or self.fields.knows(
            name.scalar, key, known, f"{what} of {self.owner}"
        )

    def _names(self, fields: Fields, key: str, known: Collection[str], what: str) -> set[str]:
        return {n.text for n in self._pieces(fields, key) if self._knows(n, key, known, what)}

    def _apply_names(self, signature: Signature) -> Signature:
        """Check the keys that list tensors, and mark the optional and the intermediate ones."""
        inputs = [tensor.name for tensor in signature.inputs]
        outputs = [result.name for result in signature.results]
        optional = self._names(
            self.fields, "optional", inputs + outputs, "a tensor input or output"
        )
        hidden = self._names(self.fields, "intermediate", outputs, "an output")
        places = [(result.name, result.span) for result in signature.results]
        ordering.check_intermediates(places, hidden, self.report)
        if transform := self.sections["data_transform"]:
            for key in _SUBKEYS["data_transform"]:
                self._names(transform, key, inputs, "an input")
        for key in ("inplace", "view"):
            for pair in self._pieces(self.fields, key):
                self._check_pair(pair, key, inputs, outputs)
        attributes = [attribute.name for attribute in signature.attributes]
        for name in self.fields.scalars("support_tensor"):
            self.fields.knows(name, "support_tensor", attributes, f"an attribute of {self.owner}")
        return Signature(
            tuple(replace(p, optional=p.name in optional) for p in signature.parameters),
            tuple(
                replace(
                    result, optional=result.name in optional, intermediate=result.name in hidden
                )
                for result in signature.results
            ),
        )

    def _check_pair(self, pair: Piece, key: str, inputs: list[str], outputs: list[str]) -> None:
        bare = pair.cut(1, -1) if pair.text.startswith("(") else pair
        source, target = bare.partition("->")
        if target is None:
            message = f"expected `(input -> output)` in `{key}`, found `{brief(pair.text)}`"
            self.report.error(pair.span, "syntax", message)
        elif self._knows(source, key, inputs, "an input") & self._knows(
            target, key, outputs, "an output"
        ):
            self._pairs[key].append((source.text, target.text))

    def _check_calls(self) -> None:
        try:
            for key in ("invoke", "composite"):
                if text := self.fields.scalar(key):
                    Piece.of(text).parenthesised("a call such as `scale(x, 2.0f)`")
            if (kernel := self.sections["kernel"]) and (text := kernel.scalar("func")):
                self._check_kernel_names(Piece.of(text))
        except MalformedError as error:
            self.report.error(*error.args)

    def _check_kernel_names(self, rest: Piece) -> None:
        rest.split()  # Finds an unclosed brace.
        while rest.text:
            if not (match := _KERNEL.match(rest.text)):
                rest.reject("a kernel such as `relu` or `relu {dense -> dense}`")
            storage = rest.group(match, "storage")
            for word in re.finditer(r"\w+", storage.text):
                if word[0] not in _STORAGE:
                    storage.cut(*word.span()).known_type(_STORAGE, self.report)
            rest = rest.cut(match.end())

    def _check_kernel(self, signature: Signature) -> None:
        names = [parameter.name for parameter in signature.parameters]
        for section in filter(None, (self.sections["kernel"], self.sections["infer_meta"])):
            # Anything that is not an argument is pasted into C++ as a literal.
            for item in section.scalars("param"):
                if is_identifier(item.text) and item.text not in (*names, "true", "false"):
                    name = brief(item.text)
                    message = f"`param` names `{name}`, which is not an argument of {self.owner}"
                    hint = self.report.suggest(item.text, names)
                    self.report.warning(item.span, "unknown-name", message, hint)
        if not (kernel := self.sections["kernel"]):
            return
        for type_name, key in _SELECTORS.items():
            for piece in self._pieces(kernel, key):
                self._check_selector(piece, key, type_name, signature)
            selector = next((p for p in signature.attributes if p.type_name == type_name), None)
            if selector and not kernel.get(key):
                message = f"`{brief(selector.name)}` is a {type_name}, so `kernel` needs `{key}`"
                self.report.warning(selector.span, "missing-key", message)
        type_names = {parameter.type_name for parameter in signature.parameters}
        if not signature.inputs and not {"Place", "DataType"} <= type_names:
            message = f"{self.owner} has no tensor input, so it needs a Place and a DataType"
            self.report.warning(self.name.span, "signature", message)

    def _check_selector(self, piece: Piece, key: str, type_name: str, signature: Signature) -> None:
        """`x`, `dtype > x`, `complex(x)`, or a constant such as `DataType::FLOAT32`."""
        attributes = [
            attribute.name for attribute in signature.attributes if attribute.type_name == type_name
        ]
        first, second = piece.partition(">")
        if second:
            self._knows(first, key, attributes, f"a {type_name} attribute")
        name = second or first
        if name.text.startswith("complex(") and name.text.endswith(")"):
            name = name.cut(len("complex("), -1)
        if "::" not in name.text:
            self._knows(
                name, key, [parameter.name for parameter in signature.parameters], "an argument"
            )
