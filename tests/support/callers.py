"""Callers of each documented interface, written against one version of an op and run on any.

A caller gives a dict of what it relies on. Another version serves it if it gives all of that too.
"""

import contextlib
import dataclasses
import itertools
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import jax
import numpy as np
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import opweld
from opweld import Meta, primitives
from opweld.runtime.cpu import as_given
from support.mutations import generated

SHAPES = [(), (0,), (1,), (2,), (3,), (1, 2), (2, 2), (2, 3), (3, 2), (2, 0), (2, 1, 2)]
DTYPES = ["float16", "bfloat16", "float32"]
VALUES = {"int": [0, 1, 2], "float": [0.0, 0.5], "bool": [False, True], "str": ["up", "other"]}
STATE = opweld.RandomState(1)

_numbers = itertools.count()


@contextlib.contextmanager
def installed(library):
    """The generated library, with bodies that return ones. It notes the attributes of each call."""
    (op,), suffix, received = library.ops, f"_{next(_numbers)}", {}
    with generated(dataclasses.replace(library, name=library.name + suffix)) as modules:

        @as_given(*(tensor.name for tensor in op.inputs))
        def forward(rng=None, **arguments):
            metas = getattr(modules.infer_meta, op.name)(**_converted(arguments, _meta))
            return {name: meta and np.ones(meta.shape) for name, meta in metas._asdict().items()}

        def backward(**arguments):
            owners = {out.name: arguments[out.gradient_of[0]] for out in op.gradient.op.outputs}
            return {name: np.ones(like.shape) for name, like in owners.items() if like is not None}

        def check_attributes(*given):
            values, draws = getattr(attributes, op.name)(*given)
            received.update(zip((arg.name for arg in op.attributes), values, strict=True))
            received.update({alias: received.get(name) for alias, name in op.arg_aliases})
            return values, draws

        attributes = sys.modules[f"{modules.ops.__package__}.attributes"]
        getattr(modules.ops, op.name).check_attributes = check_attributes
        package = sys.modules[modules.raw.__name__.partition(".")[0]]
        bodies = sys.modules[f"{package.__name__}.bodies"] = ModuleType("bodies")
        bodies.forward, bodies.backward = forward, backward
        bodies.composite = lambda x, **_: primitives.reshape(x, x.shape)
        package.raw = modules.raw
        opweld.register_with_torch(package)
        yield SimpleNamespace(
            **vars(modules), op=op, library=library.name, suffix=suffix, received=received
        )


def callers(old, rng):
    """Callers that work on `old`, each with what it gets. They take the version to run on."""
    op = old.op
    calls = [_draw(op, rng) for _ in range(150)]
    found = _working(old, [partial(_infer_meta, op.name, call) for call in calls])
    accepted = sorted((caller.args[1] for caller, _ in found), key=len)
    solid = [call for call in accepted if call["x"].ndim > 1 and 0 not in call["x"].shape]
    names = [op.name, *op.aliases]
    more = []
    for call in (solid or accepted)[:1] + (solid or accepted)[-1:]:
        more += (partial(caller, old, rng.choice(names), call) for caller in _FORWARD)
        more += (partial(caller, old, call) for caller in _BACKWARD if op.gradient)
    for call in accepted[-1:]:
        more += (partial(_autocast, op.name, *case) for case in _mixtures(op, call))
    for call in accepted[:1]:
        for attribute in op.attributes:
            calls = [call | {attribute.name: value} for value in _values(attribute)]
            more += (partial(caller, old, op.name, call) for call in calls for caller in _BY_VALUE)
    return found + _working(old, more)


def broken(found, new):
    """The callers that `new` does not serve, each with what goes wrong."""
    for caller, expected in found:
        name = caller.func.__name__, caller.args[-2:]
        try:
            got = caller(new)
        except Exception as error:
            yield name, error
        else:
            if not expected.items() <= got.items():
                yield name, (expected, got)


def _working(version, candidates):
    found = []
    for caller in candidates:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            found.append((caller, caller(version)))
    return found


def _values(attribute):
    return VALUES.get(attribute.kind) or [*attribute.choices, *dict(attribute.value_aliases)]


def _draw(op, rng):
    """A call by keyword, with a `Meta` for each tensor. It need not be valid."""
    shape, dtype, fullness = rng.choice(SHAPES), rng.choice([*DTYPES, "float64"]), rng.random()
    call = {}
    for tensor in op.inputs:
        if not tensor.optional or rng.random() < fullness:
            alike = shape if tensor.name == "x" else rng.choice([shape[-1:], rng.choice(SHAPES)])
            call[tensor.name] = Meta(alike, rng.choice([dtype, dtype, "float32"]))
    for attribute in op.attributes:
        if not attribute.has_default or rng.random() < fullness:
            call[attribute.name] = rng.choice(_values(attribute))
    return call


def _mixtures(op, call):
    choices = [[*DTYPES, None] if tensor.optional else DTYPES for tensor in op.inputs[:2]]
    for active, *dtypes in itertools.product(DTYPES[:2], *choices):
        changed = {
            tensor.name: dtype and tensor.name in call and Meta(call[tensor.name].shape, dtype)
            for tensor, dtype in zip(op.inputs, dtypes, strict=False)
        }
        yield active, call | {name: meta or None for name, meta in changed.items()}


def _converted(call, convert):
    return {
        name: convert(value) if hasattr(value, "shape") else value for name, value in call.items()
    }


def _meta(tensor):
    return Meta(tensor.shape, tensor.dtype)


def _array(meta):
    return np.ones(meta.shape, meta.dtype)


def _tensor(meta, **options):
    return torch.ones(meta.shape, dtype=getattr(torch, meta.dtype.name), **options)


def _seen(result):
    """The shapes, dtypes and strides of a result. A named tuple is read by name."""
    if hasattr(result, "_asdict"):
        return {name: _seen(value) for name, value in result._asdict().items()}
    if result is None or isinstance(result, tuple | list):
        return {"results": result and [*map(_seen, result)]}
    strides = result.stride() if torch.is_tensor(result) else getattr(result, "strides", None)
    return {"shape": result.shape, "dtype": result.dtype, "strides": strides}


def _generator(old):
    return {"generator": STATE} if old.op.random else {}


def _infer_meta(name, call, new):
    return _seen(getattr(new.infer_meta, name)(**call))


def _symbolic_attributes(old, name, call, new):
    sizes = {
        arg.name: ShapeEnv().create_unspecified_symint_and_symbol(
            call.get(arg.name, 1), ConstantSource(arg.name), DimDynamic.DYNAMIC
        )
        for arg in old.op.attributes
        if arg.kind == "int"
    }
    return dict.fromkeys(getattr(new.infer_meta, name)(**call | sizes)._fields)


def _run(new, function, *args, **kwargs):
    """The result, and the attributes as they were cast. `up_too` is another name for `up`."""
    new.received.clear()
    result = _seen(function(*args, **kwargs))
    return result | {
        f"attribute {name}": value.removesuffix("_too") if isinstance(value, str) else value
        for name, value in new.received.items()
    }


def _by_keyword(old, name, call, new):
    aliases = {target: alias for alias, target in old.op.arg_aliases}
    arguments = {aliases.get(key, key): value for key, value in _converted(call, _array).items()}
    return _run(new, getattr(new.api, name), **arguments, **_generator(old))


def _by_position(old, name, call, new):
    arguments = _converted(call, _array)
    positional = [
        arguments.pop(arg.name, getattr(arg, "default", None))
        for arg in old.op.args
        if not arg.keyword_only
    ]
    return _run(new, getattr(new.api, name), *positional, **arguments)


def _raw(old, name, call, new):
    return _seen(getattr(new.raw, name)(**_converted(call, _array)))


def _vjp(old, name, call, new):
    result, pullback = opweld.vjp(getattr(new.api, name), **_converted(call, _array))
    cotangents = result if isinstance(result, tuple) else (result,)
    needs = [*dict(old.op.gradient.sources).keys() & call.keys()] if old.op.gradient else None
    return {"all": {*pullback(*cotangents)}, "needed": {*pullback(*cotangents, needs=needs)}}


def _autograd(old, name, call, new, order=1):
    arguments = _converted(call, partial(_tensor, requires_grad=True))
    inputs = {key: value for key, value in arguments.items() if torch.is_tensor(value)}
    results = getattr(new.api, name)(**arguments)
    for _ in range(order):
        first = results[0] if isinstance(results, tuple) else results
        results = torch.autograd.grad(
            (first * first).sum(), [*inputs.values()], allow_unused=True, create_graph=True
        )
    return {key: gradient is None for key, gradient in zip(inputs, results, strict=True)}


def _second_derivative(old, name, call, new):
    return _autograd(old, name, call, new, order=2)


def _meta_tensors(old, name, call, new):
    return _seen(getattr(new.api, name)(**_converted(call, partial(_tensor, device="meta"))))


def _autocast(name, active, call, new):
    with torch.autocast("cpu", getattr(torch, active)):
        return _seen(getattr(new.api, name)(**_converted(call, _tensor)))


def _jax(old, name, call, new):
    """It passes a key only if it must."""
    tensors = {
        key: jax.ShapeDtypeStruct(value.shape, value.dtype)
        for key, value in call.items()
        if isinstance(value, Meta)
    }
    key = {"generator": STATE} if _is_drawing(old, call) else {}
    return _seen(jax.eval_shape(partial(getattr(new.raw, name), **call, **key), **tensors))


def _is_drawing(old, call):
    values = (call.get(arg.name, arg.default) for arg in old.op.attributes)
    return getattr(old.ops, old.op.name).check_attributes(*values)[1]


def _registered(old, name, version):
    return getattr(getattr(torch.ops, old.library + version.suffix), name)


def _dispatch(old, name, call, arguments, new, mask=None):
    """Call `torch.ops` by keyword, and then with all the op's own arguments by position."""
    parameters = _registered(old, name, old).default._schema.arguments
    keywords = {parameters.pop().name: mask} if mask else {}
    if old.op.random:
        state = torch.tensor([1, 0]) if _is_drawing(old, call) else None
        keywords[parameters.pop().name] = state
    positional = [arguments.get(slot.name, slot.default_value) for slot in parameters]
    required = {slot.name: None for slot in parameters if not slot.has_default_value()}
    function = _registered(old, name, new)
    return {
        "keyword": _seen(function(**required | arguments, **keywords)),
        "position": _seen(function(*positional, **keywords)),
    }


def _torch_ops(old, name, call, new):
    return _dispatch(old, name, call, _converted(call, _tensor), new)


def _gradient_call(old, call):
    """The gradient op's arguments: those that it reads, and those that only lend a shape."""
    outputs = getattr(old.infer_meta, old.op.name)(**call)._asdict()
    known = call | outputs | {f"{name}_grad": meta for name, meta in outputs.items()}
    given = [arg for arg in old.op.gradient.op.args if known.get(arg.name) is not None]
    lent = {arg.name: known[arg.name] for arg in given if getattr(arg, "shape_only", False)}
    return {arg.name: known[arg.name] for arg in given if arg.name not in lent}, lent


def _raw_gradient(old, call, new):
    (read, lent), name = _gradient_call(old, call), old.op.gradient.op.name
    function = partial(
        getattr(new.raw, name), **_converted(read, _array), **lent, **_generator(old)
    )
    one = {f"only {key}": value for key, value in _seen(function(needs=["x"])).items()}
    metas = {f"meta {key}": value for key, value in _infer_meta(name, read | lent, new).items()}
    return _seen(function()) | one | metas


def _torch_ops_gradient(old, call, new):
    (read, lent), op = _gradient_call(old, call), old.op.gradient.op
    arguments = _converted(read, _tensor)
    for name, meta in lent.items():
        is_taken = any(arg.name == f"{name}_shape" for arg in op.args)
        shape = f"{name}_shape_" if is_taken else f"{name}_shape"
        arguments |= {shape: meta.shape, f"{name}_dtype": getattr(torch, meta.dtype.name)}
    return _dispatch(old, op.name, call, arguments, new, [True] * len(op.outputs))


_FORWARD = (
    _by_keyword,
    _by_position,
    _raw,
    _symbolic_attributes,
    _vjp,
    _autograd,
    _second_derivative,
    _meta_tensors,
    _torch_ops,
    _jax,
)
_BACKWARD = (_raw_gradient, _torch_ops_gradient)
_BY_VALUE = (_by_keyword, _torch_ops, _jax)
INTERFACES = {_infer_meta, _autocast, *_FORWARD, *_BACKWARD}
