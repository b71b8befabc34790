"""Order an op's rules into the statements that check a call and infer its outputs.

Rules on attributes alone run on every call. The rest are InferMeta, which the runtime runs once
for each plan; an attribute that they read is therefore part of the plan's key.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from ..ir.graph import names_read
from ..ir.lists import at_position, by_position, shared_part
from ..ir.ops import Attribute, Expr, Op, Requirement, Tensor
from . import python_code
from .python_code import Code, Group, call, expression, keyword, literal, tuple_of
from .signatures import outputs_class

_Guarded = tuple[str, Code]
"""A condition, empty if there is none, and the statement that runs under it."""


@dataclass(frozen=True)
class Block:
    guard: str
    statements: tuple[Code, ...]


def attribute_checks(op: Op) -> list[Block]:
    """Cast each attribute to its declared type, then test the rules that read nothing else."""
    steps = [
        (_needs_cast(attribute), _cast(op, attribute))
        for attribute in op.attributes
        if attribute.kind != "group"
    ]
    for requirement in op.requirements:
        if _reads_only_attributes(op, requirement.rule):
            unmet = _conjunction(
                [*_guards(requirement.rule), python_code.negation(requirement.rule)]
            )
            steps.append(
                (unmet, call("raise _rules.unmet", literal(op.name), *_error(op, requirement)))
            )
    return [Block(guard, (statement,)) for guard, statement in steps]


def structural_attributes(op: Op) -> tuple[str, ...]:
    """The attributes that key a plan: all but the plain floats that InferMeta never reads."""
    read = _read_by_infer_meta(op) | names_read(op.attention.scale if op.attention else None)
    return tuple(
        attribute.name
        for attribute in op.attributes
        if attribute.kind != "float"
        or attribute.is_list
        or attribute.optional
        or attribute.name in read
    )


def cast_attributes(op: Op) -> list[Block]:
    """InferMeta's first statements: check the attributes, and rebind those that it reads."""
    if not op.attributes:
        return []
    names = [attribute.name for attribute in op.attributes]
    read = _read_by_infer_meta(op)
    steps = [call(f"{'_values, _ = ' if read else ''}_attributes.{op.name}", *names)]
    rebound = [f"{name} = _values[{i}]" for i, name in enumerate(names) if name in read]
    return [Block("", (*steps, *rebound))]


def open_checker(op: Op, name: str = "") -> Code:
    inputs = (
        f"{tensor.name}={tensor.name}"
        for tensor in op.inputs
        if not (tensor.optional or tensor.when or tensor.is_list)
    )
    return call("with _rules.Checker", literal(name or op.name), *inputs, tail=" as _check:")


def callee(op: Op) -> str:
    """What a gradient's InferMeta calls the forward's: an argument may shadow its own name."""
    shadowed = op.gradient and any(arg.name == op.name for arg in op.gradient.op.args)
    return f"_forward_{op.name}" if shadowed else op.name


def infer_meta(op: Op) -> list[Block]:
    """The body of a forward op's InferMeta, after its attributes are cast."""
    if not any(tensor.is_list for tensor in op.inputs):
        return _blocks([*_input_steps(op, op), ("", _result(op))])
    lists = literal(tuple(tensor.name for tensor in op.inputs if tensor.is_list))
    optional = tuple(tensor.name for tensor in op.inputs if tensor.is_list and tensor.optional)
    passed = (f"{arg.name}={arg.name}" for arg in op.args)
    positions = call(
        "_positions = _check.positions", f"_{op.name}_at", lists, literal(optional), *passed
    )
    return _blocks([*_input_steps(shared_part(op), op), ("", positions), ("", _result(op))])


def position_infer_meta(op: Op) -> tuple[Op, list[Block]]:
    """The function that checks one position of the lists, and gives the outputs that lie there."""
    one = at_position(op)
    listed = [] if op.infer_meta else [output for output in op.outputs if output.is_list]
    items = (f"{literal(output.name)}: {_output(output)}" for output in listed)
    steps = [*_input_steps(one, op), ("", Group("return {", items, "}"))]
    args = tuple(replace(arg, keyword_only=True) for arg in one.args)
    return replace(one, name=f"_{op.name}_at", args=args, random=None), _blocks(steps)


def _input_steps(op: Op, declared: Op) -> list[_Guarded]:
    """Bind the symbols of `op`, which is a view of `declared`, and check its inputs."""
    inputs = sorted(op.inputs, key=lambda tensor: (tensor.optional, tensor.name in declared.lists))
    unbound = by_position(declared) - {symbol for symbol, _ in op.dtypes}
    return [
        *_dtype_steps(op, [tensor for tensor in inputs if tensor.dtype.name not in unbound]),
        *((_if_present(tensor), step) for tensor in inputs for step in _bindings(tensor)),
        *_lets_and_requirements(op),
        *(
            (_if_present(tensor), _shape_check(tensor))
            for tensor in inputs
            if not _only_binds(tensor)
        ),
    ]


def gradient_infer_meta(forward: Op, op: Op) -> list[Block]:
    """A gradient op's InferMeta: run the forward's, and hold the extra inputs to its result."""
    passed = [f"{arg.name}={arg.name}" for arg in forward.args]
    steps: list[_Guarded] = [("", call(f"_forward = {callee(forward)}", *passed))]
    outputs = [output.name for output in forward.outputs]
    for tensor in op.inputs[len(forward.inputs) :]:
        output = tensor.name if tensor.name in outputs else tensor.name.removesuffix("_grad")
        guard = "" if tensor.when else _if_present(tensor)
        steps.append(
            (guard, call("_check.like", *_named(tensor), literal(output), f"_forward.{output}"))
        )
    metas = {output.name: _gradient_meta(forward, output) for output in op.outputs}
    results = [
        f"{output.name}=_rules.unless_like({metas[output.name]}, {metas.get(other, other)})"
        if (other := output.unless_like)
        else f"{output.name}={metas[output.name]}"
        for output in op.outputs
    ]
    steps.append(("", call(f"return _outputs.{outputs_class(op)}", *results)))
    return _blocks(steps)


def _gradient_meta(forward: Op, output: Tensor) -> str:
    like = " or ".join(output.gradient_of)
    if not output.is_list:
        return like
    if output.gradient_of[0] in forward.lists:
        return f"_rules.listed({like})"
    each = next(tensor.name for tensor in forward.inputs if tensor.is_list and not tensor.optional)
    return f"_rules.repeated({like}, {each})"


def _read_by_infer_meta(op: Op) -> set[str]:
    attributes = {attribute.name for attribute in op.attributes}
    if op.infer_meta:
        return attributes
    tensors = (*op.inputs, *op.outputs)
    expressions = [
        *(rule for rule in op.rules if not _reads_only_attributes(op, rule)),
        *(value for _, value in op.lets),
        *(dim.size for tensor in tensors for dim in tensor.dims),
        *(tensor.when for tensor in tensors if tensor.when),
    ]
    dtypes = [
        *(tensor.dtype for tensor in tensors),
        *(choice for _, rule in op.dtypes for choice in rule),
    ]
    read = {rule.name for rule in dtypes if not rule.literal}
    return attributes & read.union(*(expression.names for expression in expressions))


def _blocks(steps: Iterable[_Guarded]) -> list[Block]:
    return [
        Block(guard, tuple(statement for _, statement in group))
        for guard, group in groupby(steps, key=lambda step: step[0])
    ]


def _if_present(arg: Tensor | Attribute) -> str:
    return f"{arg.name} is not None" if arg.optional else ""


def _needs_cast(attribute: Attribute) -> str:
    """A value that plainly has its type is let through, as this runs on every call."""
    name, terms = attribute.name, [_if_present(attribute)]
    if attribute.kind in ("bool", "float") and not attribute.is_list:
        terms.append(f"{name}.__class__ is not _{attribute.kind}")
    elif attribute.kind == "enum" and not attribute.is_list:
        terms.append(
            f"({name}.__class__ is not _str or {name} not in {literal(attribute.choices)})"
        )
    found = " and ".join(filter(None, terms))
    return found[1:-1] if found.startswith("(") else found


def _guards(rule: Expr) -> list[str]:
    """A requirement on an absent argument is not tested."""
    return [" or ".join(f"{name} is not None" for name in group) for group in rule.needs]


def _conjunction(terms: list[str]) -> str:
    bracket = len(terms) > 1
    return " and ".join(
        f"({term})" if bracket and " or " in term and not term.startswith("not (") else term
        for term in terms
    )


def _named(tensor: Tensor) -> tuple[Code, Code]:
    return literal(tensor.name), tensor.name


def _reads_only_attributes(op: Op, rule: Expr) -> bool:
    return rule.names <= {attribute.name for attribute in op.attributes}


def _error(op: Op, requirement: Requirement) -> list[Code]:
    """What an error says is required, and the values that it shows.

    Those are the arguments behind the rule. An error that quotes the rule has its symbols too, less
    those that may be unbound.
    """
    rule = requirement.rule
    read, trees = set(rule.names), [rule.tree]
    for name, value in reversed(op.lets):
        if name in read:
            read |= value.names
            trees.append(value.tree)
    shown = read & {arg.name for arg in op.args}
    shown |= {tensor.name for tensor in op.inputs if read & _bound_by(tensor)}
    if not requirement.means:
        bound = (_bound_by(tensor) for tensor in op.inputs if not tensor.optional)
        shown |= rule.names & {name for name, _ in op.lets}.union(*bound)
    values = (f"{name}={name}" for name in sorted(shown))
    return [literal(requirement.means or rule.text), *values, *_dtypes_read(op, read, trees)]


def _dtypes_read(op: Op, names: set[str], trees: list[ast.expr]) -> Iterator[Code]:
    """Keyword arguments for the inputs' dtypes that are read, as `x.dtype` or through a symbol."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    spelt = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    items = []
    for tensor in op.inputs:
        text = f"{tensor.name}.dtype"
        if text in spelt or (tensor.dtype.name in names and not tensor.dtype.literal):
            value = f"None if {tensor.name} is None else {text}" if tensor.optional else text
            items.append(f"{literal(text)}: {value}")
    if items:
        yield Group("**{", items, "}")


def _bound_by(tensor: Tensor) -> set[str]:
    return {dim.size.text for dim in tensor.dims if dim.binds}


def _cast(op: Op, attribute: Attribute) -> Code:
    args = [literal(op.name), literal(attribute.name), attribute.name]
    if attribute.kind == "enum":
        spellings = [*((value, value) for value in attribute.choices), *attribute.value_aliases]
        args.append(Group("{", (f"{literal(a)}: {literal(b)}" for a, b in spellings), "}"))
    if attribute.is_list:
        return call(f"{attribute.name} = _cast.to_list", f"_cast.to_{attribute.kind}", *args)
    return call(f"{attribute.name} = _cast.to_{attribute.kind}", *args)


def _dtype_steps(op: Op, inputs: list[Tensor]) -> Iterator[_Guarded]:
    unchecked = list(inputs)
    for symbol, choices in op.dtypes:
        allowed = tuple_of(map(python_code.dtype, choices))
        binders = (tensor for tensor in inputs if str(tensor.dtype) == symbol)
        is_returned = any(output.dtype.name == symbol for output in op.outputs)
        if is_returned and not choices[0].literal and all(binder.optional for binder in binders):
            yield "", f"{symbol} = {python_code.dtype(choices[0])}"
        for tensor in inputs:
            if str(tensor.dtype) == symbol and not tensor.dtype.literal:
                unchecked.remove(tensor)
                args = (literal(symbol), *_named(tensor), allowed)
                yield _if_present(tensor), call(f"{symbol} = _check.bind_dtype", *args)
                if not tensor.optional:
                    break
    for tensor in unchecked:
        rule = tensor.dtype
        origin = () if rule.literal else (literal(rule.name),)
        yield (
            _if_present(tensor),
            call("_check.dtype", *_named(tensor), python_code.dtype(rule), *origin),
        )


def _bindings(tensor: Tensor) -> Iterator[Code]:
    if not any(dim.binds for dim in tensor.dims):
        return
    count = len(tensor.dims)
    star = next((i for i, dim in enumerate(tensor.dims) if dim.variadic), count)
    fewest = count - 1
    if star < count and tensor.dims[star].broadcast:
        fewest = count - next(i for i, dim in enumerate(tensor.dims) if not dim.broadcast)
    rank = f"exactly={count}" if star == count else f"at_least={fewest}"
    if rank != "at_least=0":
        yield call("_check.rank", *_named(tensor), literal(tensor.shape_text), rank)
    for i, dim in enumerate(tensor.dims):
        if dim.binds:
            index = (
                f"{i or ''}:{i + 1 - count or ''}" if i == star else i if i < star else i - count
            )
            args = (
                literal(dim.size.text),
                f"{tensor.name}.shape[{index}]".removesuffix("[:]"),
                *_named(tensor),
            )
            yield call(f"{dim.size} = _check.bind", *args)


def _only_binds(tensor: Tensor) -> bool:
    return bool(tensor.dims) and not tensor.optional and all(dim.binds for dim in tensor.dims)


def _lets_and_requirements(op: Op) -> Iterator[_Guarded]:
    """Each requirement runs as soon as it can, so that it guards the `let`s after it."""
    waiting = [
        requirement
        for requirement in op.requirements
        if not _reads_only_attributes(op, requirement.rule)
    ]
    for done in range(len(op.lets) + 1):
        pending = {name for name, _ in op.lets[done:]}
        for ready in [
            requirement for requirement in waiting if pending.isdisjoint(requirement.rule.names)
        ]:
            waiting.remove(ready)
            args = (expression(ready.rule), *_error(op, ready))
            yield _conjunction(_guards(ready.rule)), call("_check.require", *args)
        if done < len(op.lets):
            name, value = op.lets[done]
            origin = [
                _named(tensor)
                for tensor in op.inputs
                if tensor.name in value.names and not tensor.optional
            ]
            source = origin[0] if origin else (literal(value.text),)
            yield "", call(f"{name} = _check.bind", literal(name), expression(value), *source)


def _shape_check(tensor: Tensor) -> Code:
    return call(
        "_check.shape", *_named(tensor), literal(tensor.shape_text), python_code.shape(tensor.dims)
    )


def _result(op: Op) -> Code:
    outputs = f"_outputs.{outputs_class(op)}"
    if op.infer_meta:
        passed = (f"{arg.name}={arg.name}" for arg in op.args)
        return call(
            "return _check.delegate", "__package__", literal(op.infer_meta), outputs, *passed
        )
    return call(f"return {outputs}", *(keyword(out.name, _whole(out)) for out in op.outputs))


def _whole(output: Tensor) -> Code:
    if not output.is_list:
        return _output(output)
    return f"[_at[{literal(output.name)}] for _at in _positions]{_unless_absent(output)}"


def _output(output: Tensor) -> Code:
    args = literal(output.name), python_code.shape(output.dims), python_code.dtype(output.dtype)
    return call("_check.output", *args, tail=_unless_absent(output))


def _unless_absent(output: Tensor) -> str:
    return f" if {_bracketed(output.when)} else None" if output.when else ""


def _bracketed(condition: Expr) -> str:
    text = expression(condition)
    return f"({text})" if " if " in text else text
