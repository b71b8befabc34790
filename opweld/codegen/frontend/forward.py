"""Read and check one `op:` entry."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ..ir.ops import Attribute, Dim, DType, Expr, Op, Tensor
from ..source import ordering
from ..source.diagnostics import brief
from ..source.fields import Fields
from ..source.names import Namespace, camel_case, check_name
from ..source.nodes import Scalar
from ..source.syntax import parse
from . import expressions, keys
from .aliases import read_aliases
from .attributes import is_attribute, read_attribute
from .expressions import Kind, Symbol
from .independence import read_independent
from .inplace import read_inplace
from .kernels import function_path, read_kernel, read_layouts
from .lists import check_lists
from .requirements import read_requirements
from .tensors import TensorSyntax, parse_tensor, read_dtype
from .values import read_typical, with_values


@dataclass(frozen=True)
class Forward:
    """A forward entry. Its names are known even if it has faults, to check its gradient's."""

    fields: Fields
    name: Scalar
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    names: Namespace
    scope: Mapping[str, Symbol]
    op: Op | None


def read_forward(fields: Fields, name: Scalar) -> Forward:
    return _Reader(fields, name).read()


def require_keys(fields: Fields, table: Mapping[str, keys.Key]) -> None:
    """Report the keys that an entry lacks, and those that its kind of body rules out."""
    body = next((key for key in keys.OTHER_BODIES if key in table and fields.get(key)), None)
    replaced = keys.FUNCTION_BODY if body else ()
    fields.require(*(key for key in keys.required(table) if key not in replaced))
    faults = dict.fromkeys(keys.OTHER_BODIES.get(body or "", ()), f"cannot go with `{body}`")
    if body != "compute":
        faults["absent"] = "needs `compute`"
    for name, fault in faults.items():
        if name in table and fields.get(name):
            span = fields.node.pairs[name][0].span
            fields.report.error(span, "wrong-form", f"`{name}` {fault}", "remove it")


def read_flops(fields: Fields, scope: Mapping[str, Symbol]) -> Expr | None:
    text = fields.scalar("flops")
    checked = text and expressions.read(text, scope, ("int",), fields.report)
    return checked[0] if checked else None


def _drops(fields: Fields) -> bool:
    is_attended = "dropout" in getattr(fields.get("attention"), "pairs", ())
    return is_attended or bool(re.search(r"\bdropout\s*\(", fields.text("compute")))


class _Reader:
    def __init__(self, fields: Fields, name: Scalar) -> None:
        self.fields = fields
        self.report = fields.report
        self.name = name
        self.names = Namespace(self.report)
        self.scope: dict[str, Symbol] = {}
        self.reserved = [
            *(("generator", "rng") if fields.get("random") or _drops(fields) else ()),
            *(("needs",) if fields.get("backward") else ()),
            f"{camel_case(name.text)}Params",
            f"{camel_case(name.text)}GradParams",
            f"{camel_case(fields.text('backward'))}Params",
        ]
        self.errors_before = self.report.errors
        self.defaulted: set[str] = set()
        """The dtype symbols whose first choice is another symbol, which they have if unbound."""

    def read(self) -> Forward:
        fields, owner = self.fields, f"`{brief(self.name.text)}`"
        require_keys(fields, keys.FORWARD)
        args = self._declarations("args", "an argument")
        outputs = self._declarations("output", "an output")
        inputs = [name for name, (_, text) in args.items() if not is_attribute(text)]
        everything = [*args, *outputs]
        optional = fields.names("optional", everything, f"an argument or output of {owner}")
        hidden = fields.names("intermediate", outputs, f"an output of {owner}")
        self._check_output_order(outputs, hidden)
        keyword_only = fields.names("keyword_only", args, f"an argument of {owner}")
        docs = self._by_name("describe", everything, f"an argument or output of {owner}")
        whens = self._by_name("when", outputs, f"an output of {owner}")

        attributes = self._attributes({n: d for n, d in args.items() if n not in inputs}, optional)
        for name in inputs:
            self.scope[name] = Symbol("tensor", (name,) if name in optional else ())
        syntax = {name: parse_tensor(args[name][1], self.report) for name in inputs}
        dtypes = self._dtypes(syntax, optional)
        self._bind_dimensions(syntax, optional)
        lets = self._lets()

        declared: dict[str, Tensor | Attribute | None] = dict(attributes)
        for name in inputs:
            declared[name] = self._tensor(args[name][0], syntax[name], name in optional, None)
        for source, result in fields.scalar_mapping("inplace"):
            if source.text in optional and source.text in inputs:
                whens.setdefault(result.text, Scalar(result.span, f"present({source.text})"))
        for name, (key, text) in outputs.items():
            when = self._condition(whens[name]) if name in whens else None
            declared[name] = self._tensor(
                key, parse_tensor(text, self.report), name in optional, when
            )
        requirements = tuple(read_requirements(fields, self.scope))
        random = self._random(attributes)
        kernel = read_kernel(fields, attributes.values())
        reference, infer_meta = (function_path(fields, key) for key in ("reference", "infer_meta"))
        layouts = read_layouts(fields, outputs, f"an output of {owner}")

        marked = [
            replace(
                argument,
                doc=docs[name].text.strip() if name in docs else "",
                keyword_only=name in keyword_only,
            )
            for name in everything
            if (argument := declared[name])
        ]
        op = Op(
            self.name.text,
            self.name.span,
            fields.text("doc"),
            dtypes,
            tuple(arg for arg in marked if arg.name in args),
            tuple(
                replace(
                    output, intermediate=output.name in hidden, layout=layouts.get(output.name, ())
                )
                for output in marked
                if isinstance(output, Tensor) and output.name in outputs
            ),
            lets,
            requirements,
            random,
            kernel,
            reference,
            infer_meta,
            composite=function_path(fields, "composite"),
            flops=read_flops(fields, self.scope),
            autocast=self._choice("autocast", "lower", "keep"),
            returns=self._choice("returns", "present", "all"),
        )
        if len(marked) == len(everything) and args and outputs:
            self._check_signature(op)
            op = with_values(read_aliases(op, fields, self.names), fields, self.scope)
            op = replace(op, independent=read_independent(op, fields, self.scope))
            op = replace(op, inplace=read_inplace(op, fields))
            op = replace(op, typical=tuple(read_typical(fields, self.scope)))
            check_lists(op, fields)
        clean = self.report.errors == self.errors_before
        # An argument whose type cannot be read may have been meant as a tensor.
        tensors = tuple(name for name in args if not attributes.get(name))
        return Forward(
            fields,
            self.name,
            tensors,
            tuple(outputs),
            self.names,
            self.scope,
            op if clean else None,
        )

    def _choice(self, key: str, default: str, other: str) -> str:
        if chosen := self.fields.scalar(key):
            self.fields.knows(chosen, key, (default, other), f"`{default}` or `{other}`")
        return chosen.text if chosen else default

    def _check_output_order(
        self, outputs: Mapping[str, tuple[Scalar, Scalar]], hidden: Collection[str]
    ) -> None:
        places = [(name, key.span) for name, (key, _) in outputs.items()]
        ordering.check_intermediates(places, hidden, self.report)

    def _declare(self, name: Scalar, what: str) -> None:
        if check_name(name, what, self.report, self.reserved):
            self.names.claim(name.text, what, name.span)

    def _declarations(self, key: str, what: str) -> dict[str, tuple[Scalar, Scalar]]:
        errors = self.report.errors
        found = {name.text: (name, text) for name, text in self.fields.scalar_mapping(key)}
        if not found and (node := self.fields.get(key)) and errors == self.report.errors:
            self.report.error(node.span, "missing-key", f"`{key}` is empty; expected {what}")
        for name, _ in found.values():
            self._declare(name, what)
        return found

    def _by_name(self, key: str, known: Collection[str], what: str) -> dict[str, Scalar]:
        pairs = self.fields.scalar_mapping(key)
        return {
            name.text: value for name, value in pairs if self.fields.knows(name, key, known, what)
        }

    def _attributes(
        self, declarations: Mapping[str, tuple[Scalar, Scalar]], optional: Mapping[str, Scalar]
    ) -> dict[str, Attribute | None]:
        attributes = {}
        for name, (key, text) in declarations.items():
            attributes[name] = attribute = read_attribute(key, text, self.report)
            if attribute and name in optional:
                message = f"`optional` names the attribute `{name}`; expected a tensor"
                self.report.error(optional[name].span, "wrong-type", message, "write `= null`")
            if attribute and attribute.kind == "group" and not self.fields.get("composite"):
                message = f"`{name}` is a group, which only a `composite` can take"
                self.report.error(text.span, "wrong-type", message)
            self.scope[name] = symbol_of(attribute) if attribute else Symbol("unknown")
        return attributes

    def _dtypes(
        self, inputs: Mapping[str, TensorSyntax | None], optional: Collection[str]
    ) -> tuple[tuple[str, tuple[DType, ...]], ...]:
        rules = []
        for name, node in self.fields.mapping("dtypes"):
            self._declare(name, "a dtype symbol")
            binders = [
                tensor
                for tensor, syntax in inputs.items()
                if syntax is None or ast.unparse(syntax.dtype) == name.text
            ]
            needs = tuple(binders) if all(binder in optional for binder in binders) else ()
            items = self.fields.as_scalars(node, name.text)
            if not binders:
                message = f"the dtype symbol `{brief(name.text)}` is unbound: no input has it"
                self.report.error(name.span, "unbound-name", message)
            if not items:
                self.report.error(name.span, "wrong-form", f"`{brief(name.text)}` lists no dtypes")
            parsed = filter(None, (parse(item, "a dtype", self.report) for item in items))
            choices = [
                read_dtype(choice, choice.tree, self.scope, self.report) for choice in parsed
            ]
            for choice in filter(None, choices):
                self._check_dtype_is_bound(
                    choice, name, frozenset(needs if len(needs) == 1 else ())
                )
            if choices and (first := choices[0]) and not first.literal:
                self.defaulted |= set() if self.scope[first.name].needs else {name.text}
            rules.append((name.text, tuple(filter(None, choices))))
            self.scope[name.text] = Symbol("dtype", needs)
        return tuple(rules)

    def _check_dtype_is_bound(self, dtype: DType, user: Scalar, present: frozenset[str]) -> None:
        needs = () if dtype.literal else self.scope[dtype.name].needs
        if needs and present.isdisjoint(needs):
            message = (
                f"`{brief(user.text)}` uses `{dtype.name}`, "
                f"which has no value when `{needs[0]}` is absent"
            )
            self.report.error(user.span, "maybe-absent", message)

    def _bind_dimensions(
        self, inputs: Mapping[str, TensorSyntax | None], optional: Collection[str]
    ) -> None:
        """The first bare use of a symbol binds it.

        Required inputs go before optional ones, and single tensors before lists.
        """
        lists = [name for name, syntax in inputs.items() if syntax and syntax.is_list]
        taken = {*self.scope, *(name.text for name, _ in self.fields.mapping("let"))}
        for tensor in sorted(inputs, key=lambda name: (name in optional, name in lists)):
            if not (syntax := inputs[tensor]):
                # Its dimensions are anyone's guess: do not report their later uses as well.
                text = next(
                    v.text for k, v in self.fields.scalar_mapping("args") if k.text == tensor
                )
                for word in re.findall(r"\w+", text):
                    self.scope.setdefault(word, Symbol("unknown"))
                continue
            for position, node, variadic in syntax.bare_symbols():
                known = self.scope.get(node.id)
                if node.id in taken or (known and (not known.needs or tensor in known.needs)):
                    continue
                syntax.binds.add(position)
                if known:
                    self.scope[node.id] = replace(known, needs=(*known.needs, tensor))
                else:
                    self._declare(Scalar(syntax.parsed.span(node), node.id), "a dimension")
                    needs = (tensor,) if tensor in optional else ()
                    self.scope[node.id] = Symbol("shape" if variadic else "int", needs)

    def _lets(self) -> tuple[tuple[str, Expr], ...]:
        lets = []
        for name, text in self.fields.scalar_mapping("let"):
            self._declare(name, "a `let`")
            checked = self._expression(text, ("int", "shape", "bool"))
            self.scope.setdefault(name.text, Symbol(checked[1] if checked else "unknown"))
            if checked:
                lets.append((name.text, checked[0]))
        return tuple(lets)

    def _tensor(
        self, name: Scalar, syntax: TensorSyntax | None, optional: bool, when: Expr | None
    ) -> Tensor | None:
        if syntax is None:
            return None
        is_input = name.text in self.scope
        present = expressions.implied(when.tree) if when else frozenset([name.text])
        dtype = read_dtype(syntax.parsed, syntax.dtype, self.scope, self.report)
        if syntax.is_open and not is_input and self.fields.get("infer_meta"):
            dims: tuple[Dim, ...] = (Dim(Expr("...", syntax.dims[0][0])),)
        else:
            dims = syntax.resolve_dims(self.scope, present, self.report)
        if not is_input and any(dim.broadcast for dim in dims):
            message = f"the output `{brief(name.text)}` cannot broadcast: `~` is for inputs"
            self.report.error(syntax.parsed.scalar.span, "wrong-type", message)
        if dtype is None:
            return None
        if is_input or dtype.name not in self.defaulted:
            self._check_dtype_is_bound(dtype, name, present)
        tensor = Tensor(name.text, dtype, dims, name.span, is_list=syntax.is_list)
        return replace(tensor, optional=optional or bool(when), when=when)

    def _expression(self, text: Scalar, kinds: tuple[Kind, ...]) -> tuple[Expr, Kind] | None:
        return expressions.read(text, self.scope, kinds, self.report)

    def _condition(self, text: Scalar) -> Expr | None:
        checked = self._expression(text, ("bool",))
        return checked[0] if checked else None

    def _random(self, attributes: Collection[str]) -> Expr | None:
        if not (text := self.fields.scalar("random")):
            return None
        random = self._condition(text)
        if random and (others := sorted(random.names.difference(attributes))):
            message = f"`random` reads `{others[0]}`; it can depend only on attributes"
            self.report.error(text.span, "wrong-type", message)
        return random

    def _check_signature(self, op: Op) -> None:
        if all(tensor.optional for tensor in op.inputs):
            message = f"`{op.name}` needs a required tensor input, to tell its framework and device"
            self.report.error(op.span, "signature", message)
        written = {result.text for _, result in self.fields.scalar_mapping("inplace")}
        if all(output.optional and output.name not in written for output in op.public_outputs):
            message = f"`{op.name}` needs an output that is neither optional nor intermediate"
            self.report.error(op.span, "signature", message)
        defaulted = None
        for arg in op.args:
            if arg.keyword_only:
                continue
            if isinstance(arg, Attribute) and arg.has_default:
                defaulted = arg
            elif defaulted and not arg.optional:
                message = f"`{arg.name}` has no default, but follows `{defaulted.name}`, which has"
                hint = "move it, give it a default, or list it under `keyword_only`"
                self.report.error(arg.span, "signature", message, hint)


def symbol_of(attribute: Attribute) -> Symbol:
    kind: Kind = "str" if attribute.kind == "enum" else attribute.kind
    if attribute.is_list:
        kind = "shape" if kind == "int" else "list"
    return Symbol(kind, (attribute.name,) if attribute.optional else (), attribute.choices)
