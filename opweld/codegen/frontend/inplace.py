"""Read `inplace`, which maps an input to the output that is written into it."""

from __future__ import annotations

from ..ir.ops import Op, Tensor
from ..source.fields import Fields


def read_inplace(op: Op, fields: Fields) -> tuple[tuple[str, str], ...]:
    inputs, outputs = ({tensor.name: tensor for tensor in of} for of in (op.inputs, op.outputs))
    pairs: dict[str, str] = {}
    for source, result in fields.scalar_mapping("inplace"):
        is_input = fields.knows(source, "inplace", inputs, f"a tensor input of `{op.name}`")
        if not (fields.knows(result, "inplace", outputs, f"an output of `{op.name}`") and is_input):
            continue
        if result.text in pairs.values():
            message = f"`inplace` writes `{result.text}` into two inputs"
            fields.report.error(result.span, "duplicate-name", message)
        elif fault := _fault(inputs[source.text], outputs[result.text]):
            message = f"`{result.text}` cannot be written into `{source.text}`: {fault}"
            fields.report.error(result.span, "wrong-type", message)
        else:
            pairs[source.text] = result.text
    return tuple(pairs.items())


def _fault(target: Tensor, output: Tensor) -> str:
    is_open = output.shape_text == "[...]" and output.is_list == target.is_list
    presence = f"present({target.name})" if target.optional else ""
    if any(dim.broadcast for dim in target.dims):
        return "that input may broadcast"
    if output.type_text != target.type_text and not is_open:
        return f"it is {output.type_text}, and the input is {target.type_text}"
    if output.optional != target.optional or str(output.when or "") != presence:
        return "it must exist exactly when the input does"
    if output.intermediate:
        return "it is an intermediate"
    return "it has a `layout`, but must keep the input's" if output.layout else ""
