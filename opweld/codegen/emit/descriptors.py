"""The expressions that describe an op, and its parameter struct, to the runtime."""

from __future__ import annotations

from collections.abc import Iterable

from ..frontend.independence import Group as Symbols
from ..frontend.independence import independent_groups, place_in
from ..ir.ops import Attribute, DType, Expr, Gradient, Op, Tensor, Value
from ..source.names import cpp_name
from .checks import structural_attributes
from .python_code import Code, Group, call, expression, keyword, literal, tuple_of
from .signatures import outputs_class
from .structs import CppStruct


def op_descriptor(op: Op, forward: Op, library: str) -> Code:
    gradient = op.gradient
    fields: dict[str, Code | None] = {
        "name": literal(op.name),
        "aliases": literal(op.aliases or None),
        "library": literal(library),
        "package": "__package__",
        "inputs": _table((tensor.name, _dtype(tensor.dtype)) for tensor in op.inputs),
        "optional": _names(
            tensor for tensor in (*op.inputs, *op.outputs) if tensor.optional and not tensor.when
        ),
        "conditional": _names(output for output in op.outputs if output.when),
        "shape_only": _mapping(
            (tensor.name, tensor.read_without) for tensor in op.inputs if tensor.shape_only
        ),
        "attributes": _table(
            (attribute.name, _attribute_type(attribute)) for attribute in op.attributes
        ),
        "structural": literal(structural_attributes(forward) or None),
        "outputs": f"_outputs.{outputs_class(op)}",
        "intermediate": _names(output for output in op.outputs if output.intermediate),
        "inplace": _mapping(op.inplace),
        "constant": literal(_constant(op) or None),
        "lists": literal(op.lists or None),
        "positionwise": "True" if op.lists and op.formula else None,
        "dtypes": _table((name, tuple_of(map(_dtype, choices))) for name, choices in op.dtypes),
        "shapes": None if op.composite else _shapes(op, forward),
        "independent": _independent(op, forward),
        "random": "True" if op.random else None,
        "returns_all": "True" if op.returns == "all" else None,
        "autocast": None if op.autocast == "lower" else literal(op.autocast),
        "layouts": _mapping((output.name, output.layout) for output in op.outputs if output.layout),
        "check_attributes": f"_attributes.{forward.name}",
        "infer_meta": f"_infer_meta.{op.name}",
        **_body(op),
        "gradient_of": _mapping(
            (output.name, output.gradient_of) for output in op.outputs if output.gradient_of
        ),
        "gradient": None
        if gradient is None
        else call(
            "Gradient",
            f"op={gradient.op.name}",
            keyword("saves", literal(gradient.saves)),
            keyword("sources", _mapping(_sources(gradient)) or "{}"),
        ),
    }
    given = [keyword(name, value) for name, value in fields.items() if value and value != "None"]
    kind = "ListOp" if op.lists else "Composite" if op.composite else "Op"
    return call(f"{op.name} = {kind}", *given)


def _constant(op: Op) -> tuple[str, ...]:
    formula = op.gradient and op.gradient.op.formula
    if not (op.gradient and formula):
        return ()
    read = {node.value for node in formula.nodes if node.op == "tensor"}
    read |= {source for _, source in op.gradient.sources}
    return tuple(output for _, output in op.inplace if f"{output}_grad" not in read)


def _shapes(op: Op, forward: Op) -> Code | None:
    """A gradient op is declared first, and its forward shares its table."""
    if op.gradient:
        return f"{op.gradient.op.name}.shapes"
    tensors = (*op.inputs, *op.outputs, *forward.outputs)
    return _mapping({tensor.name: tuple(map(str, tensor.dims)) for tensor in tensors}.items())


def _independent(op: Op, forward: Op) -> Code | None:
    if not (groups := independent_groups(forward)):
        return None
    if op.gradient:
        return f"{op.gradient.op.name}.independent"
    tensors = {tensor.name: tensor for tensor in (*op.inputs, *op.outputs, *forward.outputs)}

    def places(group: Symbols) -> Code:
        found = ((name, place_in(tensor, group, forward)) for name, tensor in tensors.items())
        codes = (
            (name, call("Place", *map(literal, at if at[2] else at[:2])))
            for name, at in found
            if at
        )
        return _table(codes) or ""

    return tuple_of(map(places, groups))


def _sources(gradient: Gradient) -> Iterable[tuple[str, Value]]:
    others = {
        output.name: output.unless_like for output in gradient.op.outputs if output.unless_like
    }
    for name, source in gradient.sources:
        yield name, (source, others[source]) if source in others else (source,)


def _body(op: Op) -> dict[str, Code | None]:
    if op.composite:
        return {"body": literal(op.composite)}
    return {
        "struct": f"_params.{op.name}",
        "kernel": literal(op.kernel) if isinstance(op.kernel, str) else _mapping(op.kernel),
        "reference": literal(op.reference),
        "is_formula": "True" if op.formula else None,
        "twin": literal(op.twin or None),
        "flops": _function_of(op.flops) if op.flops else None,
    }


def struct_descriptor(op: Op, struct: CppStruct) -> Code:
    members: list[Code] = [
        call("Member", *map(literal, (member.name, member.cpp_name, member.slot)))
        for member in (*struct.members, *struct.sizes)
    ]
    if struct.random:
        members.append('Member("rng", "rng", "rng")')
    members.append('Member("frame", "frame", "frame")')
    constants = [
        call(
            "Constant",
            *map(
                literal, (constant.name, cpp_name(constant.name), constant.choices or (False, True))
            ),
        )
        for constant in struct.constants
    ]
    return call(
        f"{op.name} = Struct",
        keyword("name", literal(struct.name)),
        keyword("header", literal(f"{op.name}.cuh")),
        keyword("members", tuple_of(members)),
        keyword("constants", tuple_of(constants)),
        "include=_INCLUDE",
    )


def dispatch(op: Op, method: str) -> Code:
    """The one statement of a generated function."""
    args: list[Code] = [
        tuple_of(tensor.name for tensor in group) for group in (op.inputs, op.attributes)
    ]
    if op.random:
        args.append("generator")
    if op.forward:
        args.append("needs=needs")
    return call(f"return _ops.{op.name}.{method}", *args)


def renames(op: Op) -> Code:
    """The decorator that accepts an argument under its other names."""
    return call("@_renames", *(keyword(alias, literal(name)) for alias, name in op.arg_aliases))


def _function_of(value: Expr) -> Code:
    """It takes every argument and symbol by keyword. A symbol that is unbound is None."""
    parameters = "".join(f"{name}=None, " for name in sorted(value.names))
    return f"lambda {parameters}**_: {expression(value)}"


def _dtype(dtype: DType) -> Code:
    return call("DType", literal(dtype.name), *(["acc=True"] if dtype.accumulator else []))


def _attribute_type(attribute: Attribute) -> Code:
    flags = {"is_list": attribute.is_list, "optional": attribute.optional}
    given = (f"{name}=True" for name, is_set in flags.items() if is_set)
    return call("AttributeType", literal(attribute.kind), *given)


def _names(args: Iterable[Tensor | Attribute]) -> Code:
    return literal(tuple(arg.name for arg in args) or None)


def _mapping(pairs: Iterable[tuple[str, Value]]) -> Code | None:
    return _table((key, literal(value)) for key, value in pairs)


def _table(pairs: Iterable[tuple[str, Code]]) -> Code | None:
    items = [f"{literal(key)}: {value}" for key, value in pairs]
    return Group("{", items, "}") if items else None
