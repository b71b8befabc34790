"""The slow path of a call, taken once for each plan: check everything, then choose how to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from . import choice
from .abi import BACKEND
from .bodies import resolve
from .cpu import ReferenceRunner
from .cuda import gpu
from .dtype_names import FLOAT_NAMES
from .meta import Meta
from .plan import Call, Device, NeedsCopy, Operand, Plan, Unsupported, dense
from .rules import Scope

if TYPE_CHECKING:
    from .adapters import Adapter
    from .op import Op

Runner = Callable[[Sequence[Any], list[int], Sequence[Any], Any], list[Any]]
"""Takes the tensors, their addresses, the attributes and the random state; gives the outputs."""


class Checked(NamedTuple):
    """A call that has passed InferMeta."""

    outputs: dict[str, Meta]
    symbols: dict[str, Any]
    inputs: dict[str, Meta]


def runner(
    op: Op,
    adapter: Adapter,
    tensors: Sequence[Any],
    attributes: Sequence[Any],
    draws: bool,
    wanted: Sequence[bool],
) -> Runner:
    device, checked = check(op, adapter, tensors, attributes, wanted)
    if device is None:
        return ReferenceRunner(op, adapter, checked.outputs)
    operands = operands_of(op, adapter, tensors)
    call, plan, copies = plan_for(
        op, operands, attributes, draws, checked, gpu.describe_device(device)
    )
    launch = gpu.KernelRunner(op, adapter, device, call, plan)
    if not copies:
        return launch

    def copy_and_launch(
        tensors: Sequence[Any], _: list[int], attributes: Sequence[Any], state: Any
    ) -> list[Any]:
        with adapter.on_device(device):
            copied = [
                adapter.contiguous(each, copies[name]) if name in copies else each
                for name, each in zip(op.inputs, tensors, strict=True)
            ]
            return launch(copied, adapter.describe(copied, []), attributes, state)

    return copy_and_launch


def check(
    op: Op,
    adapter: Adapter,
    tensors: Sequence[Any],
    attributes: Sequence[Any],
    wanted: Sequence[bool],
) -> tuple[int | None, Checked]:
    """Hold a call to its declaration. Also gives its GPU's index, or None for the CPU."""
    metas: list[Meta | None] = []
    first, device = "", None
    for name, tensor in zip(op.inputs, tensors, strict=True):
        if tensor is None or (isinstance(tensor, Meta) and not op.reads(name, tensors)):
            metas.append(tensor)
            continue
        if not adapter.owns(tensor):
            like = f", like `{first}`" if first else ""
            kind = type(tensor)
            raise TypeError(
                f"{op.name}: `{name}` must be {adapter.array_name}{like}, "
                f"got {kind.__module__}.{kind.__name__}"
            )
        try:
            here = adapter.device(tensor)
            metas.append(adapter.meta(tensor))
        except TypeError as error:
            raise TypeError(f"{op.name}: `{name}`: {error}") from None
        if not first:
            first, device = name, here
        elif here != device:
            raise ValueError(
                f"{op.name}: `{name}` must be on {_place(device)}, like `{first}`, "
                f"got {_place(here)}"
            )
    checked = infer(op, metas, attributes, wanted)
    if device is None and not isinstance(op.kernel, str):
        choice.check_on_cpu(op.name, op.kernel, attributes[op.attributes.index(BACKEND)])
    return device, checked


def infer(
    op: Op,
    metas: Sequence[Meta | None],
    attributes: Sequence[Any],
    wanted: Sequence[bool],
    scope: Scope | None = None,
) -> Checked:
    arguments = dict(zip((*op.inputs, *op.attributes), (*metas, *attributes), strict=True))
    with scope or Scope() as scope:
        inferred = op.infer_meta(**arguments)
    outputs = {
        name: meta
        for name, meta, keep in zip(inferred._fields, inferred, wanted, strict=True)
        # An input may be boolean or float, as a mask is. Only a float has a gradient.
        if keep and meta and (name not in op.gradient_of or meta.dtype.name in FLOAT_NAMES)
    }
    inputs = {name: meta for name, meta in zip(op.inputs, metas, strict=True) if meta}
    return Checked(outputs, scope.symbols, inputs)


def operands_of(op: Op, adapter: Adapter, tensors: Sequence[Any]) -> dict[str, Operand]:
    return {
        name: adapter.operand(each)
        for name, each in zip(op.inputs, tensors, strict=True)
        if adapter.owns(each)
    }


def plan_for(
    op: Op,
    inputs: Mapping[str, Operand],
    attributes: Sequence[Any],
    draws: bool,
    checked: Checked,
    device: Device,
) -> tuple[Call, Plan, Mapping[str, tuple[int, ...]]]:
    """Ask the op's plan functions. Also gives the inputs to copy first, with their new shapes."""
    outputs = {
        name: dense(meta, op.layouts.get(name, ())) for name, meta in checked.outputs.items()
    }
    structural = {name: attributes[op.attributes.index(name)] for name in op.structural}
    asked = Call(
        op.name, inputs, outputs, structural, checked.symbols, draws, device, checked.inputs
    )
    if isinstance(kernels := op.kernel, str):
        plan, (call, copies) = _ask(op, kernels, asked)
        if isinstance(plan, Unsupported):
            raise ValueError(f"{op.name}: its kernel cannot serve this call: {plan.reason}")
    else:
        # Each sees its own name, so that `auto` compiles what naming it would.
        plan, (call, copies) = choice.choose(
            op.name,
            kernels,
            structural[BACKEND],
            lambda name: _ask(
                op, kernels[name], replace(asked, attributes=structural | {BACKEND: name})
            ),
        )
    for launch in plan.launches:
        # CuPy would turn 0 into 1, and wrap what is too large.
        if not 0 < launch.blocks < 2**31:
            raise ValueError(
                f"{op.name}: cannot launch {launch.blocks} blocks of `{launch.function}`"
            )
    return call, plan, copies


def _ask(
    op: Op, path: str, call: Call
) -> tuple[Plan | Unsupported, tuple[Call, Mapping[str, tuple[int, ...]]]]:
    function = resolve(op.name, op.package, path)
    copies: Mapping[str, tuple[int, ...]] = {}
    plan = function(call)
    if isinstance(plan, NeedsCopy):
        copies = plan.shapes
        copied = {
            name: dense(Meta(shape, call.inputs[name].dtype)) for name, shape in copies.items()
        }
        call = replace(call, inputs={**call.inputs, **copied})
        plan = function(call)
    if not isinstance(plan, Plan | Unsupported):
        raise TypeError(f"{op.name}: `{path}` must return a Plan, got {plan!r}")
    return plan, (call, copies)


def _place(device: int | None) -> str:
    return "the CPU" if device is None else f"cuda:{device}"
