"""Route a call: directly, through autograd, or through the dispatcher for those who must see it."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled

from ...checking import check_inputs, infer
from ...composite import Composite
from ...op import Op
from ...protocol import Framework, Handler, Runner, State, Tensors
from ...random import DeviceState, RandomState
from ...spec import Attributes, Mask, OpSpec
from . import autocast, autograd, dtensor, higher_order, internals, kernels, library, modes, writing
from .arrays import TorchArrays
from .internals import (
    any_requires_grad,
    dispatch_mode_count,
    forward_ad_level,
    is_autocasting,
    is_forward_ad_active,
    is_functorch_active,
    is_torch_function_mode_active,
)
from .modes import PLAIN_TYPES
from .random import TensorState, draw_tensor, to_tensor
from .schema import Operands, can_be_mutable


class TorchFramework(TorchArrays):
    differentiates_again = True

    def handler(self, tensors: Tensors) -> Handler | None:
        first = tensors[0]
        if (
            is_autocasting()
            or dispatch_mode_count()
            or is_functorch_active()
            or is_torch_function_mode_active()  # The only sign of `make_fx(pre_dispatch=True)`.
            or type(first) not in PLAIN_TYPES
            or first.is_meta
            or forward_ad_level() >= 0
        ):
            return self._run_in_context
        if any_requires_grad(*tensors) and is_grad_enabled():
            return self._differentiate
        return None

    def for_backward(self) -> Framework:
        """The modes of a backward pass need not be those of its forward."""
        if dispatch_mode_count() and not modes.is_abstract(()):
            return _OBSERVED
        return FRAMEWORK if self is _OBSERVED else self

    def _differentiate(
        self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
    ) -> Tensors:
        return autograd.node_for(op)(self, tensors, attributes, generator)

    def _run_in_context(
        self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
    ) -> Tensors:
        """A call under autocast, a tracer, a transform or a mode. Autocast alone stays eager."""
        tensors, framework = autocast.cast(op, tensors), self
        if op.writes and (
            writing.is_followed(tensors)
            or dtensor.mesh_of(op.name, tensors)
            or not (isinstance(op, Composite) or can_be_mutable(op.declared))
        ):
            return writing.through_copies(op, self, tensors, attributes, generator)
        if not isinstance(op, Composite) and (mesh := dtensor.mesh_of(op.name, tensors)):
            draw = partial(self._visible_state, op, generator=generator)
            return dtensor.call(op, self, mesh, tensors, attributes, draw)
        if op.is_smooth and higher_order.is_called_for(tensors):
            attributes, state = self._checked(op, tensors, attributes, generator)
            infer(op, check_inputs(op, self, tensors), attributes, op.public)
            return higher_order.Call(op, attributes, state).outputs(tensors)
        is_seen = modes.needs_dispatcher(tensors)
        if is_seen and not isinstance(op, Composite):
            if op.writes:  # A compiler may hand the kernel copies, which would no longer overlap.
                writing.check(op, self, tensors)
            return self._dispatch(op, tensors, attributes, generator)
        with internals.without_autocast():  # The declaration now decides every dtype.
            if is_seen:
                if op.check_attributes(*attributes)[1]:
                    check_inputs(op, self, tensors)
                    generator = self._visible_state(op, tensors, generator)
                if modes.is_abstract(tensors) or modes.has_no_data(tensors):
                    return op.run(_SYMBOLIC, tensors, attributes, generator, op.public)
                framework = _OBSERVED
            # Autograd must see a call under forward mode too, to refuse a tangent and not drop it.
            if (any_requires_grad(*tensors) and is_grad_enabled()) or is_forward_ad_active():
                return framework._differentiate(op, tensors, attributes, generator)
            return op.run(framework, tensors, attributes, generator, op.public)

    def _checked(
        self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
    ) -> tuple[Attributes, State]:
        """The cast attributes and the random state of a call that others see."""
        check_inputs(op, self, tensors)
        for name, tensor in zip(op.inputs, tensors, strict=True):
            if tensor is None and name not in op.optional:
                raise TypeError(f"{op.name}: `{name}` must be {self.array_name}, got None")
        attributes, draws = op.check_attributes(*attributes)
        if not draws and generator is not None:
            self.check_generator(op, generator)
        return attributes, self._visible_state(op, tensors, generator) if draws else None

    def _dispatch(
        self, op: Op, tensors: Tensors, attributes: Attributes, generator: Any
    ) -> Tensors:
        attributes, state = self._checked(op, tensors, attributes, generator)
        call = Operands(op, tensors, attributes)
        if state is not None:
            # A graph keeps all its tensors on one device. A real call takes its state by value.
            device = kernels.device(op, tensors) if modes.is_abstract(tensors) else "cpu"
            call = call._replace(state=to_tensor(state, device))
        return library.register(op).public(call)

    def _visible_state(self, op: Op, tensors: Tensors, generator: Any) -> State:
        """The state of a call that others see. It is a `TensorState` if it has no value."""
        if isinstance(generator, RandomState | DeviceState | TensorState):
            return generator
        device = kernels.device(op, tensors)
        if device.type != "meta" and not modes.is_abstract(tensors):
            # It is drawn as in an eager call: a checkpoint may be recomputed outside the mode.
            return self.random_state(op, generator, tensors)
        if generator is not None:
            self.check_generator(op, generator)
            if device.type != "meta":
                raise RuntimeError(
                    f"{op.name}: tracing and `torch.func` cannot advance `generator`, so masks "
                    "would repeat. Leave `generator` out, or pass an opweld.RandomState"
                )
        return TensorState(draw_tensor(device))


class _Symbolic(TorchFramework):
    """For a composite on tensors that stand for others, whose random state has no value either."""

    def is_symbolic(self, tensors: Tensors) -> bool:
        return True

    def random_state(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        return generator


class _Observed(TorchFramework):
    """For work inside an autograd node, on real tensors, that a mode such as a profiler watches."""

    def runner(self, op: OpSpec, tensors: Tensors, wanted: Mask) -> Runner:
        assert isinstance(op, Op)

        def run(tensors: Tensors, _: object, attributes: Attributes, state: State) -> list[Tensor]:
            registered = library.register(op)
            entry = registered.saving if wanted == op.kept else registered.public
            words = None if state is None else to_tensor(state, "cpu")
            return entry(
                Operands(op, tensors, attributes, words, wanted if op.gradient_of else None)
            )

        return run


FRAMEWORK, _SYMBOLIC, _OBSERVED = TorchFramework(), _Symbolic(), _Observed()
