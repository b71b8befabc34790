"""Print the IR for a reader: a library as a list, and an op as the YAML that declares it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..frontend.attention import STATISTICS
from ..frontend.backward import default_doc
from ..ir.ops import Library, Op
from ..source.printing import Inline, dump_entries


def listing(library: Library) -> str:
    width = max((len(op.name) for op in library.ops), default=0)
    summaries = ((op.name, " ".join(op.doc.partition("\n\n")[0].split())) for op in library.ops)
    return "\n".join(f"{name:{width}}  {summary}".rstrip() for name, summary in summaries)


def declaration(op: Op) -> str:
    """The op's entry, and its gradient's. Reading them back gives the same IR."""
    return dump_entries([entry for entry in (_forward_entry(op), _backward_entry(op)) if entry])


def _forward_entry(op: Op) -> dict[str, Any]:
    derived = op.formula.saved if op.formula else ()
    if op.attention:
        derived, op = STATISTICS, replace(op, args=op.args[:-1])
    op = replace(op, outputs=tuple(out for out in op.outputs if out.name not in derived))
    tensors = (*op.inputs, *op.outputs)
    return {
        "op": op.name,
        "doc": op.doc,
        "dtypes": {symbol: Inline(map(str, choices)) for symbol, choices in op.dtypes},
        "args": {arg.name: arg.type_text for arg in op.args},
        "output": {output.name: output.type_text for output in op.outputs},
        "describe": {arg.name: arg.doc for arg in (*op.args, *op.outputs) if arg.doc},
        "optional": Inline(
            tensor.name for tensor in tensors if tensor.optional and not tensor.when
        ),
        "intermediate": Inline(output.name for output in op.outputs if output.intermediate),
        "inplace": dict(op.inplace),
        "keyword_only": Inline(arg.name for arg in op.args if arg.keyword_only),
        "when": {output.name: output.when.text for output in op.outputs if output.when},
        "let": {name: value.text for name, value in op.lets},
        "require": [
            {"rule": requirement.rule.text, "means": requirement.means}
            if requirement.means
            else requirement.rule.text
            for requirement in op.requirements
        ],
        "values": {tensor.name: tensor.values.text for tensor in op.inputs if tensor.values},
        "sorted": Inline(tensor.name for tensor in op.inputs if tensor.is_sorted),
        "distinct": Inline(tensor.name for tensor in op.inputs if tensor.is_distinct),
        "typical": dict(op.typical),
        "twin": op.twin,
        "independent": Inline(map(" = ".join, op.independent)),
        "random": op.random and op.random.text,
        "aliases": {
            **dict.fromkeys(op.aliases, op.name),
            **dict(op.arg_aliases),
            **_value_aliases(op),
        },
        "returns": "" if op.returns == "present" else op.returns,
        "autocast": "" if op.autocast == "lower" else op.autocast,
        **_body(op),
        "backward": op.gradient
        and ("auto" if _is_derived(op.gradient.op) else op.gradient.op.name),
    }


def _is_derived(gradient: Op) -> bool:
    return bool(gradient.formula or gradient.attention)


def _body(op: Op) -> dict[str, Any]:
    if op.composite:
        return {"composite": op.composite, "infer_meta": op.infer_meta}
    if op.attention:
        kept = {key: _functions(op)[key] for key in ("layout", "flops")}
        return {"attention": dict(op.attention.texts) or {"score": "s"}, **kept}
    if not op.formula:
        return {**_functions(op), "infer_meta": op.infer_meta}
    return {
        "absent": dict(op.formula.absent),
        "compute": f"{op.formula.text}\n",
        "flops": op.flops and op.flops.text,
    }


def _functions(op: Op) -> dict[str, Any]:
    return {
        "kernel": op.kernel if isinstance(op.kernel, str) else dict(op.kernel),
        "reference": op.reference,
        "layout": {output.name: Inline(output.layout) for output in op.outputs if output.layout},
        "flops": op.flops and op.flops.text,
    }


def _value_aliases(op: Op) -> dict[str, str]:
    """A bare value means that value of every enum that has it, unless it names something else."""
    taken = {op.name, *(arg.name for arg in op.args)}
    aliases = {}
    for attribute in op.attributes:
        for pair in attribute.value_aliases:
            alias, value = pair
            sharing = [attribute for attribute in op.attributes if value in attribute.choices]
            bare = value not in taken and all(
                pair in attribute.value_aliases for attribute in sharing
            )
            aliases[alias] = value if bare else f"{attribute.name}.{value}"
    return aliases


def _backward_entry(op: Op) -> dict[str, Any]:
    if not (gradient := op.gradient) or _is_derived(gradient.op):
        return {}
    fallbacks = {
        tensor.read_without: tensor.name for tensor in gradient.op.inputs if tensor.read_without
    }
    others = {
        output.name: output.unless_like for output in gradient.op.outputs if output.unless_like
    }
    sources = {
        name: f"{source} or {others[source]}" if source in others else source
        for name, source in gradient.sources
    }
    plain = all(source == f"{name}_grad" for name, source in sources.items())
    return {
        "backward_op": gradient.op.name,
        "forward": op.name,
        "doc": "" if gradient.op.doc == default_doc(op) else gradient.op.doc,
        "saves": Inline(
            f"{name} or {fallbacks[name]}" if name in fallbacks else name
            for name in gradient.saves
            if name not in fallbacks.values()
        ),
        "grads": Inline(sources) if plain else sources,
        **_functions(gradient.op),
    }
