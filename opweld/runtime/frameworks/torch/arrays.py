"""torch tensors with data: how they are read, allocated and given random state."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import dlpack
from ...cuda import driver
from ...dtype_names import DTYPE_NAMES
from ...plan import VECTOR_BYTES
from ...protocol import Framework, Gpu, Guard, Memory, State, Tensors, foreign_layout
from ...random import Generator, RandomState
from ...spec import Mask, OpSpec
from . import internals
from .guards import guard_for
from .internals import dispatch_mode_count, is_jit_tracing
from .modes import PLAIN_TYPES
from .primitives import TorchPrimitives
from .random import TensorState, draw, from_tensor

DTYPES = {np.dtype(name): getattr(torch, name) for name in DTYPE_NAMES}


class TorchArrays(Framework):
    array_type = Tensor
    array_name = "a torch tensor"
    primitives = TorchPrimitives()
    generator_types = (*Framework.generator_types, torch.Generator, TensorState)

    def __init__(self) -> None:
        self.address = Tensor.data_ptr
        self.current_device = internals.current_device
        self.deterministic = internals.is_deterministic
        self.empty = internals.empty_strided_cuda
        self.stream = internals.current_stream

    def place(self, tensor: Tensor) -> str:
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError("sparse and nested tensors are not supported")
        # Its class is told by name, since importing it would import the compiler.
        if type(tensor).__name__ == "CausalBias":
            raise TypeError(
                "a CausalBias holds no mask; pass `is_causal=True`, with `causal_align` if need be"
            )
        return "the CPU" if tensor.is_cpu else str(tensor.device)

    def device(self, tensor: Tensor) -> int | None:
        if is_jit_tracing() or internals.is_recording():
            raise TypeError("this tracer would record the result as a constant; use `torch.export`")
        self.place(tensor)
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

    def describe(self, tensors: Tensors, key: list[Any]) -> list[int]:
        addresses: list[int] = []
        if is_jit_tracing() or (dispatch_mode_count() and internals.is_recording()):
            key.append(foreign_layout(self))  # No valid call has this key, so `device` is asked.
            return addresses
        try:
            for tensor in tensors:
                if tensor is None:
                    key.append(None)
                elif isinstance(tensor, Tensor):
                    addresses.append(address := tensor.data_ptr())
                    # A missing address must not share a key with an aligned one.
                    misalignment = address % VECTOR_BYTES if address else None
                    key.append(
                        (
                            tensor.shape,
                            tensor.stride(),
                            tensor.dtype,
                            misalignment,
                            tensor.get_device(),
                            tensor.is_neg(),
                            type(tensor) in PLAIN_TYPES or type(tensor),
                        )
                    )
                else:
                    key.append(foreign_layout(tensor))
        except RuntimeError:  # It has no address or no strides, and `device` will say why.
            key.append(foreign_layout(self))
        return addresses

    def guard(self, tensors: Tensors) -> Guard | None:
        return guard_for(tensors)

    def for_backward(self) -> Framework:
        """What runs the gradient of a call that this has run."""
        return self

    def needs_gradient(self, tensors: Tensors) -> Mask:
        if not torch.is_grad_enabled():
            return (False,) * len(tensors)
        return tuple([isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors])

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if tensor.requires_grad else tensor

    def strides(self, tensor: Tensor) -> Sequence[int]:
        return tensor.stride()

    def copy(self, tensor: Tensor, order: Literal["C", "K"] = "K") -> Tensor:
        return tensor.clone(
            memory_format=torch.contiguous_format if order == "C" else torch.preserve_format
        )

    def broadcast(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.expand(shape)

    def memory(self, tensor: Tensor) -> Memory | None:
        tensor = internals.unwrapped(tensor)
        if 0 in (shape := internals.examples(tensor.shape) or ()):
            return 0, shape, (0,) * len(shape)
        layout = internals.examples((*tensor.stride(), tensor.storage_offset()))
        if layout is None or len(shape) != tensor.ndim:
            return None
        *strides, offset = (step * tensor.itemsize for step in layout)
        if start := internals.imagined_address(tensor):
            return start + offset, shape, (*strides,)
        is_real = not internals.is_fake(tensor) and _has_memory(tensor)
        return (tensor.data_ptr(), shape, (*strides,)) if is_real else None

    def is_tracked(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and torch.is_grad_enabled()

    def forbids_writing(self, tensor: Tensor) -> str:
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            return "it was made under `torch.inference_mode()`, and this call is outside that"
        return ""

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.copy_(value)

    def mark_written(self, tensors: Tensors) -> None:
        internals.increment_versions(tensors)

    def random_state(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        if generator is None and not op.gradient_of:
            return draw(None, tensors[op.anchor])
        if type(generator) is RandomState:
            return generator
        if type(generator) is TensorState:
            return from_tensor(generator.words)
        return super().random_state(op, generator, tensors)

    def advance(self, op: OpSpec, generator: Any, tensors: Tensors) -> State:
        like = next(tensor for tensor in tensors if isinstance(tensor, Tensor))
        if internals.is_in_backward():  # A checkpoint is being recomputed.
            raise RuntimeError(
                f"{op.name}: checkpointing does not rewind `generator`, so the mask would differ "
                "from the first run's. Leave `generator` out, or pass an opweld.RandomState"
            )
        on_host = isinstance(generator, Generator) or generator.device.type == "cpu"
        if on_host and like.is_cuda and internals.is_capturing():
            raise RuntimeError(
                f"{op.name}: a CUDA graph cannot advance `generator`, so each replay would repeat "
                "one mask. Leave `generator` out, or pass an opweld.RandomState"
            )
        return generator.advance() if isinstance(generator, Generator) else draw(generator, like)

    def to_numpy(self, tensor: Tensor) -> NDArray[Any]:
        # `Tensor.numpy()` would forbid resizing the storage for ever, which FSDP2 has to do.
        return dlpack.to_numpy(tensor.detach())

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        """A copy in torch's own memory, which can be resized as any other result can."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        tensor = torch.empty_strided(array.shape, strides, dtype=DTYPES[array.dtype], device="cpu")
        if array.size:
            ctypes.memmove(tensor.data_ptr(), array.ctypes.data, array.nbytes)
        return tensor

    def gpu(self, index: int) -> Gpu:
        return driver.gpu(index)

    def on_device(self, index: int) -> AbstractContextManager[Any]:
        return torch.cuda.device(index)

    def dtype(self, dtype: np.dtype[Any]) -> torch.dtype:
        return DTYPES[dtype]


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() not in (0, tensor.storage_offset() * tensor.itemsize)
    except RuntimeError:
        return False


ARRAYS = TorchArrays()
"""It runs every op directly. A registered op's kernels use it, since they lie below all modes."""
