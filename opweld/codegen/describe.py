"""Print the IR for a reader: a library as a list, and an op as the YAML that declares it."""

from __future__ import annotations

from typing import Any

import yaml

from .ir import Library, Op


class _Inline(list[str]):
    """A list that prints on one line."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _Inline, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)
_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
    ),
)


def listing(library: Library) -> str:
    width = max((len(op.name) for op in library.ops), default=0)
    summaries = ((op.name, " ".join(op.doc.partition("\n\n")[0].split())) for op in library.ops)
    return "\n".join(f"{name:{width}}  {summary}".rstrip() for name, summary in summaries)


def declaration(op: Op) -> str:
    """The op's entry, and its gradient's. Reading them back gives the same IR."""
    entries = [_forward_entry(op), _backward_entry(op)]
    stated = [{key: value for key, value in entry.items() if value} for entry in entries if entry]
    return yaml.dump(stated, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _forward_entry(op: Op) -> dict[str, Any]:
    tensors = (*op.inputs, *op.outputs)
    return {
        "op": op.name,
        "doc": op.doc,
        "dtypes": {symbol: _Inline(map(str, choices)) for symbol, choices in op.dtypes},
        "args": {arg.name: arg.type_text for arg in op.args},
        "output": {output.name: output.type_text for output in op.outputs},
        "describe": {each.name: each.doc for each in (*op.args, *op.outputs) if each.doc},
        "optional": _Inline(each.name for each in tensors if each.optional and not each.when),
        "intermediate": _Inline(each.name for each in op.outputs if each.intermediate),
        "keyword_only": _Inline(arg.name for arg in op.args if arg.keyword_only),
        "when": {each.name: each.when.text for each in op.outputs if each.when},
        "let": {name: value.text for name, value in op.lets},
        "require": [rule.text for rule in op.requirements],
        "random": op.random and op.random.text,
        "aliases": {
            **dict.fromkeys(op.aliases, op.name),
            **dict(op.arg_aliases),
            **{alias: value for each in op.attributes for alias, value in each.value_aliases},
        },
        "kernel": op.kernel,
        "reference": op.reference,
        "infer_meta": op.infer_meta,
        "backward": op.gradient and op.gradient.op.name,
    }


def _backward_entry(op: Op) -> dict[str, Any]:
    if not (gradient := op.gradient):
        return {}
    fallbacks = {each.read_without: each.name for each in gradient.op.inputs if each.read_without}
    plain = all(source == f"{name}_grad" for name, source in gradient.sources)
    return {
        "backward_op": gradient.op.name,
        "forward": op.name,
        "saves": _Inline(
            f"{name} or {fallbacks[name]}" if name in fallbacks else name
            for name in gradient.saves
            if name not in fallbacks.values()
        ),
        "grads": _Inline(dict(gradient.sources)) if plain else dict(gradient.sources),
        "kernel": gradient.op.kernel,
        "reference": gradient.op.reference,
    }
