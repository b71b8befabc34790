"""torch tensors run the reference on the CPU and the kernels on a GPU, under autograd."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from .. import dlpack
from ..cuda.gpu import borrow_stream
from ..meta import Meta, as_dtype
from ..plan import VECTOR_BYTES, Operand, contiguous_strides
from ..random import DeviceState, Generator, RandomState
from . import torch_autocast, torch_dispatch
from .base import Adapter, Handler, foreign_key
from .torch_autograd import function_for
from .torch_random import TensorState, draw, from_tensor

if TYPE_CHECKING:
    from ..op import Op

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_meta = lru_cache(maxsize=1024)(Meta)


class TorchAdapter(Adapter):
    array_type = Tensor
    array_name = "a torch tensor"
    generator_types = (*Adapter.generator_types, torch.Generator, TensorState)

    def __init__(self) -> None:
        self.address = Tensor.data_ptr
        # What `torch.cuda.current_device` calls, at a fraction of its cost.
        self.current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

    def meta(self, tensor: Any) -> Meta:
        return _meta(tensor.shape, tensor.dtype)

    def device(self, tensor: Any) -> int | None:
        if _is_tracing() or torch_dispatch.is_recorded():
            raise TypeError("this tracer would record the result as a constant; use `torch.export`")
        if reason := torch_dispatch.why_unreadable(tensor):
            raise TypeError(reason)
        if tensor.device.type not in ("cpu", "cuda"):
            raise TypeError(f"expected a CPU or CUDA tensor, got one on {tensor.device}")
        if tensor.is_neg():
            raise TypeError("its memory holds the negated values; call `resolve_neg()` first")
        if tensor.numel() and not _has_memory(tensor):
            raise TypeError(
                "it has no memory of its own, as under `torch.func` or tracing. In place of "
                "`is_grads_batched` or `vectorize=True`, use `torch.func.jacrev`"
            )
        index: int | None = tensor.device.index if tensor.is_cuda else None
        return index

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        addresses: list[int] = []
        if _is_tracing() or (_len_torch_dispatch_stack() and torch_dispatch.is_recorded()):
            key.append(object())  # No plan has this key, so the planner refuses the call.
            return addresses
        try:
            for each in tensors:
                if type(each) not in PLAIN_TYPES:
                    key.append(foreign_key(each))  # For a subclass, its type.
                    if not isinstance(each, Tensor):
                        continue
                addresses.append(address := each.data_ptr())
                key += (
                    each.shape,
                    each.stride(),
                    each.dtype,
                    each.get_device(),
                    each.is_neg(),
                    # A missing address must not share a plan with an aligned one.
                    address % VECTOR_BYTES if address else None,
                )
        except RuntimeError:  # No address or strides. The planner says which tensor, and why.
            key.append(object())
        return addresses

    def handler(self, first: Any, tensors: Sequence[Any]) -> Handler | None:
        if (
            _is_any_autocast_enabled()
            or _len_torch_dispatch_stack()
            or _are_functorch_transforms_active()
            or _is_torch_function_mode_enabled()  # The only sign of `make_fx(pre_dispatch=True)`.
            or type(first) not in PLAIN_TYPES
            or first.is_meta
        ):
            return self._in_context
        # `tracks_gradient`, in line: this is on the path of every call.
        if (_any_requires_grad(*tensors) and is_grad_enabled()) or forward_ad._current_level >= 0:
            return self.differentiate
        return None

    def _in_context(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        """A call under autocast, a tracer, a transform or a mode. Autocast alone stays eager."""
        tensors = torch_autocast.cast(op, tensors)
        if torch_dispatch.is_needed(tensors):
            return torch_dispatch.call(op, self, tensors, attributes, generator)
        if self.tracks_gradient(tensors):
            return self.differentiate(op, tensors, attributes, generator)
        return op.run(self, tensors, attributes, generator, op.public)[0]

    def tracks_gradient(self, tensors: Sequence[Any]) -> bool:
        # Under forward-mode AD, autograd must see the call, to refuse a tangent and not drop it.
        return (
            _any_requires_grad(*tensors) and is_grad_enabled()
        ) or forward_ad._current_level >= 0

    def differentiate(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        outputs: Sequence[Any] = function_for(op).apply((self, attributes, generator), *tensors)
        return outputs

    def default_state(self, tensors: Sequence[Any]) -> RandomState | DeviceState:
        return draw(None, _device_of(tensors))

    def advance(self, op: Op, generator: Any, tensors: Sequence[Any]) -> RandomState | DeviceState:
        if isinstance(generator, TensorState):
            return from_tensor(generator.words)
        # A forward op inside a backward pass is being recomputed.
        if not op.gradient_of and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                f"{op.name}: checkpointing does not rewind `generator`, so the mask would differ "
                "from the first run's. Leave `generator` out, or pass an opweld.RandomState"
            )
        device = _device_of(tensors)
        on_host = isinstance(generator, Generator) or generator.device.type == "cpu"
        if on_host and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{op.name}: a CUDA graph cannot advance `generator`, so each replay would repeat "
                "one mask. Leave `generator` out, or pass an opweld.RandomState"
            )
        return generator.advance() if isinstance(generator, Generator) else draw(generator, device)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        # `Tensor.numpy()` would forbid resizing the storage for ever, which FSDP2 has to do.
        return dlpack.to_numpy(tensor.detach())

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """A copy in torch's own memory, which can be resized as any other result can."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        tensor = torch.empty_strided(
            array.shape, strides, dtype=getattr(torch, array.dtype.name), device="cpu"
        )
        if array.size:
            ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor

    def operand(self, tensor: Any) -> Operand:
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        return Operand(tuple(tensor.shape), as_dtype(tensor.dtype), tensor.stride(), misalignment)

    def allocator(
        self, meta: Meta, device: int, zeroed: bool = False, strides: tuple[int, ...] | None = None
    ) -> Callable[[], Any]:
        dtype, place = getattr(torch, meta.dtype.name), torch.device("cuda", device)
        strides = strides or contiguous_strides(meta.shape)
        allocate = partial(torch.empty_strided, meta.shape, strides, dtype=dtype, device=place)
        return (lambda: allocate().zero_()) if zeroed else allocate

    def contiguous(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        return tensor.detach().expand(shape).clone(memory_format=torch.contiguous_format)

    def on_device(self, device: int) -> AbstractContextManager[Any]:
        return torch.cuda.device(device)

    def stream(self, device: int) -> Any:
        return borrow_stream(torch._C._cuda_getCurrentRawStream(device))


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def _device_of(tensors: Sequence[Any]) -> torch.device:
    return next(each.device for each in tensors if isinstance(each, Tensor))


ADAPTER = TorchAdapter()
