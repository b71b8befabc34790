"""The keys of the op language. The reader and the JSON Schema both come from these tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

FORMAT = 1

Form = Literal[
    "format", "entries", "text", "name", "function", "functions", "list", "mapping", "dtypes",
    "grads", "layouts", "conditions", "attention",
]  # fmt: skip


class Key(NamedTuple):
    form: Form
    doc: str
    required: bool = False


FILE = {
    "format": Key("format", "The version of the op language.", required=True),
    "library": Key("name", "The library's name. A file of backward entries leaves it out."),
    "ops": Key("entries", "The entries, each starting with `op` or `backward_op`.", required=True),
}

_DOC = Key("text", "The docstring. Its first paragraph is the summary in `opweld list`.")
_KERNEL = Key(
    "functions",
    "The launch plan: `module.function`, relative to this folder. It takes one `Call`. Or several "
    "by name, the preferred first, which the argument `backend` chooses among. Without it, the op "
    "runs only on a CPU.",
)
_LAYOUT = Key(
    "layouts", "An output's last axes in memory order, outermost first, as in `y: [-2, -3, -1]`."
)
_FLOPS = Key("text", "How many floating-point operations its matrix products take, for profilers.")
_REFERENCE = Key(
    "function",
    "The NumPy implementation: `module.function`, relative to this folder. It is given, by "
    "keyword, whichever of the arguments and `rng` it names.",
    required=True,
)

FORWARD = {
    "op": Key("name", "The op's name, which is also its function's.", required=True),
    "doc": _DOC,
    "dtypes": Key("dtypes", "Each dtype symbol's choices, as in `W: [T, acc(T)]`."),
    "args": Key(
        "mapping",
        "The arguments in call order: tensors such as `x: T[*B, H]`, lists of them such as "
        "`xs: list(T[*S])`, and attributes such as `eps: float = 1e-5`, `axes: int[] = [0]` or "
        "`mode: enum(a, b) = a`.",
        required=True,
    ),
    "output": Key("mapping", "The outputs in order, as in `y: T[*B, H]`.", required=True),
    "describe": Key("mapping", "A line of documentation for an argument or output."),
    "optional": Key("list", "The tensor inputs and outputs that may be absent."),
    "intermediate": Key("list", "Outputs for the gradient, hidden from the public function."),
    "inplace": Key("mapping", "An input, and the output that is written into it."),
    "keyword_only": Key("list", "The arguments that can be given only by keyword."),
    "when": Key("mapping", "An output, and the condition under which it exists."),
    "returns": Key(
        "name",
        "`present`, the default, leaves an absent output out of the result. With `all` it is None.",
    ),
    "let": Key("mapping", "Derived sizes, shapes and conditions, as in `D: H // heads`."),
    "require": Key(
        "conditions",
        "Conditions that a call must meet, as in `0 <= p <= 1`. To word the error, write an item "
        "as a `rule` and what it `means`.",
    ),
    "values": Key(
        "mapping",
        "An input, and the condition that each of its elements meets, as in `target: 0 <= target "
        "< V or target == ignore_index`. Tests and benchmarks draw such values.",
    ),
    "sorted": Key(
        "list", "The inputs whose elements never fall along their last axis. Tests draw them so."
    ),
    "distinct": Key("list", "The integer inputs of which tests draw no element twice."),
    "typical": Key(
        "mapping", "A size or an `int` attribute, and its value by default in `build` and `bench`."
    ),
    "random": Key(
        "text", "The condition on attributes under which the op draws. It adds `generator`."
    ),
    "aliases": Key(
        "mapping", "`old name: target`, for the op, an argument, or an enum `[attribute.]value`."
    ),
    "autocast": Key(
        "name",
        "`lower`, the default, lets PyTorch's autocast lower the inputs' precision. With `keep` it "
        "only makes their dtypes agree.",
    ),
    "kernel": _KERNEL,
    "reference": _REFERENCE,
    "layout": _LAYOUT,
    "independent": Key(
        "list",
        "The sizes and shapes along which results do not depend on each other, so that the op can "
        "be sharded and `vmap` is one call. `A = B` says that two name the same axes.",
    ),
    "flops": _FLOPS,
    "compute": Key(
        "text",
        "A formula on one row, in place of `kernel` and `reference`: lines of `name = value` that "
        "assign every output.",
    ),
    "absent": Key("mapping", "What an absent input reads as in `compute`, if not 0."),
    "attention": Key(
        "attention",
        "Attention over the inputs `query`, `key` and `value`, in place of `kernel` and "
        "`reference`. It adds the argument `backend`.",
    ),
    "composite": Key(
        "function",
        "`module.function` over other ops and `opweld.primitives`, in place of `kernel`, "
        "`reference` and `backward`. It takes every argument by keyword, and `rng` if random.",
    ),
    "infer_meta": Key(
        "function",
        "`module.function` that gives the outputs' `Meta`s, where the rules cannot. It takes "
        "every argument by keyword. Write such an output as `T[...]`.",
    ),
    "backward": Key(
        "name",
        "The `backward_op` that differentiates this op, or `auto` for `compute` and `attention`.",
    ),
    "twin": Key(
        "text",
        "A formula op, a composite, or a `module.function` that computes the same as this "
        "hand-written op. It gives forward-mode and higher derivatives.",
    ),
}

ATTENTION = {
    "score": Key(
        "text",
        "A formula of the scaled product `s`, and of the batch `b`, the head `h`, the query `i` "
        "and the key `j`. It may index any other input.",
    ),
    "mask": Key("text", "The condition on `b`, `h`, `i` and `j` under which a query sees a key."),
    "scale": Key("text", "A formula of sizes and attributes. By default it is 1 / sqrt(D)."),
    "dropout": Key("text", "The rate at which weights are dropped. It adds `generator`."),
}

REQUIREMENT = {
    "rule": Key("text", "The condition.", required=True),
    "means": Key("text", 'The words after "requires" in the error, as in `an even width`.'),
}

BACKWARD = {
    "backward_op": Key("name", "The gradient op's name.", required=True),
    "forward": Key("name", "The op that this entry differentiates.", required=True),
    "doc": _DOC,
    "saves": Key(
        "list",
        "The forward's inputs and outputs whose data the gradient reads. `output or input` saves "
        "the input only when the output is absent.",
    ),
    "grads": Key(
        "grads",
        "The inputs that get a gradient: a list, or a mapping from each to its gradient's name. "
        "`a or b` computes `a` only when `b`, which has the same values, has another dtype.",
        required=True,
    ),
    "kernel": _KERNEL,
    "reference": _REFERENCE,
    "layout": _LAYOUT,
    "flops": _FLOPS,
}

FUNCTION_BODY = ("kernel", "reference")
"""The keys that another kind of body replaces."""

OTHER_BODIES = {
    "compute": (
        *FUNCTION_BODY,
        "infer_meta",
        "layout",
        "composite",
        "attention",
        "independent",
        "twin",
    ),
    "attention": (*FUNCTION_BODY, "infer_meta", "composite", "independent", "twin"),
    "composite": (*FUNCTION_BODY, "layout", "flops", "backward", "independent", "twin"),
}
"""Each other kind of body, to the keys that cannot go with it."""


def required(keys: Mapping[str, Key]) -> list[str]:
    return [name for name, key in keys.items() if key.required]
