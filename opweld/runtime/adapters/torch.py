"""torch tensors run the reference on the CPU and the kernels on a GPU, under autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..gpu import borrow_stream
from ..meta import Meta, as_dtype
from ..plan import VECTOR_BYTES, Operand, contiguous_strides
from ..random import DeviceState, Generator, RandomState
from .base import Adapter, foreign_key
from .torch_autograd import function_for

if TYPE_CHECKING:
    from ..op import Op

_WORDS_PER_DRAW = 4
"""torch counts a CUDA generator's offset in 32-bit words, and opweld in Philox draws."""

_meta = lru_cache(maxsize=1024)(Meta)
_advancing = threading.Lock()


class TorchAdapter(Adapter):
    array_type = Tensor
    array_name = "a torch tensor"
    generator_types = (*Adapter.generator_types, torch.Generator)

    def __init__(self) -> None:
        self.address = Tensor.data_ptr
        # What `torch.cuda.current_device` calls, at a fraction of its cost.
        self.current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

    def meta(self, tensor: Any) -> Meta:
        return _meta(tensor.shape, tensor.dtype)

    def device(self, tensor: Any) -> int | None:
        if _is_traced():
            raise TypeError("`torch.jit.trace` and `make_fx` would record the result as a constant")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("sparse and nested tensors are not supported")
        if tensor.device.type not in ("cpu", "cuda"):
            raise TypeError(f"expected a CPU or CUDA tensor, got one on {tensor.device}")
        if tensor.is_neg():
            raise TypeError("its memory holds the negated values; call `resolve_neg()` first")
        if tensor.numel() and not _has_memory(tensor):
            raise TypeError("it has no memory of its own, as under `torch.func` or tracing")
        index: int | None = tensor.device.index if tensor.is_cuda else None
        return index

    def describe(self, tensors: Sequence[Any], key: list[Any]) -> list[int]:
        addresses: list[int] = []
        if _is_traced():
            key.append(object())  # No plan has this key, so the planner refuses the call.
            return addresses
        try:
            for each in tensors:
                if isinstance(each, Tensor):
                    addresses.append(address := each.data_ptr())
                    # A missing address must not share a plan with an aligned one.
                    alignment = address % VECTOR_BYTES if address else None
                    key += (
                        each.shape,
                        each.stride(),
                        each.dtype,
                        each.get_device(),
                        each.is_neg(),
                        alignment,
                    )
                else:
                    key.append(foreign_key(each))
        except RuntimeError:  # No address or strides. The planner says which tensor, and why.
            key.append(object())
        return addresses

    def tracks_gradient(self, tensors: Sequence[Any]) -> bool:
        if is_dynamo_compiling():
            return True  # `differentiate` then leaves the compiled graph.
        if torch.is_grad_enabled():
            for each in tensors:
                if isinstance(each, Tensor) and each.requires_grad:
                    return True
        # Under forward-mode AD, autograd must see the call, to refuse a tangent and not drop it.
        return bool(forward_ad._current_level >= 0)

    def differentiate(
        self, op: Op, tensors: Sequence[Any], attributes: Sequence[Any], generator: Any
    ) -> Sequence[Any]:
        if is_dynamo_compiling():  # It cannot trace a launch, and would mistrace a reference.
            return torch.compiler.disable(self.differentiate)(op, tensors, attributes, generator)
        outputs: Sequence[Any] = function_for(op).apply((self, attributes, generator), *tensors)
        return outputs

    def default_state(self, tensors: Sequence[Any]) -> RandomState | DeviceState:
        return _draw(None, _device_of(tensors))

    def advance(self, op: Op, generator: Any, tensors: Sequence[Any]) -> RandomState | DeviceState:
        # A forward op inside a backward pass is being recomputed.
        if not op.gradient_of and torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                f"{op.name}: checkpointing does not rewind `generator`, so the mask would differ "
                "from the first run's. Leave `generator` out, or pass an opweld.RandomState"
            )
        if isinstance(generator, Generator):
            return generator.advance()
        return _draw(generator, _device_of(tensors))

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
        return np.asarray(tensor.detach())

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if array.dtype == ml_dtypes.bfloat16:
            # Detached, because autograd forbids in-place work on an output that is a view.
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
        return torch.from_numpy(array)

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


def _is_traced() -> bool:
    if torch._C._len_torch_dispatch_stack():
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return torch._C._is_tracing()


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def _device_of(tensors: Sequence[Any]) -> torch.device:
    return next(each.device for each in tensors if isinstance(each, Tensor))


def _draw(generator: torch.Generator | None, device: torch.device) -> RandomState | DeviceState:
    """Take one call's state from a torch generator, or from the device's default one."""
    source = generator.device if generator else device
    if source.type == "cpu":
        seed, offset = (
            torch.empty(2, dtype=torch.int64, device="cpu").random_(generator=generator).tolist()
        )
        return RandomState(seed, offset)
    if torch.cuda.is_current_stream_capturing():
        # Only torch's own kernels can read a generator during capture.
        state = torch.empty(2, dtype=torch.int64, device=device).random_(generator=generator)
        return DeviceState(state.data_ptr(), state)
    generator = generator or torch.cuda.default_generators[device.index]
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + _WORDS_PER_DRAW)
    return RandomState(generator.initial_seed(), offset // _WORDS_PER_DRAW)


ADAPTER = TorchAdapter()
