"""Take one call's random state from PyTorch: by value, or as a tensor for a registered op."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...random import DeviceState, RandomState, trusted_state
from ...spec import OpSpec
from .internals import is_capturing

_WORDS_PER_DRAW = 4
"""torch counts a CUDA generator's offset in 32-bit words, and opweld in Philox draws."""

_advancing = threading.Lock()


class TensorState(NamedTuple):
    """A seed and an offset in a tensor, which may be fake or batched: a composite's `generator`."""

    words: Tensor


def draw(generator: torch.Generator | None, like: Tensor) -> RandomState | DeviceState:
    """Take one call's state from a torch generator, or from the default one of `like`'s device."""
    if not (generator.device.type == "cuda" if generator else like.is_cuda):
        return RandomState(*draw_tensor(torch.device("cpu"), generator).tolist())
    if is_capturing():  # Only torch's own kernels can read a generator during capture.
        return from_tensor(like.new_empty(2, dtype=torch.int64).random_(generator=generator))
    generator = generator or torch.cuda.default_generators[like.get_device()]
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + _WORDS_PER_DRAW)
    return trusted_state(generator.initial_seed(), offset // _WORDS_PER_DRAW)


def draw_tensor(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A seed and an offset, by an op that the compiler knows not to merge or recompute freely."""
    if generator is None:  # Naming the argument would pick an overload that Inductor cannot fuse.
        return torch.randint(2**62, (2,), device=device)
    return torch.randint(2**62, (2,), device=device, generator=generator)


def to_tensor(state: RandomState | DeviceState | TensorState, device: torch.device | str) -> Tensor:
    if isinstance(state, TensorState):
        return state.words
    if isinstance(state, DeviceState):
        return state.owner
    words = [word - 2**64 * (word >= 2**63) for word in (state.seed, state.offset)]
    if torch.device(device).type != "cuda":
        return torch.tensor(words, dtype=torch.int64, device=device)
    # A copy from the host would wait for the stream, and could not be captured in a graph.
    return torch.stack([torch.full((), word, dtype=torch.int64, device=device) for word in words])


def from_tensor(state: Tensor) -> RandomState | DeviceState:
    if state.is_cuda:
        state = state.contiguous()
        return DeviceState(state.data_ptr(), state)
    return RandomState(*state.tolist())


def check_tensor(op: OpSpec, state: Tensor | None, device: torch.device) -> Tensor:
    """The state of a call that draws."""
    if state is None:
        raise ValueError(
            f"{op.name}: this call draws, so it needs `random_state`, "
            "such as `torch.randint(2**62, (2,), device=device)`"
        )
    if state.dtype != torch.int64:
        raise TypeError(f"{op.name}: `random_state` must have dtype int64, got {state.dtype}")
    if state.shape != (2,):
        raise ValueError(f"{op.name}: `random_state` must have shape [2], got {list(state.shape)}")
    if not state.is_cpu and state.device != device:
        raise ValueError(
            f"{op.name}: `random_state` must be on the CPU or with the inputs, on {device}, "
            f"got {state.device}"
        )
    return state


def split_state(state: Any) -> tuple[RandomState | None, Tensor | None]:
    """The state by value, or else as a tensor, which a transform has to see among the inputs."""
    if isinstance(state, RandomState | None):
        return state, None
    return None, to_tensor(state, "cpu")


def join_state(state: RandomState | None, words: Tensor | None) -> Any:
    return state if words is None else TensorState(words)
