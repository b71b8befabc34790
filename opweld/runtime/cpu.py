"""Run an op's NumPy reference.

The reference is given, by keyword, whichever of these it names: the attributes, `rng`, `needs`, and
the inputs, widened to float32, or to float64 if any tensor is. Its results are rounded once, here.
A generated one also takes `_checked`, which is what InferMeta found.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .bodies import resolve
from .checking import Checked
from .dtype_names import FLOAT8_NAMES, FLOAT_NAMES
from .meta import saturate
from .plan import memory_order
from .protocol import Framework, Runner, State, Tensor, Tensors
from .random import at_position
from .spec import Attributes, OpSpec
from .unrolling import declared_name

_Function = TypeVar("_Function", bound=Callable[..., Any])


def as_given(*inputs: str) -> Callable[[_Function], _Function]:
    """Mark a reference that takes these inputs in their own dtype and layout, never copied.

    It may write to one that is declared in place, and return that.
    """

    def mark(function: _Function) -> _Function:
        vars(function)["as_given"] = inputs
        return function

    return mark


def reference_runner(op: OpSpec, framework: Framework, checked: Checked) -> Runner:
    if not (op.positionwise and (lists := op.unrolled)):
        return ReferenceRunner(op, framework, checked).run
    declared = op.declared
    each = [
        ReferenceRunner(declared, framework, checked.at(op, i)).run for i in range(lists.length)
    ]

    def run(tensors: Tensors, _: object, attributes: Attributes, state: State) -> list[Tensor]:
        given, found = dict(zip(op.inputs, tensors, strict=True)), dict[str, Tensor]()
        for i, reference in enumerate(each):
            own = [given[lists.at(name, i)] for name in declared.inputs]
            outputs = reference(own, (), attributes, state and at_position(state, i))
            found.update(zip((lists.at(n, i) for n in declared.output_names), outputs, strict=True))
        return [found[name] for name in op.output_names]

    return run


class ReferenceRunner:
    def __init__(self, op: OpSpec, framework: Framework, checked: Checked) -> None:
        self._op = op
        self._framework = framework
        self._checked = checked
        self._outputs = outputs = checked.outputs
        self._function = resolve(op.name, op.package, op.reference)
        parameters = inspect.signature(self._function).parameters
        takes_all = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        offered = [*op.declared.inputs, *op.attributes]
        offered += ["rng"] if op.random else []
        offered += ["needs"] if op.gradient_of else []
        needs = (name for output in outputs for name in op.gradient_of.get(output, ()))
        self._needs = [*dict.fromkeys(map(declared_name, needs))]
        self._as_given = getattr(self._function, "as_given", ())
        self._takes = [name for name in offered if takes_all or name in parameters]
        self._takes += ["_checked"] if "_checked" in parameters else []

    def run(
        self, tensors: Tensors, addresses: object, attributes: Attributes, state: State
    ) -> list[Tensor]:
        op = self._op
        arrays = views = [
            self._framework.to_numpy(tensor) if self._framework.owns(tensor) else tensor
            for tensor in tensors
        ]
        dtypes = {
            array.dtype.name for array in (*arrays, *self._outputs.values()) if array is not None
        }
        arithmetic = "float64" if "float64" in dtypes else "float32"
        arrays = [
            self._prepared(name, array, arithmetic) if isinstance(array, np.ndarray) else array
            for name, array in zip(op.inputs, arrays, strict=True)
        ]
        offered = {"rng": state, "needs": self._needs, "_checked": self._checked}
        offered |= op.arguments(arrays, attributes)
        held = [array for array in arrays if isinstance(array, np.ndarray)]
        outputs: list[Any] = []
        # Kernels overflow and spread NaN without a word, and so does this.
        with np.errstate(all="ignore"):
            result = self._function(**{name: offered[name] for name in self._takes})
            values = op.returned(op.reference, result)
            targets = {op.output_names[o]: i for i, o in op.aliased if views[i] is not None}
            for name in op.output_names:
                if name in targets and values.get(name) is views[targets[name]]:
                    outputs.append(tensors[targets[name]])
                    continue
                array = self._finish(name, values.get(name), held)
                outputs.append(None if array is None else self._framework.from_numpy(array))
        return outputs

    def _prepared(self, name: str, array: NDArray[Any], arithmetic: str) -> NDArray[Any]:
        if declared_name(name) not in self._as_given:
            return _read_only(_widened(array, arithmetic))
        if name in self._op.inplace:
            return array if array.flags.writeable else array.copy()
        return _read_only(array)

    def _finish(self, name: str, value: Any, held: list[NDArray[Any]]) -> NDArray[Any] | None:
        """The output in its declared dtype, in memory of its own."""
        op, meta = self._op, self._outputs.get(name)
        if meta is None or (value is None and name in op.optional and name not in op.gradient_of):
            return None
        if value is None or np.shape(value) != meta.shape:
            got = "nothing" if value is None else f"shape {list(np.shape(value))}"
            raise ValueError(
                f"{op.name}: `{op.reference}` gave {got} for `{name}`, "
                f"which is declared with shape {list(meta.shape)}"
            )
        if meta.dtype.name in FLOAT8_NAMES:
            value = saturate(value, meta.dtype)
        order = memory_order(meta.ndim, op.layouts.get(name, ()))
        array = np.asarray(np.transpose(value, order), meta.dtype, order="C")
        if not array.flags.writeable or any(np.may_share_memory(array, other) for other in held):
            array = array.copy()
        held.append(array)
        return array.transpose(np.argsort(order)) if name in op.layouts else array


def _widened(array: NDArray[Any], arithmetic: str) -> NDArray[Any]:
    """In C order, so that the order of NumPy's sums does not depend on the layout."""
    is_float = array.dtype.name in (*FLOAT_NAMES, *FLOAT8_NAMES)
    return np.asarray(array, arithmetic if is_float else None, order="C")


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
