"""The Python signatures and docstrings of an op's generated functions."""

from __future__ import annotations

import itertools

from ..ir.ops import Attribute, Op, Tensor
from ..source.names import camel_case
from .python_code import Code, Group, annotation, call, docstring, literal

_GENERATOR_DOC = "The source of randomness. By default, the framework's own."
_REPLAY_DOC = "The `RandomState` that the forward call used, to draw its mask again."
_NEEDS_DOC = "The inputs whose gradients are wanted. By default, all."


def outputs_class(op: Op) -> str:
    return f"{camel_case(op.name)}Outputs"


def defaulted(op: Op) -> set[str]:
    """The arguments that a call may leave out."""
    positional = [arg for arg in op.args if not arg.keyword_only]
    # An optional input defaults to None only where Python allows it to.
    trailing = itertools.takewhile(_has_default, reversed(positional))
    keywords = (arg for arg in op.args if arg.keyword_only and _has_default(arg))
    return {arg.name for arg in (*trailing, *keywords)}


def definition(op: Op, tensor_type: str, returns: str) -> Group:
    """The `def` line."""
    optional = defaulted(op)
    spelt = [(arg, _parameter(arg, tensor_type, arg.name in optional)) for arg in op.args]
    parameters = [text for arg, text in spelt if not arg.keyword_only]
    keywords = [text for arg, text in spelt if arg.keyword_only]
    if op.random:
        keywords.append("generator: GeneratorLike | None = None")
    if op.forward and tensor_type != "Meta":
        keywords.append("needs: Sequence[str] | None = None")
    star = ["*"] if keywords else []
    return call(f"def {op.name}", *parameters, *star, *keywords, tail=f" -> {returns}:")


def attribute_checker(op: Op) -> Group:
    parameters = (f"{attribute.name}: Any" for attribute in op.attributes)
    return call(f"def {op.name}", *parameters, tail=" -> tuple[tuple[Any, ...], bool]:")


def synopsis(op: Op) -> Group:
    """The signature without types, as a reader would write it."""
    parameters = []
    for parameter in map(str, definition(op, "", "").items):
        name, _, rest = parameter.partition(":")
        default = rest.partition(" = ")[2].replace("_math.inf", "inf")
        parameters.append(f"{name}={default}" if default else name)
    results = ", ".join(output.name for output in op.public_outputs)
    return call(op.name, *parameters, tail=f" -> {results}")


def public_result(op: Op) -> str:
    """The public function's return type."""
    outputs = op.public_outputs
    types = ["list[Array]" if output.is_list else "Array" for output in outputs]
    if len(outputs) > 1 and op.returns == "all":
        nullable = (f"{a}{' | None' * b.optional}" for a, b in zip(types, outputs, strict=True))
        return f"tuple[{', '.join(nullable)}]"
    fewest = sum(not output.optional for output in outputs)
    flags = {attribute.name for attribute in op.attributes if attribute.default is False}
    asked = [output.when and output.when.text in flags for output in outputs]
    if fewest == 1 and any(asked) and all(asked[1:]):
        return f"{types[0]} | Any"  # A caller who sets no flag then need not rule out a tuple.
    if fewest == 0 or (fewest < len(outputs) and len({*types}) > 1):
        return "Any"
    counts = range(fewest, len(outputs) + 1)
    return " | ".join(types[0] if n == 1 else f"tuple[{', '.join(types[:n])}]" for n in counts)


def documentation(op: Op, outputs: tuple[Tensor, ...]) -> str:
    args = [_describe(arg) for arg in op.args]
    if op.random:
        args.append(f"generator: {_REPLAY_DOC if op.forward else _GENERATOR_DOC}")
    if op.forward:
        args.append(f"needs: {_NEEDS_DOC}")
    sections = {
        "Args": args,
        "Returns": [_describe(output) for output in outputs],
        "Where": [rule + words for rule, words in rules(op)],
    }
    blocks = [
        "\n    ".join([f"{title}:", *(" ".join(line.split()) for line in lines)])
        for title, lines in sections.items()
        if lines
    ]
    return docstring([op.doc or f"The `{op.name}` op.", *blocks], indent=4)


def rules(op: Op) -> list[tuple[str, str]]:
    """What the symbols stand for and the arguments must satisfy, each with any words to follow."""
    return [
        *((f"{output} is {target}", ", written in place") for target, output in op.inplace),
        *((f"{symbol} in ({', '.join(map(str, choices))})", "") for symbol, choices in op.dtypes),
        *((f"{name} = {value}", "") for name, value in op.lets),
        *(
            (requirement.rule.text, requirement.means and f": {requirement.means}")
            for requirement in op.requirements
        ),
    ]


def notes(arg: Tensor | Attribute) -> str:
    return " ".join([arg.doc, *(f"({trait})" for trait in _traits(arg))])


def _traits(arg: Tensor | Attribute) -> list[str]:
    """Whatever sets an argument or output apart, beyond its type."""
    if isinstance(arg, Attribute):
        return [f"`{alias}` means `{value}`" for alias, value in arg.value_aliases]
    found = [f"only if {arg.when}"] if arg.when else ["optional"] if arg.optional else []
    if arg.values:
        found.append(f"each element has {arg.values}")
    if arg.is_sorted:
        found.append("sorted")
    if arg.intermediate:
        found.append("intermediate")
    if arg.shape_only and not arg.gradient_of:
        proviso = f" if `{arg.read_without}` is given" if arg.read_without else ""
        found.append(f"a `Meta` will do{proviso}")
    return found


def _describe(arg: Tensor | Attribute) -> str:
    return f"{arg.name}: {', '.join([arg.type_text, *_traits(arg)])}. {arg.doc}"


def _has_default(arg: Tensor | Attribute) -> bool:
    return arg.has_default if isinstance(arg, Attribute) else arg.optional


def _parameter(arg: Tensor | Attribute, tensor_type: str, has_default: bool) -> Code:
    default = ""
    if has_default:
        default = f" = {literal(arg.default if isinstance(arg, Attribute) else None)}"
    kind = annotation(arg, tensor_type)
    if isinstance(kind, Group):
        return Group(f"{arg.name}: {kind.head}", kind.items, kind.tail + default)
    return f"{arg.name}: {kind}{default}"
