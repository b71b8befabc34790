"""Check a `backward_op:` entry against its forward op, and lower it to an ordinary op.

The gradient op takes every forward argument (an input that was not saved, by its `Meta` alone),
the saved outputs, and `<output>_grad` for each public output. So the forward's rules hold for it
unchanged, and nothing is restated.
"""

from __future__ import annotations

from dataclasses import replace

from ...runtime.dtype_names import FLOAT_NAMES
from ..ir.ops import Attribute, DType, Gradient, Op, Tensor
from ..source import ordering
from ..source.diagnostics import brief
from ..source.fields import Fields
from ..source.names import check_name
from ..source.nodes import Mapping, Scalar
from . import keys
from .forward import Forward, read_flops, require_keys
from .kernels import function_path, read_kernel, read_layouts


def read_backward(fields: Fields, name: Scalar, forward: Forward | None) -> Gradient | None:
    """The gradient, or None if this entry or its forward op has a fault."""
    errors = fields.report.errors
    require_keys(fields, keys.BACKWARD)
    kernel = read_kernel(fields, forward.op.attributes if forward and forward.op else None)
    reference = function_path(fields, "reference")
    doc = fields.text("doc")
    if forward is None:
        return None
    saves = _read_saves(fields, forward)
    sources, alternatives = _split_alternatives(_read_grads(fields, forward))
    flops = read_flops(fields, forward.scope)
    if (op := forward.op) is None:
        return None

    incoming = incoming_gradients(op)
    if not incoming:
        message = f"`{op.name}` has no floating-point public output to differentiate"
        fields.report.error(name.span, "not-differentiable", message)
    for grad in incoming:
        forward.names.claim(grad.name, "an output's gradient", name.span)
    outputs = _gradient_outputs(fields, forward, op, sources, incoming)
    outputs = _with_alternatives(fields, outputs, incoming, alternatives)
    layouts = read_layouts(
        fields, [output.name for output in outputs], "a gradient that it computes"
    )
    outputs = tuple(replace(output, layout=layouts.get(output.name, ())) for output in outputs)
    if fields.report.errors != errors:
        return None

    lowered = replace(
        lower(op, saves, incoming, outputs),
        name=name.text,
        span=name.span,
        doc=doc or default_doc(op),
        kernel=kernel,
        reference=reference,
        flops=flops,
    )
    return Gradient(lowered, tuple(saves), tuple((k, v.text) for k, v in sources.items()))


def incoming_gradients(op: Op) -> list[Tensor]:
    incoming = [
        replace(output, name=f"{output.name}_grad", doc=f"The gradient of `{output.name}`.")
        for output in op.public_outputs
        if may_be_float(output.dtype, op)
    ]
    if len(incoming) > 1:  # An output that got no gradient arrives absent, not as zeros.
        return [replace(grad, optional=True, when=None) for grad in incoming]
    return incoming


def gradient_output(name: str, inputs: list[Tensor]) -> Tensor:
    """The output that is the gradient of these inputs, which have one type."""
    return replace(
        inputs[0],
        name=name,
        doc=f"The gradient of {' and '.join(f'`{tensor.name}`' for tensor in inputs)}.",
        optional=True,
        keyword_only=False,
        values=None,
        is_sorted=False,
        gradient_of=tuple(tensor.name for tensor in inputs),
    )


def lower(
    op: Op, saves: dict[str, str | None], incoming: list[Tensor], outputs: tuple[Tensor, ...]
) -> Op:
    """The gradient op, but for its name and its body."""
    inputs = [
        replace(
            tensor,
            shape_only=saves.get(tensor.name, "") is not None,
            read_without=saves.get(tensor.name),
        )
        for tensor in op.inputs
    ]
    saved = [replace(output, intermediate=False) for output in op.outputs if output.name in saves]
    args: list[Tensor | Attribute] = [*inputs, *saved, *incoming, *op.attributes]
    return replace(
        op,
        doc=default_doc(op),
        args=tuple(replace(arg, keyword_only=True) for arg in args),
        outputs=outputs,
        infer_meta="",
        aliases=(),
        arg_aliases=(),
        formula=None,
        flops=None,
        inplace=(),
        twin="",
        forward=op.name,
    )


def default_doc(forward: Op) -> str:
    return f"The gradient of `{forward.name}`."


def share(outputs: tuple[Tensor, ...], others: dict[str, str]) -> tuple[Tensor, ...]:
    """Let each gradient in `others` give way to the one it maps to, when that has its dtype."""
    kept = {output.name: output for output in outputs if output.name not in others}
    rare = [
        replace(output, unless_like=others[output.name])
        for output in outputs
        if output.name in others
    ]
    for source in rare:
        if other := kept.get(source.unless_like):
            kept[other.name] = replace(other, gradient_of=other.gradient_of + source.gradient_of)
    return (*kept.values(), *rare)


def _split_alternatives(sources: dict[str, Scalar]) -> tuple[dict[str, Scalar], dict[str, Scalar]]:
    """Read `a or b`. Gives each input's gradient `a`, and the `b` of each `a` that has one."""
    firsts, alternatives = {}, {}
    for name, source in sources.items():
        first, choice, second = source.text.partition(" or ")
        firsts[name] = Scalar(source.at(0, len(first)), first) if choice else source
        if choice:
            alternatives[first] = Scalar(source.at(len(first + choice), len(second)), second)
    return firsts, alternatives


def _with_alternatives(
    fields: Fields,
    outputs: tuple[Tensor, ...],
    incoming: list[Tensor],
    alternatives: dict[str, Scalar],
) -> tuple[Tensor, ...]:
    computed = {output.name: output for output in outputs}
    plain = {
        output.name: output for output in (*outputs, *incoming) if output.name not in alternatives
    }
    for name, other in alternatives.items():
        if not fields.knows(other, "grads", plain, "another gradient, with no `or` of its own"):
            continue
        if name not in computed or computed[name].shape_text != plain[other.text].shape_text:
            message = f"`{brief(name)}` must be a gradient of its own, shaped like `{other.text}`"
            fields.report.error(other.span, "wrong-type", message)
    return share(outputs, {name: other.text for name, other in alternatives.items()})


def _read_saves(fields: Fields, forward: Forward) -> dict[str, str | None]:
    """Each saved tensor, to the output whose absence it makes up for (`output or input`)."""
    saves: dict[str, str | None] = {}
    owner = f"`{brief(forward.name.text)}`"
    tensors = [*forward.inputs, *forward.outputs]
    for item in fields.scalars("saves"):
        first, choice, second = item.text.partition(" or ")
        parts = [Scalar(item.at(0, len(first)), first)]
        if choice:
            parts.append(Scalar(item.at(len(first + choice), len(second)), second))
            fields.knows(parts[0], "saves", forward.outputs, f"an output of {owner}")
            fields.knows(parts[1], "saves", forward.inputs, f"an input of {owner}")
        else:
            fields.knows(parts[0], "saves", tensors, f"an input or output of {owner}")
        for part, instead_of in zip(parts, (None, first), strict=False):
            if part.text in saves:
                message = f"`saves` names `{brief(part.text)}` twice"
                fields.report.error(part.span, "duplicate-name", message)
            saves[part.text] = instead_of
    return saves


def _read_grads(fields: Fields, forward: Forward) -> dict[str, Scalar]:
    """Each differentiated input, to the name of its gradient."""
    errors = fields.report.errors
    if isinstance(fields.get("grads"), Mapping):
        pairs = fields.scalar_mapping("grads")
    else:
        pairs = [(item, Scalar(item.span, f"{item.text}_grad")) for item in fields.scalars("grads")]
    owner = f"`{brief(forward.name.text)}`"
    sources: dict[str, Scalar] = {}
    for tensor, source in pairs:
        if tensor.text in forward.outputs:
            message = f"`grads` names `{tensor.text}`, an output of {owner}; expected an input"
            fields.report.error(tensor.span, "not-differentiable", message)
        elif tensor.text in sources:
            message = f"`grads` names `{tensor.text}` twice"
            fields.report.error(tensor.span, "duplicate-name", message)
        elif fields.knows(tensor, "grads", forward.inputs, f"a tensor input of {owner}"):
            sources[tensor.text] = source
    places = [(tensor.text, tensor.span) for tensor, _ in pairs]
    ordering.check_gradients(places, forward.inputs, fields.report)
    if not pairs and (node := fields.get("grads")) and errors == fields.report.errors:
        fields.report.error(node.span, "missing-key", "`grads` is empty; expected an input")
    return sources


def _gradient_outputs(
    fields: Fields, forward: Forward, op: Op, sources: dict[str, Scalar], incoming: list[Tensor]
) -> tuple[Tensor, ...]:
    """One output for each gradient that is computed, typed like the input that it belongs to."""
    report = fields.report
    passed_through = {grad.name: grad for grad in incoming}
    inputs = {tensor.name: tensor for tensor in op.inputs}
    owners: dict[str, list[Tensor]] = {}
    for name, source in sources.items():
        tensor = inputs[name]
        if not may_be_float(tensor.dtype, op):
            message = f"`grads` names `{name}`, which is {tensor.dtype} and so has no gradient"
            report.error(source.span, "not-differentiable", message)
        twin = passed_through.get(source.text) or next(iter(owners.get(source.text, ())), None)
        if twin and twin.type_text != tensor.type_text:
            message = (
                f"`{source.text}` is {twin.type_text}, so it cannot be the gradient of "
                f"`{name}`, which is {tensor.type_text}"
            )
            alike = twin.shape_text == tensor.shape_text
            hint = f"write `{name}_grad or {source.text}`" if alike else ""
            report.error(source.span, "wrong-type", message, hint)
        if not twin and check_name(source, "a gradient", report, ("generator", "needs", "rng")):
            forward.names.claim(source.text, "a gradient", source.span)
        if source.text not in passed_through:
            owners.setdefault(source.text, []).append(tensor)
    return tuple(gradient_output(name, group) for name, group in owners.items())


def may_be_float(dtype: DType, op: Op) -> bool:
    if dtype.accumulator or dtype.literal:
        return dtype.accumulator or dtype.name in FLOAT_NAMES
    choices = dict(op.dtypes).get(dtype.name)
    return choices is None or any(may_be_float(choice, op) for choice in choices)
